// Writes a warpgroup's 64 rows of a result.
#pragma once

#include "cuda/attention/hopper/params.hpp"
#include "cuda/tile/store.cuh"

namespace sf::cuda::attention::hopper {

// L2 lets these lines go first. The compiler would put a branch around __stcs().
__device__ __forceinline__ void store_streaming(void* target, uint2 value, bool wanted) {
  asm volatile("{ .reg .pred p;\nsetp.ne.b32 p, %3, 0;\n@p st.global.cs.v2.b32 [%0], {%1, %2}; }" ::"l"(target),
               "r"(value.x), "r"(value.y), "r"(int{wanted}));
}

// Stores the first `columns`, a multiple of 8, of this thread's upper or lower row. Neighbouring lanes swap a pair, so
// that a quad fills a sector of 32 bytes; a second swap for longer runs costs more than it saves.
template <HalfWidth T, int kColumns>
__device__ __forceinline__ void stream_row(T* row, const Accumulator<kColumns>& tile, int half, float factor,
                                           int columns) {
  const bool odd = ptx::lane() % 2 != 0;
  const int own = (odd ? 8 : 0) + ptx::lane() % 4 / 2 * 4;
#pragma unroll
  for (int first = 0; first < kColumns; first += 16) {
    const float* values = tile.values + first / 2 + 2 * half;
    const uint32_t left = ptx::pack<T>(values[0] * factor, values[1] * factor);
    const uint32_t right = ptx::pack<T>(values[4] * factor, values[5] * factor);
    const uint32_t received = __shfl_xor_sync(kWholeWarp, odd ? left : right, 1);
    store_streaming(row + own + first, {odd ? received : left, odd ? right : received}, first < columns - own);
  }
}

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
    stream_row(target.at<T>(place.batch, place.tensor_row() + row, head), tile, half, half == 0 ? factors.x : factors.y,
               inside ? size : 0);
  }
}

}  // namespace sf::cuda::attention::hopper
