// Loads and stores through which the blocks of one grid hand data to each other.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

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
