// Operands, launches and error bounds for kernels in PTO's CPU simulator.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "pipes.hpp"

#include "ascend/pipeline.hpp"

namespace sf::ascend::test {

static_assert(!std::is_same_v<bfloat16_t, half>, "without <stdfloat> the simulator's bfloat16 is a float16");
using Dtypes = testing::Types<float, half, bfloat16_t>;

constexpr int kVectorCores = 48;
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Runs kernel(Core) on each core in turn. Each finds its buffer full of NaNs.
template <class Kernel>
void launch(int cores, Kernel kernel) {
  for (int core = 0; core < cores; ++core) {
    std::memset(buffer(), 0xff, kChipBytes);
    pipes = {};
    kernel(Core{core, cores});
    ASSERT_EQ(pipes.fault(), "") << "on core " << core;
  }
}

// A matrix that starts as NaNs, with a margin of them after each row and after the last. An absent one reads as zero.
template <class T>
class Operand {
 public:
  Operand(int64_t rows, int64_t cols, bool present = true)
      : rows_(rows), cols_(cols), present_(present), data_((rows + 1) * stride(), T(kNaN)) {}

  Operand& draw(std::mt19937& random, double low, double high) {
    std::uniform_real_distribution<double> uniform(low, high);
    for (int64_t i = 0; i < rows_ * cols_; ++i) set(i / cols_, i % cols_, uniform(random));
    return *this;
  }

  void set(int64_t row, int64_t col, double value) { data_[row * stride() + col] = T(value); }
  double operator()(int64_t row, int64_t col) const { return present_ ? double(data_[row * stride() + col]) : 0; }
  Matrix<T> matrix() { return {present_ ? data_.data() : nullptr, stride()}; }

  // Each element may be off by its one rounding to T, and by float32's noise: 2e-6 of the largest expected value.
  void expect(const char* name, const Operand<double>& expected) const {
    if (!present_) return;
    const double rounding = std::is_same_v<T, half> ? 0x1p-11 : std::is_same_v<T, bfloat16_t> ? 0x1p-8 : 0x1p-24;
    double largest = 0;
    for (int64_t i = 0; i < rows_ * cols_; ++i) largest = std::fmax(largest, std::abs(expected(i / cols_, i % cols_)));
    for (int64_t row = 0; row <= rows_; ++row) {
      for (int64_t col = 0; col < stride(); ++col) {
        const double got = (*this)(row, col), want = expected(row, col);
        const bool right =
            std::isnan(want) ? std::isnan(got) : std::abs(got - want) <= rounding * std::abs(want) + 2e-6 * largest;
        if (!right) FAIL() << name << "[" << row << ", " << col << "] is " << got << ", not " << want;
      }
    }
  }

 private:
  int64_t stride() const { return cols_ + 3; }

  int64_t rows_, cols_;
  bool present_;
  std::vector<T> data_;
};

// Sequences of the given lengths: a plain batch if they are all equal, and packed otherwise.
class Batch {
 public:
  explicit Batch(const std::vector<int>& lengths)
      : count(lengths.size()), packed_(std::ranges::min(lengths) != std::ranges::max(lengths)) {
    for (const int length : lengths) starts.push_back(tokens += length);
  }
  Sequences sequences() { return {count, packed_ ? 0 : starts[1], packed_ ? starts.data() : nullptr}; }

  int count, tokens = 0;
  std::vector<int32_t> starts{0};

 private:
  bool packed_;
};

inline double exact_silu(double x) { return x / (1 + std::exp(-x)); }

}  // namespace sf::ascend::test
