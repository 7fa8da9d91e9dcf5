// Writes a warpgroup's 64 rows of a result.
#pragma once

#include "cuda/attention/hopper/params.hpp"
#include "cuda/tile/store.cuh"

namespace sf::cuda::attention::hopper {

// The tile is rows `first` onward of work's head, times a factor for each of the thread's two rows. Rows outside
// [0, length) and columns from head_size are left out. Going straight from registers needs no shared memory, which
// the loaders are already filling for the next tile.
template <HalfWidth T, int kColumns>
__device__ __forceinline__ void store_tile(const Rows& target, const Work& work, int first, int length, int head_size,
                                           const Accumulator<kColumns>& tile, float2 factors) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first + own_row(half);
    const bool inside = row >= 0 && row < length;
    store_row(target.at<T>(work.batch, row, work.head), tile, half, half == 0 ? factors.x : factors.y,
              inside ? head_size : 0);
  }
}

}  // namespace sf::cuda::attention::hopper
