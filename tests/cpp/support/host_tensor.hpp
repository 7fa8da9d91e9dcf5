// Tensors for tests of the CPU kernels.
#pragma once

#include <dlpack/dlpack.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/dtype.hpp"

namespace sf::test {

inline constexpr DType kFloatDTypes[] = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

// A float16 or bfloat16 from its bits and back, stated from the formats' definitions. Ties round to even.
double decode(DType dtype, uint16_t bits);
uint16_t encode(DType dtype, double value);

// The largest relative error of rounding to a floating-point dtype.
double unit_roundoff(DType dtype);

// Owns its memory, which starts as NaN (or -1) throughout: the elements, the gaps between them and a band on each side.
// Values go in and out as doubles in row-major order, whatever the strides are.
class HostTensor {
 public:
  // Strides may be zero or negative; none stands for row-major order. Complex dtypes are not supported.
  HostTensor(DType dtype, std::vector<int64_t> shape, std::vector<int64_t> strides = {});

  HostTensor(HostTensor&&) = default;
  HostTensor& operator=(HostTensor&&) = default;

  operator const DLTensor*() const { return &tensor_; }  // NOLINT(google-explicit-constructor)

  DType dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  int64_t elements() const { return std::ssize(offsets_); }

  std::vector<double> values() const;
  void assign(std::span<const double> values);
  void fill(double value);
  void fill_normal(unsigned seed, double deviation = 1);

  // Whether nothing at all has been written, and whether nothing but the elements has.
  bool is_untouched() const;
  bool guards_are_intact() const;

 private:
  DType dtype_;
  std::vector<int64_t> shape_, strides_;
  std::vector<int64_t> offsets_;  // of each element in memory_, in bytes
  std::vector<std::byte> memory_;
  DLTensor tensor_{};
};

// Passes if the guards are intact and each element is within `absolute`, plus its dtype's rounding, of the expected.
// `slack`, if given, is a further allowance for each element.
testing::AssertionResult is_close(const HostTensor& actual, std::span<const double> expected, double absolute,
                                  std::span<const double> slack = {});

}  // namespace sf::test
