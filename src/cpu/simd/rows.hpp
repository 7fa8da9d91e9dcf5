// Arithmetic on dense rows of floats. Lengths count as whole vectors.
#pragma once

#include <cstdint>

#include "cpu/simd/memory.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

// target = factor * source
HWY_INLINE void copy_row(const float* source, int64_t length, float factor, float* target) {
  for (int64_t i = 0; i < length; i += kLanes) store(load(source + i) * splat(factor), target + i);
}

HWY_INLINE void scale_row(float* row, int64_t length, float factor) { copy_row(row, length, factor, row); }

// target += factor * source
HWY_INLINE void add_row(const float* source, int64_t length, float factor, float* target) {
  for (int64_t i = 0; i < length; i += kLanes) {
    store(mul_add(load(source + i), splat(factor), load(target + i)), target + i);
  }
}

// target += a * b
HWY_INLINE void add_product_row(const float* a, const float* b, int64_t length, float* target) {
  for (int64_t i = 0; i < length; i += kLanes) store(mul_add(load(a + i), load(b + i), load(target + i)), target + i);
}

// The terms of a dot product, summed within each lane.
HWY_INLINE Vec dot_by_lanes(const float* a, const float* b, int64_t length) {
  Vec sum = zeros();
  for (int64_t i = 0; i < length; i += kLanes) sum = mul_add(load(a + i), load(b + i), sum);
  return sum;
}

HWY_INLINE float dot(const float* a, const float* b, int64_t length) {
  return sum_of_lanes(dot_by_lanes(a, b, length));
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();
