// A copy into shared memory that stops short of the end of its vector. It is waited for as those of copy.cuh are.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

// Starts copying the first `bytes` of 16 aligned ones, and fills the rest with zeros. Unless `bytes` is 0,
// memcheck counts all 16 as read.
__device__ __forceinline__ void copy_part_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared))), "l"(global), "r"(bytes)
               : "memory");
}

}  // namespace sf::cuda::ptx
