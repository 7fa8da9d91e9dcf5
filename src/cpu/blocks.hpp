// Runs of consecutive indices.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integer.hpp"

namespace sf::cpu {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// A length cut into blocks, of which the last may be short.
struct Blocks {
  int64_t length = 0;
  int64_t size = 1;

  int64_t count() const { return ceil_div(length, size); }
  Range operator[](int64_t index) const { return {index * size, std::min(length, (index + 1) * size)}; }
};

}  // namespace sf::cpu
