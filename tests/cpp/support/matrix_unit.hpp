// A matrix unit in plain code, so that what packs its factors is tested on any CPU.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "cpu/matrix_unit.hpp"

namespace sf::test {

inline thread_local bool holds_plain_unit = false;

// c += a b for one tile of each.
inline void multiply_tiles(const float* a, const float* b, cpu::Matrix c) {
  constexpr int64_t kSide = cpu::Packed::kSide;
  uint32_t left[kSide][kSide], right[kSide][kSide];
  std::memcpy(left, a, sizeof left);
  std::memcpy(right, b, sizeof right);
  const auto low = [](uint32_t word) { return std::bit_cast<float>(word << 16); };
  const auto high = [](uint32_t word) { return std::bit_cast<float>(word & 0xffff0000); };
  for (int64_t row = 0; row < kSide; ++row) {
    for (int64_t i = 0; i < kSide; ++i) {
      for (int64_t column = 0; column < kSide; ++column) {
        c[row][column] += low(left[row][i]) * low(right[i][column]) + high(left[row][i]) * high(right[i][column]);
      }
    }
  }
}

inline void multiply_plainly(cpu::Packed a, cpu::Packed b, cpu::Matrix c, const cpu::PackedProduct& product) {
  constexpr int64_t kSide = cpu::Packed::kSide;
  EXPECT_TRUE(holds_plain_unit);
  for (int64_t row = 0; row < product.rows; row += kSide) {
    for (int64_t column = 0; column < product.columns; column += kSide) {
      for (int64_t i = 0; i < kSide && !product.accumulate; ++i) std::fill_n(c[row + i] + column, kSide, 0.0F);
      for (int64_t depth = 0; depth < product.depth; depth += cpu::Packed::kDepth) {
        multiply_tiles(a.tile(row, depth), b.tile(column, depth), c.from(row, column));
      }
    }
  }
}

inline constexpr cpu::MatrixUnit kPlainUnit{.name = "plain",
                                            .acquire = [] { holds_plain_unit = true; },
                                            .release = [] { holds_plain_unit = false; },
                                            .multiply = multiply_plainly};

}  // namespace sf::test
