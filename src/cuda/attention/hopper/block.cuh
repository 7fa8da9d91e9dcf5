// What all the Hopper attention kernels are built on. A block stays on its multiprocessor and works through tiles.
// Its first warpgroup loads, with one thread for each stream of data; the others do the maths.
#pragma once

#include "cuda/attention/hopper/geometry.hpp"
#include "cuda/attention/hopper/variants.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/channel.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace sf::cuda::attention::hopper {

// Tells the block which tiles it has. The loader that is last to be done with a tile leads, and claims the next.
class WorkQueue {
 public:
  __device__ __forceinline__ void init(int following_warps) { channel_.init(following_warps); }

  // The leading thread: visit(work) for each tile, where locate(index) gives its Work.
  template <class Locate, class Visit>
  __device__ __forceinline__ void lead(const Schedule& schedule, const Locate& locate, const Visit& visit) {
    uint32_t index = blockIdx.x;
    for (uint32_t item = 0;; ++item) {
      const Work work = index < schedule.tiles ? locate(index) : Work{};
      channel_.wait_free(item);
      slots_[channel_.stage(item)] = work;
      channel_.publish(item);
      if (work.blocks == 0) return;
      visit(work);
      index = gridDim.x + (schedule.claimed != nullptr ? atomicAdd(schedule.claimed, 1) : index);
    }
  }

  // The one thread of another loading warp: visit(work, item) for each tile.
  template <class Visit>
  __device__ __forceinline__ void follow(const Visit& visit) {
    for (uint32_t item = 0;; ++item) {
      channel_.wait_full(item);
      const Work work = slots_[channel_.stage(item)];
      channel_.release_alone(item);
      if (work.blocks == 0) return;
      visit(work, item);
    }
  }

  // A whole maths warp: the block's tile number `item`. Only lane 0, which releases the slot, reads it.
  __device__ __forceinline__ Work take(uint32_t item) {
    channel_.wait_full(item);
    Work work{};
    if (ptx::lane() == 0) work = slots_[channel_.stage(item)];
    channel_.release(item);
    return {ptx::uniform(work.batch), ptx::uniform(work.head), ptx::uniform(work.first), ptx::uniform(work.blocks)};
  }

 private:
  Work slots_[2];
  Channel<2> channel_;
};

// The body of a kernel. `Kernel` has kGroups maths warpgroups, a struct Shared with init(), load(params, shared, warp)
// and compute(params, shared, warpgroup).
template <class Kernel, class Params>
__device__ __forceinline__ void run_block(const Params& params) {
  using Shared = typename Kernel::Shared;
  constexpr int kGroups = Kernel::kGroups;
  constexpr int kLoaderRegisters = kGroups == 2 ? 24 : 32;
  constexpr int kMathsRegisters = kGroups == 2 ? 240 : 160;
  static_assert((kLoaderRegisters + kGroups * kMathsRegisters) * kWarpgroupThreads <= 65536);
  static_assert(sizeof(Shared) <= kSharedBytes);

  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.init();
  ptx::publish_barriers();
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();

  const int warpgroup = ptx::warpgroup();
  if (warpgroup == 0) {
    ptx::shrink_registers<kLoaderRegisters>();
    const int warp = ptx::uniform(ptx::warp_in_group());
    if (ptx::elect_one()) Kernel::load(params, shared, warp);
  } else {
    ptx::grow_registers<kMathsRegisters>();
    Kernel::compute(params, shared, warpgroup - 1);
  }
}

}  // namespace sf::cuda::attention::hopper

#define SF_DEFINE_KERNEL(NAME, PARAMS, ...)                                                       \
  extern "C" __global__ void __launch_bounds__((1 + __VA_ARGS__::kGroups) * kWarpgroupThreads, 1) \
      NAME(const __grid_constant__ PARAMS params) {                                               \
    run_block<__VA_ARGS__>(params);                                                               \
  }

// Defines the kernels sf_attention_STEM_sm90_bf16_VARIANT and its f16 twin, from KERNEL<T, CONFIG{...}>.
#define SF_DEFINE_KERNELS(STEM, KERNEL, PARAMS, CONFIG, VARIANT, ...)                            \
  inline constexpr CONFIG VARIANT{__VA_ARGS__};                                                  \
  SF_DEFINE_KERNEL(sf_attention_##STEM##_sm90_bf16_##VARIANT, PARAMS, KERNEL<BFloat16, VARIANT>) \
  SF_DEFINE_KERNEL(sf_attention_##STEM##_sm90_f16_##VARIANT, PARAMS, KERNEL<Float16, VARIANT>)
