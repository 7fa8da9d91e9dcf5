// Products of a few dense float rows with rows of k or v, which are read where they lie and widened in registers.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"
#include "cpu/matrix.hpp"

namespace sf::cpu::SF_ISA {

// Dense rows at any addresses.
struct ScatteredRows {
  const void* base = nullptr;
  const int64_t* offsets = nullptr;  // in bytes
  int64_t count = 0;
  int64_t size = 0;  // elements of each
  DType dtype = DType::kFloat32;
};

// The first `count` rows of a matrix. `offsets` has room for as many.
inline ScatteredRows scatter(Matrix matrix, int64_t count, int64_t size, int64_t* offsets) {
  for (int64_t i = 0; i < count; ++i) offsets[i] = i * matrix.pitch * int64_t{sizeof(float)};
  return {.base = matrix.data, .offsets = offsets, .count = count, .size = size};
}

// Both products prefetch row i of `next` as they read their own row i. It has the same dtype and size, and an offset
// for each of their rows, which need not be a valid one.

// scores = q k^T, where columns past the last key hold anything up to a whole vector. A score's bits depend on neither
// its place nor the dtype that holds the key.
void score_keys(Matrix q, int64_t rows, const ScatteredRows& k, Matrix scores, const ScatteredRows& next);

// out += weights v
void add_values(Matrix weights, int64_t rows, const ScatteredRows& v, Matrix out, const ScatteredRows& next);

}  // namespace sf::cpu::SF_ISA
