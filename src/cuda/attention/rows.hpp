// How attention's kernels address a tensor.
#pragma once

#include <cstdint>

#include "core/integer.hpp"

#ifndef __CUDACC__
#include "core/tensor.hpp"
#endif

namespace sf::cuda::attention {

// Lengths and counts of sequences stay under this, so that sums of three fit an int.
inline constexpr int64_t kMaxLength = int64_t{1} << 29;
inline constexpr int64_t kMaxTiles = int64_t{1} << 30;

// A (batch, length, heads, ...) tensor that threads address themselves. Strides are in elements.
struct Rows {
  void* data;  // null for an optional tensor that was left out
  int64_t batch_stride;
  int64_t row_stride;
  int64_t head_stride;

  template <class T>
  SF_HOST_DEVICE T* at(int64_t batch, int64_t row, int64_t head) const {
    return static_cast<T*>(data) + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

#ifndef __CUDACC__
inline Rows rows_of(const Tensor& tensor) {
  return {tensor.data, tensor.strides[0], tensor.strides[1], tensor.strides[2]};
}

inline Rows rows_of_lse(const Tensor& lse) { return {lse.data, lse.strides[0], lse.strides[2], lse.strides[1]}; }
#endif

}  // namespace sf::cuda::attention
