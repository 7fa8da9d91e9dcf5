// A copy into shared memory of what is read only once: in L2 such lines take each other's place.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

// As copy_async<16>. ptxas 13.0 emits an illegal instruction if it can take a warp-uniform variable out of the sum that
// `shared` is, so a swizzle should be applied to the whole address.
__device__ __forceinline__ void copy_passing_async(uint32_t shared, const void* global, bool present) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
               :
               : "r"(shared), "l"(global), "r"(present ? 1 : 0), "l"(policy)
               : "memory");
}

}  // namespace sf::cuda::ptx
