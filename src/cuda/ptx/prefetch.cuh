// Requests for global memory that will be read later. They take no register, and nothing waits for them.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(global));
}

// The address and the size are multiples of 16. It does nothing before Hopper.
__device__ __forceinline__ void prefetch_bulk_to_l2([[maybe_unused]] const void* global,
                                                    [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(global), "r"(bytes) : "memory");
#endif
}

}  // namespace sf::cuda::ptx
