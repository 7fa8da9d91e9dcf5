// Copies into shared memory that tell L2 whether the data will be read again. For sm_80 and newer.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

// Data that is `read_once` is the first to leave L2, so a stream of it does not push out what others will use.
__device__ __forceinline__ uint64_t l2_policy(bool read_once) {
  uint64_t once, again;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(again));
  return read_once ? once : again;
}

// As copy_async<16> of copy.cuh, to an address in the shared space.
__device__ __forceinline__ void copy_async(uint32_t shared, const void* global, bool present, uint64_t policy) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
               :
               : "r"(shared), "l"(global), "r"(present ? 1 : 0), "l"(policy)
               : "memory");
}

}  // namespace sf::cuda::ptx
