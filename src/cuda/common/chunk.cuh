// A few consecutive elements, moved in the widest accesses that they allow.
//
// Loading and converting are separate steps, because a warp stalls at the first use of a loaded value: a kernel that
// loads all its chunks before it converts any has them in flight together.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/common/operand.hpp"
#include "cuda/ptx/convert.cuh"

namespace sf::cuda {

template <int kCount>
using Floats = std::array<float, kCount>;

template <class T>
inline constexpr FloatType kFloatType = std::same_as<T, BFloat16>  ? FloatType::kBFloat16
                                        : std::same_as<T, Float16> ? FloatType::kFloat16
                                                                   : FloatType::kFloat32;

namespace detail {

template <int kBytes>
__device__ __forceinline__ void load_words(const void* source, uint32_t* words) {
  if constexpr (kBytes == 2) {
    words[0] = *static_cast<const uint16_t*>(source);
  } else if constexpr (kBytes == 4) {
    words[0] = *static_cast<const uint32_t*>(source);
  } else if constexpr (kBytes == 8) {
    const uint2 pair = *static_cast<const uint2*>(source);
    words[0] = pair.x, words[1] = pair.y;
  } else {
#pragma unroll
    for (int i = 0; i < kBytes / 4; i += 4) {
      const uint4 four = static_cast<const uint4*>(source)[i / 4];
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  }
}

template <int kBytes>
__device__ __forceinline__ void store_words(const uint32_t* words, void* target) {
  if constexpr (kBytes == 2) {
    *static_cast<uint16_t*>(target) = static_cast<uint16_t>(words[0]);
  } else if constexpr (kBytes == 4) {
    *static_cast<uint32_t*>(target) = words[0];
  } else if constexpr (kBytes == 8) {
    *static_cast<uint2*>(target) = {words[0], words[1]};
  } else {
#pragma unroll
    for (int i = 0; i < kBytes / 4; i += 4) {
      static_cast<uint4*>(target)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
  }
}

template <class T, int kCount>
__device__ __forceinline__ Floats<kCount> widen(const uint32_t* words) {
  Floats<kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (HalfWidth<T>) {
      const float2 pair = ptx::unpack<T>(words[i / 2]);
      values[i] = i % 2 == 0 ? pair.x : pair.y;
    } else {
      values[i] = __uint_as_float(words[i]);
    }
  }
  return values;
}

}  // namespace detail

// kCount elements of T, zero until loaded. The address is aligned to the chunk's size or to 16 bytes.
template <class T, int kCount>
struct Chunk {
  static constexpr int kBytes = kCount * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;

  uint32_t words[kWords] = {};

  __device__ __forceinline__ void load(const void* data, int64_t offset) {
    detail::load_words<kBytes>(static_cast<const T*>(data) + offset, words);
  }

  __device__ __forceinline__ Floats<kCount> floats() const { return detail::widen<T, kCount>(words); }

  static __device__ __forceinline__ void store(const Floats<kCount>& values, void* data, int64_t offset) {
    uint32_t rounded[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (HalfWidth<T>) {
        rounded[i] = ptx::pack<T>(values[2 * i], kCount > 1 ? values[2 * i + 1] : 0.0F);
      } else {
        rounded[i] = __float_as_uint(values[i]);
      }
    }
    detail::store_words<kBytes>(rounded, static_cast<T*>(data) + offset);
  }
};

// The same for an operand whose dtype is known only at run time. It takes the registers of a float32 chunk.
template <int kCount>
struct AnyChunk {
  uint32_t words[kCount] = {};

  __device__ __forceinline__ void load(const auto& from, int64_t offset) {
    if (from.type == FloatType::kFloat32) {
      detail::load_words<4 * kCount>(static_cast<const float*>(from.data) + offset, words);
    } else {
      detail::load_words<2 * kCount>(static_cast<const uint16_t*>(from.data) + offset, words);
    }
  }

  __device__ __forceinline__ Floats<kCount> floats(const auto& from) const {
    if (from.type == FloatType::kFloat32) return detail::widen<float, kCount>(words);
    if (from.type == FloatType::kBFloat16) return detail::widen<BFloat16, kCount>(words);
    return detail::widen<Float16, kCount>(words);
  }

  static __device__ __forceinline__ void store(const Floats<kCount>& values, const auto& to, int64_t offset) {
    if (to.type == FloatType::kFloat32) {
      Chunk<float, kCount>::store(values, to.data, offset);
    } else if (to.type == FloatType::kBFloat16) {
      Chunk<BFloat16, kCount>::store(values, to.data, offset);
    } else {
      Chunk<Float16, kCount>::store(values, to.data, offset);
    }
  }
};

}  // namespace sf::cuda
