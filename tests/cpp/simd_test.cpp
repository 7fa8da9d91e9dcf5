#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "simd_probes.hpp"
#include "support/cpu.hpp"
#include "support/host_tensor.hpp"

namespace sf::cpu {
namespace {

using test::for_each_isa;
using test::HostTensor;

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr DType kHalfDTypes[] = {DType::kFloat16, DType::kBFloat16};

float at(Function function, float x) { return SF_FOR_ISA(active_isa(), probe_function)(function, x); }

// Equal to the bit, or both NaN.
bool same(double a, double b) { return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b); }

int64_t lanes() { return active_isa() == Isa::kAvx512 ? 16 : active_isa() == Isa::kAvx2 ? 8 : 4; }

// The relative error must stay under `bound` plus `slope` times |x|.
void expect_accurate(Function function, double (*exact)(double), float low, float high, double bound,
                     double slope = 0) {
  constexpr int kPoints = 20011;
  for_each_isa([&] {
    for (int i = 0; i <= kPoints; ++i) {
      const float x = std::lerp(low, high, static_cast<float>(i) / kPoints);
      ASSERT_NEAR(at(function, x), exact(x), (bound + slope * std::abs(x)) * std::abs(exact(x))) << "at " << x;
    }
  });
}

TEST(SimdMath, KeepsItsErrorBounds) {
  const auto logarithm = [](double x) { return std::log(x); };
  expect_accurate(Function::kExp2, [](double x) { return std::exp2(x); }, -126, 127, 2.5e-7);
  expect_accurate(Function::kExp, [](double x) { return std::exp(x); }, -87, 87, 2.5e-7, 7e-8);
  expect_accurate(Function::kLog, logarithm, 1e-37F, 4, 3e-7);
  expect_accurate(Function::kLog, logarithm, 4, 3e38F, 3e-7);
  expect_accurate(Function::kSoftplus, [](double x) { return std::log1p(std::exp(x)); }, -80, 80, 4e-7, 7e-8);
  expect_accurate(Function::kSigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }, -80, 80, 4e-7, 7e-8);
  expect_accurate(Function::kSilu, [](double x) { return x / (1 + std::exp(-x)); }, -80, 80, 4e-7, 7e-8);
}

TEST(SimdMath, Exp2IsExactForWholeNumbers) {
  for_each_isa([] {
    for (int n = -126; n <= 127; ++n) ASSERT_EQ(at(Function::kExp2, static_cast<float>(n)), std::ldexp(1.0F, n));
  });
}

TEST(SimdMath, HasTheRightLimits) {
  const struct {
    Function function;
    float at_minus_infinity, at_infinity;
  } limits[] = {{Function::kExp2, 0, kInf},     {Function::kExp, 0, kInf},  {Function::kLog, kNan, kInf},
                {Function::kSoftplus, 0, kInf}, {Function::kSigmoid, 0, 1}, {Function::kSilu, kNan, kInf}};
  for_each_isa([&] {
    for (const auto& limit : limits) {
      SCOPED_TRACE(static_cast<int>(limit.function));
      EXPECT_PRED2(same, at(limit.function, -kInf), limit.at_minus_infinity);
      EXPECT_PRED2(same, at(limit.function, kInf), limit.at_infinity);
      EXPECT_PRED2(same, at(limit.function, kNan), kNan);
    }
    EXPECT_EQ(at(Function::kLog, 0), -kInf);
    EXPECT_EQ(at(Function::kSilu, -1000), 0);
  });
}

TEST(SimdMemory, LoadsEvery16BitValue) {
  std::vector<uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  std::vector<float> values(bits.size());
  for (const DType dtype : kHalfDTypes) {
    for_each_isa([&] {
      SF_FOR_ISA(active_isa(), probe_load)({bits.data(), dtype}, 1, std::ssize(bits), {values.data()}, 1);
      for (const uint16_t each : bits) ASSERT_PRED2(same, values[each], test::decode(dtype, each)) << each;
    });
  }
}

