// Operands with more than 16 bits, for the chunks whose sums cancel.
#pragma once

#include <concepts>

#include "cuda/matrix_scan/tiles.cuh"

namespace sf::cuda::matrix_scan {

template <HalfWidth T, int kColumns>
__device__ __forceinline__ RegisterOperand<T, kColumns> rounded(const Accumulator<kColumns>& sums) {
  RegisterOperand<T, kColumns> result;
  result.pack(sums);
  return result;
}

// What rounding to T takes from `sums`.
template <HalfWidth T, int kColumns>
__device__ __forceinline__ Accumulator<kColumns> residual(const Accumulator<kColumns>& sums) {
  Accumulator<kColumns> result;
  rounded<T>(sums).unpack(result);
  result.for_each(sums, [](float& value, float exact, int, int) { value = exact - value; });
  return result;
}

// A step learns whether its chunk is split from a std::bool_constant, or from a bool where one copy serves both kinds.
template <class Flag>
concept AtRunTime = std::same_as<Flag, bool>;

// The left operand of a product: rounded, and with kSplit also what that took.
template <HalfWidth T, bool kSplit, int kColumns = kChunk>
struct Parts {
  static constexpr int kCount = kSplit ? 2 : 1;

  RegisterOperand<T, kColumns> high, low;

  Parts() = default;

  __device__ __forceinline__ explicit Parts(const Accumulator<kColumns>& sums) : high(rounded<T>(sums)) {
    if constexpr (kSplit) low = rounded<T>(residual<T>(sums));
  }

  // Starts kCount products.
  __device__ __forceinline__ void start_adding(Sums& result, auto right) {
    start_adding_product(result, high, right);
    if constexpr (kSplit) start_adding_product(result, low, right);
  }

  // The same for a right operand in two parts. With kSplit it starts three products: low times low is negligible.
  static constexpr int kPairCount = kSplit ? 3 : 1;

  template <bool kAdd>
  __device__ __forceinline__ void start(Sums& result, auto right_high, auto right_low) {
    detail::product<kAdd>(result, high, right_high);
    if constexpr (kSplit) {
      start_adding_product(result, low, right_high);
      start_adding_product(result, high, right_low);
    }
  }
};

// A float of this size holds a whole number from -128 to 127, plus 128, in its lowest byte.
inline constexpr float kByteOffset = 0x1p23F + 128;

template <HalfWidth T>
__device__ __forceinline__ void store_residuals(Residuals& target, const Sums& sums) {
  constexpr float kMostUnits = 127;
  Sums rest = residual<T>(sums);
  float largest = 1e-30F;
  rest.for_each([&](float value, int, int) { largest = fmaxf(largest, fabsf(value)); });
  const float per_unit = kMostUnits * ptx::reciprocal(largest);
  const auto two_bytes = [&](int i) {
    return __byte_perm(__float_as_uint(fmaf(rest.values[i], per_unit, kByteOffset)),
                       __float_as_uint(fmaf(rest.values[i + 1], per_unit, kByteOffset)), 0x40);
  };
  const auto four_bytes = [&](int i) { return __byte_perm(two_bytes(i), two_bytes(i + 2), 0x5410); };
  const int thread = static_cast<int>(ptx::fresh_thread_index() % kGroupThreads);
#pragma unroll
  for (int step = 0; step < kChunk / kMmaDepth; ++step) {
    *reinterpret_cast<uint2*>(target.bytes[step][thread]) = {four_bytes(8 * step), four_bytes(8 * step + 4)};
  }
  target.units[thread] = largest * (1 / kMostUnits);
}

// A thread's residuals in 16 columns of a tile, on their way back.
class ResidualBlock {
 public:
  __device__ __forceinline__ ResidualBlock(const Residuals& source, int step)
      : bytes_(*reinterpret_cast<const uint2*>(source.bytes[step][threadIdx.x % kGroupThreads])),
        unit_(source.units[threadIdx.x % kGroupThreads]) {}

  __device__ __forceinline__ Accumulator<kMmaDepth> floats() const {
    Accumulator<kMmaDepth> result;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t bits = __byte_perm(i < 4 ? bytes_.x : bytes_.y, __float_as_uint(0x1p23F), 0x7650 + i % 4);
      result.values[i] = (__uint_as_float(bits) - kByteOffset) * unit_;
    }
    return result;
  }

 private:
  uint2 bytes_;
  float unit_;
};

}  // namespace sf::cuda::matrix_scan
