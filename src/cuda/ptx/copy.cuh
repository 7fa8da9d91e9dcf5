// Copies into shared memory that bypass the registers. For sm_80 and newer.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

// Starts copying 4 or 16 aligned bytes. Unless `present`, it writes zeros and never touches `global`.
template <int kBytes>
  requires(kBytes == 4 || kBytes == 16)
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool present) {
  const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  const uint32_t absent = present ? 0 : 1;
  if constexpr (kBytes == 16) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                 :
                 : "r"(target), "l"(global), "r"(absent)
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }"
                 :
                 : "r"(target), "l"(global), "r"(absent)
                 : "memory");
  }
}

// Starts copying the first `bytes` of 16 aligned ones, and fills the rest with zeros. Unless `bytes` is 0,
// memcheck counts all 16 as read.
__device__ __forceinline__ void copy_part_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared))), "l"(global), "r"(bytes)
               : "memory");
}

// As copy_async<16>, for what is read only once: in L2 such lines take each other's place. ptxas 13.0 emits an illegal
// instruction if it can take a warp-uniform variable out of the sum that `shared` is, so a swizzle should be applied to
// the whole address.
__device__ __forceinline__ void copy_passing_async(uint32_t shared, const void* global, bool present) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
               :
               : "r"(shared), "l"(global), "r"(present ? 1 : 0), "l"(policy)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of this thread's copies, so that the next function can tell them from later ones.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace sf::cuda::ptx
