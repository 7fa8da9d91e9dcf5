// Dense float matrices in scratch memory.
#pragma once

#include <cstdint>

#include "core/integer.hpp"

namespace sf::cpu {

// The floats in a cache line, which is also the widest vector of any ISA.
inline constexpr int64_t kLineFloats = 16;

// Room for a row in an odd number of cache lines, so that a column of such rows spreads over all the cache's sets.
inline int64_t spread_pitch(int64_t columns) { return (ceil_div(columns, kLineFloats) | 1) * kLineFloats; }

struct Matrix {
  float* data = nullptr;
  int64_t pitch = 0;

  float* operator[](int64_t row) const { return data + row * pitch; }
  Matrix from(int64_t row, int64_t column = 0) const { return {data + row * pitch + column, pitch}; }
};

// Lays out one thread's scratch. A plan adds the parts, and each thread finds them from its own base address.
class ScratchLayout {
 public:
  struct Part {
    int64_t offset = 0;
    int64_t pitch = 0;

    Matrix at(float* base) const { return {base + offset, pitch}; }
  };

  Part add(int64_t rows, int64_t columns) {
    const Part part{floats_, spread_pitch(columns)};
    floats_ += rows * part.pitch;
    return part;
  }

  int64_t floats() const { return floats_; }

 private:
  int64_t floats_ = 0;
};

}  // namespace sf::cpu
