// A few adjacent elements, moved with as few instructions as their size allows and kept in registers as they came.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>

#include "cuda/causal_conv1d/params.hpp"
#include "cuda/ptx/convert.cuh"

namespace sf::cuda::conv {

// T is a floating-point element, or int32_t. It starts as zeros.
template <class T, int kCount>
class Packet {
 public:
  static constexpr int kBytes = kCount * sizeof(T);
  static constexpr int kAlignment = std::min(kBytes, kVectorBytes);

  __device__ __forceinline__ static bool aligned(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % kAlignment == 0;
  }

  __device__ __forceinline__ void load(const T* source) {
    if constexpr (kBytes == 2) {
      words_[0] = source->bits;
    } else if constexpr (kBytes == 4) {
      words_[0] = *reinterpret_cast<const uint32_t*>(source);
    } else if constexpr (kBytes == 8) {
      const uint2 pair = *reinterpret_cast<const uint2*>(source);
      words_[0] = pair.x, words_[1] = pair.y;
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 quad = reinterpret_cast<const uint4*>(source)[i / 4];
        words_[i] = quad.x, words_[i + 1] = quad.y, words_[i + 2] = quad.z, words_[i + 3] = quad.w;
      }
    }
  }

  __device__ __forceinline__ void store(T* target) const {
    if constexpr (kBytes == 2) {
      target->bits = static_cast<uint16_t>(words_[0]);
    } else if constexpr (kBytes == 4) {
      *reinterpret_cast<uint32_t*>(target) = words_[0];
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(target) = {words_[0], words_[1]};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        reinterpret_cast<uint4*>(target)[i / 4] = {words_[i], words_[i + 1], words_[i + 2], words_[i + 3]};
      }
    }
  }

  // Elements `low` to `high` - 1 alone, one by one and at any alignment. Either bound may lie outside the packet.
  __device__ __forceinline__ void load_part(const T* source, int low, int high) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (HalfWidth<T>) {
        words_[i / 2] |= uint32_t{i >= low && i < high ? source[i].bits : uint16_t{0}} << (i % 2 * 16);
      } else {
        if (i >= low && i < high) words_[i] = reinterpret_cast<const uint32_t*>(source)[i];
      }
    }
  }

  __device__ __forceinline__ void store_part(T* target, int low, int high) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < low || i >= high) continue;
      if constexpr (HalfWidth<T>) {
        target[i].bits = static_cast<uint16_t>(words_[i / 2] >> (i % 2 * 16));
      } else {
        reinterpret_cast<uint32_t*>(target)[i] = words_[i];
      }
    }
  }

  __device__ __forceinline__ auto operator[](int i) const {
    if constexpr (HalfWidth<T>) {
      const float2 pair = ptx::unpack<T>(words_[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else if constexpr (std::same_as<T, float>) {
      return __uint_as_float(words_[i]);
    } else {
      return static_cast<T>(words_[i]);
    }
  }

  __device__ __forceinline__ static Packet rounded(const float (&values)[kCount]) {
    Packet packet;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (HalfWidth<T>) {
        packet.words_[i] = ptx::pack<T>(values[2 * i], values[kCount > 1 ? 2 * i + 1 : 0]);
      } else {
        packet.words_[i] = __float_as_uint(values[i]);
      }
    }
    return packet;
  }

 private:
  static constexpr int kWords = ceil_div(kBytes, 4);

  uint32_t words_[kWords] = {};
};

}  // namespace sf::cuda::conv
