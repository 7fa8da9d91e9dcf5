// A thread's place in a warp-specialised block.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"

namespace sf::cuda {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupWarps = 4;

namespace ptx {

// Lane 0's value. Tells the compiler that a value is the same across the warp, so it can use a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ __forceinline__ int warp_in_group() { return static_cast<int>(threadIdx.x / 32 % kWarpgroupWarps); }
__device__ __forceinline__ int warpgroup() { return uniform(static_cast<int>(threadIdx.x / kWarpgroupThreads)); }

// True in one lane of a converged warp, the same one each time.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// A warpgroup gives registers back to the block, or takes them from it, up to this many a thread.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
}  // namespace sf::cuda