// Every value of the dtype, every tie between two of them, and the floats on either side of that.
std::vector<float> rounding_cases(DType dtype) {
  std::vector<float> cases = {
      std::bit_cast<float>(0x7f800001U), std::bit_cast<float>(0xffffffffU),        65520, 65519.99F,
      std::numeric_limits<float>::max(), std::numeric_limits<float>::denorm_min(), 1e5F,  -1e9F};
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const double value = test::decode(dtype, bits);
    const auto tie = static_cast<float>((value + test::decode(dtype, bits + 1)) / 2);
    cases.insert(cases.end(),
                 {static_cast<float>(value), tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
  }
  cases.resize(round_up(cases.size(), kLineFloats));
  return cases;
}

TEST(SimdMemory, StoresRoundToNearestEven) {
  for (const DType dtype : kHalfDTypes) {
    std::vector<float> values = rounding_cases(dtype);
    std::vector<uint16_t> bits(values.size());
    for_each_isa([&] {
      SF_FOR_ISA(active_isa(), probe_store)({values.data()}, 1, std::ssize(values), {bits.data(), dtype}, 1);
      for (size_t i = 0; i < values.size(); ++i) {
        const double expected = test::decode(dtype, test::encode(dtype, values[i]));
        ASSERT_PRED2(same, test::decode(dtype, bits[i]), expected) << short_name(dtype) << " of " << values[i];
      }
    });
  }
}

void check_tile(DType dtype, int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride) {
  constexpr int64_t kPitch = 64;
  HostTensor source(dtype, {rows, columns}, {row_stride, column_stride});
  source.fill_normal(1);
  const std::vector<double> values = source.values();
  const auto view = [&](const DLTensor* tensor) { return Strided{tensor->data, dtype, row_stride, column_stride}; };

  std::vector<float> scratch((rows + 1) * kPitch, kNan);
  SF_FOR_ISA(active_isa(), probe_load)(view(source), rows, columns, {scratch.data(), kPitch}, 4);
  for (int64_t i = 0; i < std::ssize(scratch); ++i) {
    const auto [row, column] = std::div(i, kPitch);
    const bool is_written = row < rows && column < round_up(columns, lanes());
    const double expected = !is_written ? kNan : column < columns ? 4 * values[row * columns + column] : 0;
    ASSERT_PRED2(same, scratch[i], expected) << "row " << row << " column " << column;
  }

  const HostTensor target(dtype, {rows, columns}, {row_stride, column_stride});
  SF_FOR_ISA(active_isa(), probe_store)({scratch.data(), kPitch}, rows, columns, view(target), 0.25F);
  ASSERT_EQ(target.values(), values);
  ASSERT_TRUE(target.guards_are_intact());
}

TEST(SimdTile, CopiesAnyShapeAndStridesAndNothingMore) {
  for_each_isa([] {
    for (const DType dtype : test::kFloatDTypes) {
      for (const int64_t rows : {0, 1, 2, 7, 16, 35}) {
        for (const int64_t columns : {0, 1, 3, 4, 15, 16, 17, 41}) {
          SCOPED_TRACE(testing::Message() << short_name(dtype) << " " << rows << " x " << columns);
          check_tile(dtype, rows, columns, 50, 1);
          check_tile(dtype, rows, columns, 1, 37);
          check_tile(dtype, rows, columns, 130, -3);
        }
      }
    }
  });
}

// Small whole numbers, so the product is exact.
void check_product(const Product& product, bool transpose) {
  constexpr int64_t kPitch = 160;
  std::vector<float> memory(3 * 16 * kPitch);
  for (size_t i = 0; i < memory.size(); ++i) memory[i] = static_cast<float>(i * i % 23) - 11;
  const Matrix a{memory.data(), kPitch};
  const Matrix b = a.from(16);
  const Matrix c = a.from(32);

  std::vector<float> expected = memory;
  for (int64_t i = 0; i < product.rows; ++i) {
    for (int64_t j = 0; j < round_up(product.columns, lanes()); ++j) {
      float sum = product.accumulate ? c[i][j] : 0;
      for (int64_t k = 0; k < product.depth; ++k) sum += (transpose ? a[k][i] : a[i][k]) * b[k][j];
      expected[&c[i][j] - a.data] = sum;
    }
  }
  SF_FOR_ISA(active_isa(), probe_multiply)(transpose ? transposed(a) : plain(a), b, c, product);
  ASSERT_TRUE(memory == expected) << product.rows << " x " << product.columns << " x " << product.depth;
}

TEST(SimdGemm, MultipliesEveryTileShapeAndWritesNothingMore) {
  for_each_isa([] {
    for (int64_t rows = 0; rows <= 13; ++rows) {
      for (const int64_t columns : {0, 1, 8, 9, 28, 48, 64, 65, 112, 145}) {
        for (const int64_t depth : {0, 1, 4, 11})
          check_product({rows, columns, depth, rows % 2 == 0}, columns % 2 == 0);
      }
    }
  });
}

}  // namespace
}  // namespace sf::cpu
