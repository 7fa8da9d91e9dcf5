// A tensor map that shows a tensor's rows through a frame, which each load may put anywhere. What lies outside the
// frame loads as zero, so a box can be cut off at any row, such as the end of a packed sequence.
//
// The frame is the map's row axis. Two more axes move it: `offset` forward, in steps that divide both the batch and
// the row stride, and `back` by a whole frame. Strides cannot be negative, so that one wraps around 2^64. Starting the
// map a frame early would not do: the copy engine touches its first address for a box that is out of bounds.
#pragma once

#include <cstdint>

#include "cuda/driver/tensor_map.hpp"

namespace sf::cuda {

inline constexpr int32_t kFrameRows = 1 << 30;

// Row `row` of the frame is row anchor + row - back of a batch item, at offset batch * batch_steps + anchor *
// row_steps. `back` is 0 or the frame's length. A load must keep the rows that it has inside the frame inside the
// tensor too.
struct FramedMap {
  TensorMap map;
  int32_t batch_steps;
  int32_t row_steps;
};

// Throws SF_UNSUPPORTED_LAYOUT unless a moving frame can reach every row of a mappable tensor.
void expect_frameable(const Tensor& tensor);

// As tensor_map(). A frame that `moves` has kFrameRows; any other is the batch item itself, so anchor equals back.
FramedMap framed_map(const Tensor& tensor, int box_rows, bool moves);

}  // namespace sf::cuda
