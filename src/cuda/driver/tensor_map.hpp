// The descriptor through which Hopper's copy engine reads a tensor.
#pragma once

#include <cstdint>

namespace sf {
struct Tensor;
}

namespace sf::cuda {

// A CUtensorMap. The hardware wants 64-byte alignment; CUDA 13's own type asks for 128, which MSVC cannot pass.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// Throws SF_UNSUPPORTED_LAYOUT unless tensor_map() can describe `tensor`.
void expect_mappable(const Tensor& tensor);

// For a 16-bit (batch, rows, heads, columns) tensor that is not empty. A box is one panel of a SharedTile: `box_rows`
// rows of 64 columns, swizzled.
TensorMap tensor_map(const Tensor& tensor, int box_rows);

}  // namespace sf::cuda
