// A thread's place in a warp-specialised block.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/tile/layout.hpp"

namespace sf::cuda {

// Whether this is a *_sm90.cu file, which may use wgmma. Every other file is the portable path, on any GPU.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHopperPath = true;
#else
inline constexpr bool kHopperPath = false;
#endif

namespace ptx {

// Lane 0's value. Tells the compiler that a value is the same across the warp, so it can use a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// threadIdx.x, read anew. What is worked out from it stays where it is written: the compiler would otherwise lift it
// out of every loop, and hold registers for it through the ones that are short of them.
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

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
