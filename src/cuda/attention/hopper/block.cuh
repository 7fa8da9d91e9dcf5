// What all the Hopper attention kernels are built on. A block stays on its multiprocessor and works through tiles.
// Its first warpgroup loads, with one thread for each stream of data and one that finds the tiles; the others do the
// maths.
#pragma once

#include "cuda/attention/hopper/geometry.hpp"
#include "cuda/attention/hopper/variants.hpp"
#include "cuda/driver/framed_map.hpp"
#include "cuda/ptx/framed_tma.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/channel.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace sf::cuda::attention::hopper {

// Calls visit(panel, corner) for each panel of a Target tile of `head` that starts `rows` on from a place.
template <class Target, class Visit>
__device__ __forceinline__ void for_each_panel(const FramedMap& source, const Place& place, int rows, int head,
                                               const Visit& visit) {
  const int offset = place.batch * source.batch_steps + place.anchor * source.row_steps;
  const int row = place.row + rows;
  const int back = place.back;
#pragma unroll 1  // or the loaders run out of uniform registers
  for (int panel = 0; panel < Target::Layout::kPanels; ++panel) {
    visit(panel, ptx::FramedCorner{panel * kPanelColumns, row, head, offset, back});
  }
}

template <ptx::Reuse kReuse = ptx::Reuse::kLikely, class Target>
__device__ __forceinline__ void load_tile(Target& target, const FramedMap& source, const Place& place, int rows,
                                          int head, ptx::Barrier& barrier) {
  for_each_panel<Target>(source, place, rows, head, [&](int panel, ptx::FramedCorner corner) {
    ptx::load_box<kReuse>(target.panels[panel], source.map, corner, barrier);
  });
}

template <class Target>
__device__ __forceinline__ void prefetch_tile(const FramedMap& source, const Place& place, int rows, int head) {
  for_each_panel<Target>(source, place, rows, head,
                         [&](int, ptx::FramedCorner corner) { ptx::prefetch_box(source.map, corner); });
}

// What a maths warpgroup keeps in registers of its Work.
struct Extent {
  const Work* work;
  int blocks;
  int clear_begin, clear_end;  // between these rows of the other length, none of its scores is hidden

  // For the warpgroup whose own rows start at `first`.
  static __device__ __forceinline__ Extent of_queries(const Work& work, int first) {
    return {&work, ptx::uniform(work.blocks), ptx::uniform(first + kMmaRows - 1 + work.low),
            ptx::uniform(work.key_end(first))};
  }

  static __device__ __forceinline__ Extent of_keys(const Work& work, int first) {
    return {&work, ptx::uniform(work.blocks), ptx::uniform(work.query_begin(first + kMmaRows - 1)),
            ptx::uniform(first - work.low + 1)};
  }
};

// Tells the block which tiles it has. A tile's Work stays in shared memory until every thread is done with it.
class WorkQueue {
 public:
  __device__ __forceinline__ void init(int following_threads) {
    channel_.init(following_threads);
    wanted_.init(1);
  }

  __device__ __forceinline__ const Work& operator[](uint32_t item) const { return slots_[channel_.stage(item)]; }

  // The one thread of a warp that does nothing else. kDescribe(shape, tile, work) is a function of geometry.hpp.
  template <auto kDescribe>
  __device__ __forceinline__ void lead(const Shape& shape, const Schedule& schedule) {
    uint32_t index = blockIdx.x;
    for (uint32_t item = 0;; ++item) {
      // The tile passes through shared memory, and the wait parts the two steps: a loader has only 24 registers.
      const bool found = locate(shape, schedule, index, next_);
      channel_.wait_free(item);
      Work& work = slots_[channel_.stage(item)];
      work.blocks = Work::kNone;
      if (found) kDescribe(shape, next_, work);
      channel_.publish(item);
      if (!found) return;
      if (schedule.claimed != nullptr) {
        wanted_.wait(item % 2);
        index = atomicAdd(schedule.claimed, 1);
      }
      index += gridDim.x;
    }
  }

  // The one thread of a loading warp: visit(work, item) for each tile. The block claims its next tile when the one
  // loader that `paces` it is done with this one; a tile claimed sooner might wait here while other blocks idle.
  template <class Visit>
  __device__ __forceinline__ void follow(bool paces, const Visit& visit) {
    for (uint32_t item = 0;; ++item) {
      channel_.wait_full(item);
      if ((*this)[item].blocks == Work::kNone) return;
      visit((*this)[item], item);
      if (paces) wanted_.arrive();
      channel_.release_own(item);
    }
  }

  // A maths thread waits for the block's tile number `item`...
  __device__ __forceinline__ const Work& take(uint32_t item) {
    channel_.wait_full(item);
    return (*this)[item];
  }

  // ...and says when it has read the last of its Work.
  __device__ __forceinline__ void release(uint32_t item) { channel_.release_own(item); }

 private:
  static constexpr int kSlots = 4;

  Work slots_[kSlots];
  Tile next_;
  Channel<kSlots> channel_;
  ptx::Barrier wanted_;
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
