// A chunk whose loads and stores are single predicated instructions. Said in C++, the compiler branches around them, or
// merges a wide store with its element-wise neighbour into narrow ones.
#pragma once

#include <cstdint>

#include "cuda/common/chunk.cuh"

namespace sf::cuda::conv {

// Hides how an address came about, so that the compiler keeps it and does not work it out again at every use.
template <class T>
__device__ __forceinline__ T* pinned(T* address) {
  asm("" : "+l"(address));
  return address;
}

// T is a floating-point element, or int32_t.
template <class T, int kCount>
struct Packet : Chunk<T, kCount> {
  using Chunk<T, kCount>::kBytes;
  using Chunk<T, kCount>::kWords;
  using Chunk<T, kCount>::words;

  __device__ __forceinline__ static Packet rounded(const float (&values)[kCount]) {
    Packet packet;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (HalfWidth<T>) {
        packet.words[i] = ptx::pack<T>(values[2 * i], values[kCount > 1 ? 2 * i + 1 : 0]);
      } else {
        packet.words[i] = __float_as_uint(values[i]);
      }
    }
    return packet;
  }

#define SF_IF(instruction) "{ .reg .pred on; setp.ne.s32 on, %0, 0; @on " instruction "; }"
#define SF_INTO(instruction, on) "{ .reg .pred on; setp.ne.s32 on, " on ", 0; @on " instruction "; }"

  // Keeps its contents unless `on`.
  __device__ __forceinline__ void load_if(int on, const void* source) {
    if constexpr (kBytes == 2) {
      asm volatile(SF_INTO("ld.global.u16 %0, [%1]", "%2") : "+r"(words[0]) : "l"(source), "r"(on));
    } else if constexpr (kBytes == 4) {
      asm volatile(SF_INTO("ld.global.b32 %0, [%1]", "%2") : "+r"(words[0]) : "l"(source), "r"(on));
    } else if constexpr (kBytes == 8) {
      asm volatile(SF_INTO("ld.global.v2.b32 {%0, %1}, [%2]", "%3")
                   : "+r"(words[0]), "+r"(words[1])
                   : "l"(source), "r"(on));
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        asm volatile(SF_INTO("ld.global.v4.b32 {%0, %1, %2, %3}, [%4]", "%5")
                     : "+r"(words[i]), "+r"(words[i + 1]), "+r"(words[i + 2]), "+r"(words[i + 3])
                     : "l"(static_cast<const uint32_t*>(source) + i), "r"(on));
      }
    }
  }

  __device__ __forceinline__ void store_if(int on, void* target) const {
    if constexpr (kBytes == 2) {
      asm volatile(SF_IF("st.global.u16 [%1], %2")::"r"(on), "l"(target), "r"(words[0]));
    } else if constexpr (kBytes == 4) {
      asm volatile(SF_IF("st.global.b32 [%1], %2")::"r"(on), "l"(target), "r"(words[0]));
    } else if constexpr (kBytes == 8) {
      asm volatile(SF_IF("st.global.v2.b32 [%1], {%2, %3}")::"r"(on), "l"(target), "r"(words[0]), "r"(words[1]));
    } else {
      static_assert(kBytes == 16);
      asm volatile(SF_IF("st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(on), "l"(target), "r"(words[0]), "r"(words[1]),
                   "r"(words[2]), "r"(words[3]));
    }
  }

#undef SF_IF
#undef SF_INTO

  // The elements whose bits are set in `which`, one by one and at any alignment, into a packet of zeros.
  __device__ __forceinline__ void load_some(unsigned which, const T* source) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Packet<T, 1> element;
      element.load_if(which & 1U << i, source + i);
      words[i * sizeof(T) / 4] |= element.words[0] << (i * sizeof(T) % 4 * 8);
    }
  }

  __device__ __forceinline__ void store_some(unsigned which, T* target) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Packet<T, 1> element;
      element.words[0] = words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8);
      element.store_if(which & 1U << i, target + i);
    }
  }
};

}  // namespace sf::cuda::conv
