// Ways out of the registers for a warpgroup's tile.
#pragma once

#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/register_tile.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace sf::cuda {

// A quad stores 32 columns of a row; pairs[g] are this lane's two of group g. The lanes first transpose their pairs,
// so that each writes 16 bytes at once. Columns from `columns`, a multiple of 8, are left out.
template <HalfWidth T>
__device__ __forceinline__ void store_quad(T* row, uint32_t (&pairs)[4], int columns) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool high = (ptx::lane() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t received = __shfl_xor_sync(kWholeWarp, high ? pairs[low] : pairs[low + bit], bit);
      pairs[low] = high ? received : pairs[low];
      pairs[low + bit] = high ? pairs[low + bit] : received;
    }
  }
  const int column = 8 * (ptx::lane() % 4);
  if (column < columns) *reinterpret_cast<uint4*>(row + column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Stores the first `columns` of this thread's upper or lower row to global memory, times `factor`.
template <HalfWidth T, int kColumns>
__device__ __forceinline__ void store_row(T* row, const Accumulator<kColumns>& tile, int half, float factor,
                                          int columns) {
#pragma unroll
  for (int first = 0; first < kColumns; first += 32) {
    uint32_t pairs[4];
#pragma unroll
    for (int group = 0; group < 4; ++group) {
      const int i = first / 2 + 4 * group + 2 * half;
      pairs[group] = ptx::pack<T>(tile.values[i] * factor, tile.values[i + 1] * factor);
    }
    store_quad(row + first, pairs, columns - first);
  }
}

// Writes the transpose of `tile` to 64 columns of `target`, from `first_column`.
template <HalfWidth T, int kRows, int kColumns>
__device__ __forceinline__ void store_transposed(SharedTile<T, kRows, kColumns>& target, int first_column,
                                                 const RegisterOperand<T, kRows>& tile) {
  if constexpr (!kHopperPath) {
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      target.template at<uint32_t>(8 * (i / 2) + ptx::lane() / 4,
                                   first_column + 16 * ptx::warp_in_group() + 8 * (i % 2) + own_column()) =
          ptx::transpose(tile.pairs[i / 4][i % 4]);
    }
  } else {
    const int matrix = ptx::lane() / 8;
    const uint32_t address =
        target.address(matrix / 2 * 8 + ptx::lane() % 8, first_column + 16 * ptx::warp_in_group() + matrix % 2 * 8);
#pragma unroll
    for (int step = 0; step < kRows / kMmaDepth; ++step) {
      ptx::store_transposed(address + step * kMmaDepth * kPanelRowBytes, tile.pairs[step]);
    }
  }
}

template <HalfWidth T, int kColumns>
__device__ __forceinline__ void store(SharedTile<T, kMmaRows, kColumns>& target,
                                      const RegisterOperand<T, kColumns>& tile) {
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    target.template at<uint32_t>(own_row(i % 2), 8 * (i / 2) + own_column()) = tile.pairs[i / 4][i % 4];
  }
}

// A warp's share of an accumulator, in the order that the lanes hold it: [group of 8 columns][lane].
template <int kColumns>
struct alignas(128) WarpFragment {
  static constexpr int kFloats = 16 * kColumns;

  float4 groups[kColumns / 8][32];

  // Waits until the copy engine has read what was here before.
  __device__ __forceinline__ void store(const Accumulator<kColumns>& tile) {
    drain();
#pragma unroll
    for (int group = 0; group < kColumns / 8; ++group) {
      const float* values = tile.values + 4 * group;
      groups[group][ptx::lane()] = {values[0], values[1], values[2], values[3]};
    }
  }

  // After store() and ptx::fence_async_shared(), adds the values, in this order, to kFloats at `target`. The copy
  // engine does it in the background; call drain() before the block ends.
  __device__ __forceinline__ void add_to_global(float* target, bool wanted = true) {
    __syncwarp();
    if (ptx::elect_one() && wanted) ptx::add_floats(target, this, sizeof groups);
    __syncwarp();
  }

  static __device__ __forceinline__ void drain() {
    ptx::wait_for_sources();
    __syncwarp();
  }
};

}  // namespace sf::cuda
