// Writes a warpgroup's 64 rows of a result.
#pragma once

#include "cuda/attention/hopper/params.hpp"
#include "cuda/tile/store.cuh"

namespace sf::cuda::attention::hopper {

// The tile is rows `first` onward from `place`, times a factor for each of the thread's two rows. Rows outside the
// frame and columns from `size` are left out. Going straight from registers needs no shared memory, which the loaders
// are already filling for the next tile.
template <HalfWidth T, int kColumns>
__device__ __forceinline__ void store_tile(const Rows& target, Place place, int frame, int head, int first, int size,
                                           const Accumulator<kColumns>& tile, float2 factors) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first + own_row(half);
    const bool inside = place.row + row >= 0 && place.row + row < frame;
    store_row(target.at<T>(place.batch, place.tensor_row() + row, head), tile, half, half == 0 ? factors.x : factors.y,
              inside ? size : 0);
  }
}

}  // namespace sf::cuda::attention::hopper
