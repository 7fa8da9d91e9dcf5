// Copies into shared memory that bypass the registers, prefetches, and flags between blocks. For sm_80 and newer.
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

// Waits for this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(global));
}

// Whoever reads `value` with load_acquire also sees what this thread wrote or saw before.
__device__ __forceinline__ void store_release(uint32_t* flag, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" : : "l"(flag), "r"(value) : "memory");
}

__device__ __forceinline__ uint32_t load_acquire(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

// Reads from L2, where blocks meet, and holds up nothing until the value is used.
__device__ __forceinline__ uint32_t load_relaxed(const uint32_t* source) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

__device__ __forceinline__ float4 load_relaxed(const float4* source) {
  float4 v;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(source)
               : "memory");
  return v;
}

}  // namespace sf::cuda::ptx
