// Hand-overs between the warps of a block.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warpgroup.cuh"

namespace sf::cuda {

// The barriers of a ring of kStages buffers, which one thread fills and some warps read. Each side counts the items
// that it has seen; item n lies in buffer stage(n).
template <int kStages>
class Channel {
 public:
  static __device__ __forceinline__ uint32_t stage(uint32_t item) { return item % kStages; }

  // A reader is a warp that calls release(), or a thread that calls release_own().
  __device__ __forceinline__ void init(int readers) {
    for (int index = 0; index < kStages; ++index) {
      full_[index].init(1);
      free_[index].init(readers);
    }
  }

  // The writer waits for the item's buffer...
  __device__ __forceinline__ void wait_free(uint32_t item) { free_[stage(item)].wait(parity(item) ^ 1); }

  // ...and then says that it has filled it itself...
  __device__ __forceinline__ void publish(uint32_t item) { full_[stage(item)].arrive(); }

  // ...or does both for copies of `bytes` in all, which it then starts on the returned barrier.
  __device__ __forceinline__ ptx::Barrier& expect(uint32_t item, int bytes) {
    wait_free(item);
    full_[stage(item)].arrive_expecting(bytes);
    return full_[stage(item)];
  }

  __device__ __forceinline__ void wait_full(uint32_t item) { full_[stage(item)].wait(parity(item)); }

  // A whole warp calls this once its products have read the item.
  __device__ __forceinline__ void release(uint32_t item) {
    if (ptx::lane() == 0) release_own(item);
  }

  // For an item that threads load from themselves: each one's arrival orders its own loads.
  __device__ __forceinline__ void release_own(uint32_t item) { free_[stage(item)].arrive(); }

 private:
  static __device__ __forceinline__ uint32_t parity(uint32_t item) { return item / kStages % 2; }

  ptx::Barrier full_[kStages];
  ptx::Barrier free_[kStages];
};

// Makes kGroups warpgroups start their products in rotation, so that one's arithmetic runs under the next one's
// products. Uses named barriers 1 to kGroups.
template <int kGroups>
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  // Also makes visible what this warpgroup has written, and what the one before it wrote before it passed.
  __device__ __forceinline__ void take() const { ptx::named_wait(1 + group_, 2 * kWarpgroupThreads); }

  __device__ __forceinline__ void pass() const {
    ptx::named_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroupThreads);
  }

 private:
  int group_;
};

}  // namespace sf::cuda
