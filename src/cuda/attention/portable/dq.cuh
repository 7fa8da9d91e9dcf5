// The float32 sum of dq, to which the blocks of the backward pass add.
#pragma once

#include "cuda/attention/portable/params.hpp"
#include "cuda/attention/portable/tiles.cuh"
#include "cuda/ptx/flags.cuh"

namespace sf::cuda::attention::portable {

// A patch is four groups of 8 columns, and a lane has four values of each. Hopper adds a lane's four at once; older
// GPUs add one, so there the lanes lie side by side.
__device__ __forceinline__ void add_group(float* patch, int group, const float* values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(patch + 128 * group + 4 * ptx::lane()), "f"(values[0]), "f"(values[1]), "f"(values[2]),
                 "f"(values[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(patch + 128 * group + 32 * i + ptx::lane()), "f"(values[i])
                 : "memory");
  }
#endif
}

__device__ __forceinline__ float4 read_group(const float* patch, int group) {
#if __CUDA_ARCH__ >= 900
  return __ldcs(reinterpret_cast<const float4*>(patch + 128 * group) + ptx::lane());
#else
  const float* first = patch + 128 * group + ptx::lane();
  return {__ldcs(first), __ldcs(first + 32), __ldcs(first + 64), __ldcs(first + 96)};
#endif
}

// Adds a warp's piece to a tile of kTileRows queries, from a row and column that start a patch of the sum.
template <int kTileRows, int kRows, int kColumns>
__device__ __forceinline__ void add_patches(const DqSum& sum, int tile, int row, int column,
                                            const WarpTile<kRows, kColumns>& piece) {
  constexpr int kTileStrips = kTileRows / 16;
  const int first = column / DqSum::kPatchColumns;
  float* const origin = sum.patch(tile, kTileStrips, row / 16, first);
#pragma unroll
  for (int across = 0; across < kColumns / DqSum::kPatchColumns; ++across) {
    if (across > 0 && first + across >= sum.patches) break;
#pragma unroll
    for (int strip = 0; strip < piece.kStrips; ++strip) {
      float* patch = origin + (across * kTileStrips + strip) * DqSum::kPatchFloats;
#pragma unroll
      for (int group = 0; group < 4; ++group)
        add_group(patch, group, piece.strips[strip].values + 16 * across + 4 * group);
    }
  }
}

// For the same bits on every run, the tiles of a sequence's keys add to each piece of dq in their own order. All number
// their steps alike and take them downwards. A warp's word holds the complement of a step: it, and that warp of every
// earlier tile, have done all from that step up. Without BackwardParams::turns nothing here does anything.
class Turns {
 public:
  // The block's number. Tickets make sure that a tile which is waited for is running, in whatever order blocks start.
  static __device__ __forceinline__ uint32_t ticket(uint32_t* words) {
    if (words == nullptr) return blockIdx.x;
    uint32_t& drawn = shared_memory<uint32_t>();
    if (threadIdx.x == 0) drawn = atomicAdd(words, 1);
    __syncthreads();
    const uint32_t number = drawn;
    __syncthreads();
    return ptx::uniform(static_cast<int>(number));
  }

  __device__ __forceinline__ Turns(const BackwardParams& params, const Work& work) : params_(params), work_(work) {}

  // Returns once the earlier tiles have done the steps from `step` up.
  __device__ __forceinline__ void await(uint32_t step) const {
    if (params_.turns == nullptr || work_.first == 0) return;
    const uint32_t* word = own_word() - kTeamWarps;
    while (ptx::load_acquire(word) < ~step) {
    }
  }

  __device__ __forceinline__ void pass(uint32_t step) const {
    if (params_.turns == nullptr) return;
    __syncwarp();
    if (ptx::lane() == 0) ptx::store_release(own_word(), ~step);
  }

 private:
  __device__ __forceinline__ uint32_t* own_word() const {
    const Tiling& tiling = params_.tiling;
    const int line = params_.scoring.sequences.keys.bounds ? work_.head : work_.sequence * tiling.heads + work_.head;
    return params_.turns + 1 + (int64_t{line} * tiling.tiles + work_.place) * kTeamWarps + ptx::warp_in_group();
  }

  const BackwardParams& params_;
  const Work& work_;
};

}  // namespace sf::cuda::attention::portable
