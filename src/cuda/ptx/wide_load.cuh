// A load for a thread that walks along a row of its own.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

// 16 aligned bytes. L2 fetches the 256 around them, which memory delivers best at once.
__device__ __forceinline__ uint4 load_with_neighbours(const void* global) {
  uint4 words;
  asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(global));
  return words;
}

}  // namespace sf::cuda::ptx
