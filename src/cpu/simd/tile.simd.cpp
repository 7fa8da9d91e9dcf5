#include "cpu/simd/tile.hpp"

#include "cpu/simd/memory.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// Whether to go by squares that are read along the tensor's dense columns and turned in registers.
bool by_columns(const Strided& tensor, int64_t rows) {
  return tensor.row_stride == 1 && tensor.column_stride != 1 && rows > 1;
}

template <class T>
void load_by_rows(const Strided source, int64_t rows, int64_t columns, float* target, int64_t pitch, float factor) {
  const Vec scale = splat(factor);
  const int64_t step = source.column_stride;
  const int64_t dense = step == 1 ? columns / kLanes * kLanes : 0;
  for (int64_t row = 0; row < rows; ++row, target += pitch) {
    const T* from = static_cast<const T*>(source.data) + row * source.row_stride;
    for (int64_t i = 0; i < dense; i += kLanes) store(load(from + i) * scale, target + i);
    for (int64_t i = dense; i < columns; i += kLanes)
      store(load(from + i * step, columns - i, step) * scale, target + i);
  }
}

template <class T>
void store_by_rows(const float* source, int64_t pitch, int64_t rows, int64_t columns, const Strided target,
                   float factor) {
  const Vec scale = splat(factor);
  const int64_t step = target.column_stride;
  const int64_t dense = step == 1 ? columns / kLanes * kLanes : 0;
  for (int64_t row = 0; row < rows; ++row, source += pitch) {
    T* to = static_cast<T*>(target.data) + row * target.row_stride;
    for (int64_t i = 0; i < dense; i += kLanes) store(load(source + i) * scale, to + i);
    for (int64_t i = dense; i < columns; i += kLanes) store(load(source + i) * scale, to + i * step, columns - i, step);
  }
}

template <class T>
void load_by_columns(const Strided source, int64_t rows, int64_t columns, float* target, int64_t pitch, float factor) {
  const Vec scale = splat(factor);
  const int64_t step = source.column_stride;
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      const T* from = static_cast<const T*>(source.data) + column * step + row;
      float* to = target + row * pitch + column;
      Vec square[kLanes];
      if (row + kLanes <= rows && column + kLanes <= columns) {
        SF_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * step);
        transpose(square);
        SF_UNROLL for (int i = 0; i < kLanes; ++i) store(square[i] * scale, to + i * pitch);
      } else {
        for (int i = 0; i < kLanes; ++i) square[i] = column + i < columns ? load(from + i * step, rows - row) : zeros();
        transpose(square);
        for (int i = 0; i < kLanes && row + i < rows; ++i) store(square[i] * scale, to + i * pitch);
      }
    }
  }
}

template <class T>
void store_by_columns(const float* source, int64_t pitch, int64_t rows, int64_t columns, const Strided target,
                      float factor) {
  const Vec scale = splat(factor);
  const int64_t step = target.column_stride;
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      const float* from = source + row * pitch + column;
      T* to = static_cast<T*>(target.data) + column * step + row;
      Vec square[kLanes];
      if (row + kLanes <= rows && column + kLanes <= columns) {
        SF_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(from + i * pitch);
        transpose(square);
        SF_UNROLL for (int i = 0; i < kLanes; ++i) store(square[i] * scale, to + i * step);
      } else {
        for (int i = 0; i < kLanes; ++i) square[i] = row + i < rows ? load(from + i * pitch) : zeros();
        transpose(square);
        for (int i = 0; i < kLanes && column + i < columns; ++i) store(square[i] * scale, to + i * step, rows - row);
      }
    }
  }
}

}  // namespace

void load_tile(const Strided& source, int64_t rows, int64_t columns, float* target, int64_t pitch, float factor) {
  with_element(source.dtype, [&]<class T>(T) {
    (by_columns(source, rows) ? load_by_columns<T> : load_by_rows<T>)(source, rows, columns, target, pitch, factor);
  });
}

void store_tile(const float* source, int64_t pitch, int64_t rows, int64_t columns, const Strided& target,
                float factor) {
  with_element(target.dtype, [&]<class T>(T) {
    (by_columns(target, rows) ? store_by_columns<T> : store_by_rows<T>)(source, pitch, rows, columns, target, factor);
  });
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
