#include "support/host_tensor.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <utility>

namespace sf::test {
namespace {

constexpr std::byte kPoison{0xff};
constexpr int64_t kGuardBytes = 128;

struct Format {
  int fraction_bits;
  int bias;

  int infinity() const { return (2 * bias + 1) << fraction_bits; }
};

Format format_of(DType dtype) { return dtype == DType::kFloat16 ? Format{10, 15} : Format{7, 127}; }

DLDataType to_dlpack(DType dtype) {
  if (dtype == DType::kBool) return {6, 8, 1};  // kDLBool, which older DLPack headers lack
  const bool is_integer = dtype == DType::kInt32 || dtype == DType::kInt64;
  const DLDataTypeCode code = is_integer ? kDLInt : dtype == DType::kBFloat16 ? kDLBfloat : kDLFloat;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

template <class T>
T read_as(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write_as(T value, std::byte* address) {
  std::memcpy(address, &value, sizeof value);
}

double read(DType dtype, const std::byte* address) {
  if (dtype == DType::kFloat32) return read_as<float>(address);
  if (dtype == DType::kBool) return read_as<uint8_t>(address);
  if (dtype == DType::kInt32) return read_as<int32_t>(address);
  if (dtype == DType::kInt64) return static_cast<double>(read_as<int64_t>(address));
  return decode(dtype, read_as<uint16_t>(address));
}

void write(DType dtype, double value, std::byte* address) {
  if (dtype == DType::kFloat32) return write_as(static_cast<float>(value), address);
  if (dtype == DType::kBool) return write_as(static_cast<uint8_t>(value), address);
  if (dtype == DType::kInt32) return write_as(static_cast<int32_t>(value), address);
  if (dtype == DType::kInt64) return write_as(static_cast<int64_t>(value), address);
  write_as(encode(dtype, value), address);
}

bool is_poison(const std::vector<std::byte>& bytes) { return std::ranges::count(bytes, kPoison) == std::ssize(bytes); }

}  // namespace

double decode(DType dtype, uint16_t bits) {
  const Format format = format_of(dtype);
  const int magnitude = bits & 0x7fff;
  const double sign = bits == magnitude ? 1 : -1;
  if (magnitude > format.infinity()) return std::numeric_limits<double>::quiet_NaN();
  if (magnitude == format.infinity()) return sign * std::numeric_limits<double>::infinity();
  const int exponent = std::max(magnitude >> format.fraction_bits, 1);
  const int significand = magnitude - ((exponent - 1) << format.fraction_bits);
  return sign * std::ldexp(significand, exponent - format.bias - format.fraction_bits);
}

uint16_t encode(DType dtype, double value) {
  const Format format = format_of(dtype);
  if (std::isnan(value)) return 0x7fff;
  const double size = std::clamp(std::abs(value), 0x1p-200, 0x1p200);
  const int exponent = std::max(std::ilogb(size) + format.bias, 1);
  const int significand = static_cast<int>(std::rint(std::ldexp(size, format.bias + format.fraction_bits - exponent)));
  const int magnitude = std::min(((exponent - 1) << format.fraction_bits) + significand, format.infinity());
  return static_cast<uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
}

double unit_roundoff(DType dtype) {
  return dtype == DType::kFloat32 ? 0x1p-24 : std::ldexp(0.5, -format_of(dtype).fraction_bits);
}

HostTensor::HostTensor(DType dtype, std::vector<int64_t> shape, std::vector<int64_t> strides)
    : dtype_(dtype), shape_(std::move(shape)), strides_(std::move(strides)), offsets_{0} {
  if (strides_.empty()) {
    strides_.assign(shape_.size(), 1);
    for (size_t axis = shape_.size(); axis > 1; --axis) strides_[axis - 2] = strides_[axis - 1] * shape_[axis - 1];
  }
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    for (const int64_t outer : std::exchange(offsets_, {})) {
      for (int64_t i = 0; i < shape_[axis]; ++i) offsets_.push_back(outer + i * strides_[axis] * size_of(dtype));
    }
  }
  const int64_t origin = kGuardBytes - (offsets_.empty() ? 0 : std::ranges::min(offsets_));
  for (int64_t& offset : offsets_) offset += origin;
  memory_.assign((offsets_.empty() ? origin : std::ranges::max(offsets_)) + kGuardBytes, kPoison);
  tensor_ = {.data = &memory_[origin],
             .device = {kDLCPU, 0},
             .ndim = static_cast<int32_t>(shape_.size()),
             .dtype = to_dlpack(dtype),
             .shape = shape_.data(),
             .strides = strides_.data()};
}

std::vector<double> HostTensor::values() const {
  std::vector<double> result(offsets_.size());
  for (size_t i = 0; i < offsets_.size(); ++i) result[i] = read(dtype_, &memory_[offsets_[i]]);
  return result;
}

void HostTensor::assign(std::span<const double> values) {
  ASSERT_EQ(values.size(), offsets_.size());
  for (size_t i = 0; i < offsets_.size(); ++i) write(dtype_, values[i], &memory_[offsets_[i]]);
}

void HostTensor::fill(double value) { assign(std::vector<double>(offsets_.size(), value)); }

void HostTensor::fill_normal(unsigned seed, double deviation) {
  std::mt19937_64 engine(seed);
  std::normal_distribution<double> normal(0, deviation);
  for (const int64_t offset : offsets_) write(dtype_, normal(engine), &memory_[offset]);
}

bool HostTensor::is_untouched() const { return is_poison(memory_); }

bool HostTensor::guards_are_intact() const {
  std::vector<std::byte> rest = memory_;
  for (const int64_t offset : offsets_) std::fill_n(&rest[offset], size_of(dtype_), kPoison);
  return is_poison(rest);
}

testing::AssertionResult is_close(const HostTensor& actual, std::span<const double> expected, double absolute,
                                  std::span<const double> slack) {
  if (!actual.guards_are_intact()) return testing::AssertionFailure() << "memory around the elements was written";
  const std::vector<double> values = actual.values();
  if (values.size() != expected.size()) return testing::AssertionFailure() << "the sizes differ";
  const double relative = unit_roundoff(actual.dtype());
  for (size_t i = 0; i < values.size(); ++i) {
    const double extra = slack.empty() ? 0 : slack[i];
    const double allowed = std::isfinite(expected[i]) ? absolute + extra + relative * std::abs(expected[i]) : 0;
    if (values[i] == expected[i] || std::abs(values[i] - expected[i]) <= allowed) continue;
    return testing::AssertionFailure() << "element " << i << " is " << values[i] << ", expected " << expected[i]
                                       << " within " << allowed;
  }
  return testing::AssertionSuccess();
}

}  // namespace sf::test
