// A tensor of floats as a kernel's parameters hold it, for kernels that learn its dtype at run time.
#pragma once

#include <cstdint>

#ifndef __CUDACC__
#include <algorithm>

#include "core/tensor.hpp"
#endif

namespace sf::cuda {

// A whole word, which an instruction can compare straight from the parameters.
enum class FloatType : uint32_t { kFloat32, kFloat16, kBFloat16 };

template <int kRank>
struct Operand {
  void* data;  // null for an optional tensor that was left out
  int64_t strides[kRank];
  FloatType type;
};

#ifndef __CUDACC__
// Keeps the strides of the first kRank axes.
template <int kRank>
Operand<kRank> operand(const Tensor& tensor) {
  Operand<kRank> result{.data = tensor.data, .strides = {}, .type = FloatType::kFloat32};
  if (tensor.dtype == DType::kFloat16) result.type = FloatType::kFloat16;
  if (tensor.dtype == DType::kBFloat16) result.type = FloatType::kBFloat16;
  std::copy_n(tensor.strides.begin(), kRank, result.strides);
  return result;
}

// Whether the last axis can be cut into dense runs of `count` elements, each aligned to its size or to 16 bytes. True
// for an optional tensor that was left out.
inline bool divides_into_chunks(const Tensor& tensor, int64_t count) {
  if (!tensor) return true;
  const int last = tensor.rank - 1;
  const int64_t size = size_of(tensor.dtype);
  const int64_t alignment = std::min<int64_t>(count * size, 16);
  bool fits = tensor.strides[last] == 1 && tensor.shape[last] % count == 0 &&
              reinterpret_cast<intptr_t>(tensor.data) % alignment == 0;
  for (int axis = 0; axis < last; ++axis) {
    fits = fits && (tensor.shape[axis] == 1 || tensor.strides[axis] * size % alignment == 0);
  }
  return fits;
}
#endif

}  // namespace sf::cuda
