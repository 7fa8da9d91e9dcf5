// Products of float matrices that are small enough to stay in a core's cache.
#pragma once

#include <cstdint>

#include "cpu/matrix.hpp"
#include "cpu/prefetcher.hpp"

namespace sf::cpu {

// The left factor. Its elements are broadcast one at a time, so it may as well be a transpose.
struct LeftFactor {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;

  LeftFactor from(int64_t row, int64_t depth = 0) const {
    return {data + row * row_stride + depth * depth_stride, row_stride, depth_stride};
  }
};

inline LeftFactor plain(Matrix matrix) { return {matrix.data, matrix.pitch, 1}; }
inline LeftFactor transposed(Matrix matrix) { return {matrix.data, 1, matrix.pitch}; }

struct Product {
  int64_t rows;
  int64_t columns;  // counts as the next whole number of vectors
  int64_t depth;
  bool accumulate = false;
  float decay = 1;                   // what c is multiplied by when it accumulates
  Prefetcher* prefetcher = nullptr;  // advanced a little with each register tile
};

namespace SF_ISA {

// c = a b, or c = decay c + a b. Each element's products are summed in order of depth, so its bits depend on neither
// its place in c nor the size of c.
void multiply(LeftFactor a, Matrix b, Matrix c, const Product& product);

// The same, with each `run` products summed on their own before they join c, which loses less to rounding.
void multiply_in_runs(LeftFactor a, Matrix b, Matrix c, Product product, int64_t run);

}  // namespace SF_ISA
}  // namespace sf::cpu
