// The 16-bit element types and their conversions. They are our own, because cuda_fp16.h and cuda_bf16.h add seconds
// to every compilation.
#pragma once

#include <concepts>
#include <cstdint>

namespace sf::cuda {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
concept HalfWidth = std::same_as<T, Float16> || std::same_as<T, BFloat16>;

namespace ptx {

// Rounds two floats to nearest even; `low` lands at the lower address.
template <HalfWidth T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::same_as<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ __forceinline__ float to_float(float value) { return value; }

__device__ __forceinline__ float to_float(BFloat16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

__device__ __forceinline__ float to_float(Float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

template <HalfWidth T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::same_as<T, BFloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  } else {
    return {to_float(T{static_cast<uint16_t>(pair)}), to_float(T{static_cast<uint16_t>(pair >> 16)})};
  }
}

template <class T>
__device__ __forceinline__ T from_float(float value) {
  if constexpr (HalfWidth<T>) {
    return T{static_cast<uint16_t>(pack<T>(value, 0.0F))};
  } else {
    return value;
  }
}

}  // namespace ptx
}  // namespace sf::cuda
