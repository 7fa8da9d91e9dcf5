// Copies rows and tiles between a caller's tensor, of any floating-point dtype and strides, and dense float scratch.
// A kernel that works on such copies is written, and compiled, once for all dtypes and layouts.
#pragma once

#include <cstdint>

#include "core/tensor.hpp"

namespace sf::cpu {

// Two axes of a tensor, from some element on. Strides are in elements.
struct Strided {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  Strided transposed() const { return {data, dtype, column_stride, row_stride}; }
};

// The rows and columns of `tensor` along two of its axes, from the element that the leading indices name.
template <class... Index>
Strided strided(const Tensor& tensor, int row_axis, int column_axis, Index... index) {
  void* first = tensor.dtype == DType::kFloat32 ? static_cast<void*>(tensor.at<float>(index...))
                                                : static_cast<void*>(tensor.at<uint16_t>(index...));
  return {first, tensor.dtype, tensor.strides[row_axis], tensor.strides[column_axis]};
}

namespace SF_ISA {

// Fills `rows` rows of target, `pitch` floats apart. Each gets `columns` values, times `factor`, and then zeros up to a
// whole number of vectors. It is fast when either stride of the source is 1, so it also transposes.
void load_tile(const Strided& source, int64_t rows, int64_t columns, float* target, int64_t pitch, float factor = 1);

// The reverse. It reads source rows in whole vectors, and writes only rows x columns elements.
void store_tile(const float* source, int64_t pitch, int64_t rows, int64_t columns, const Strided& target,
                float factor = 1);

inline void load_row(const Strided& source, int64_t columns, float* target) {
  load_tile(source, 1, columns, target, 0);
}

inline void store_row(const float* source, int64_t columns, const Strided& target) {
  store_tile(source, 0, 1, columns, target);
}

}  // namespace SF_ISA
}  // namespace sf::cpu
