// Matrix products of tiles: result[m][n] is the sum over k of a[m][k] b[n][k]. A warpgroup calls these together; `a`
// is a RegisterOperand or a SharedOperand of 64 rows.
//
// On Hopper's path each call only starts its product: result and operands belong to the tensor cores until finish()
// covers it. On the portable path each warp works its 16 rows out at once, in the same registers.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/register_tile.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace sf::cuda {
namespace detail {

template <class Left, class T, int kDepth>
concept InRegisters = std::same_as<Left, RegisterOperand<T, kDepth>>;

template <bool kAdd, class Left, class T, int kColumns, int kDepth, class Layout, bool kTransposed>
__device__ __forceinline__ void product(Accumulator<kColumns>& result, Left& a,
                                        SharedOperand<T, Layout, kColumns, kDepth, kTransposed> b) {
  if constexpr (kHopperPath) {
    if constexpr (InRegisters<Left, T, kDepth>) a.pin();
    if constexpr (kAdd) result.pin();
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kDepth / kMmaDepth; ++step) {
      if constexpr (InRegisters<Left, T, kDepth>) {
        ptx::Wgmma<kColumns>::template issue<T, kTransposed>(result.values, a.pairs[step], b.descriptor(step),
                                                             kAdd || step > 0);
      } else {
        ptx::Wgmma<kColumns>::template issue<T, Left::kIsTransposed, kTransposed>(result.values, a.descriptor(step),
                                                                                  b.descriptor(step), kAdd || step > 0);
      }
    }
    ptx::wgmma_commit();
  } else {
    if constexpr (!kAdd) result.clear();
#pragma unroll
    for (int step = 0; step < kDepth / kMmaDepth; ++step) {
      uint32_t left[4];
      if constexpr (InRegisters<Left, T, kDepth>) {
#pragma unroll
        for (int i = 0; i < 4; ++i) left[i] = a.pairs[step][i];
      } else {
        a.load_block(left, 16 * ptx::warp_in_group(), step);
      }
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        uint32_t right[4];
        b.template load_block<true>(right, column, step);
        ptx::mma<T>(result.values + column / 2, left, right[0], right[1]);
        ptx::mma<T>(result.values + column / 2 + 4, left, right[2], right[3]);
      }
    }
  }
}

}  // namespace detail

// result = a b^T
template <int kColumns>
__device__ __forceinline__ void start_product(Accumulator<kColumns>& result, auto&& a, auto b) {
  detail::product<false>(result, a, b);
}

// result += a b^T
template <int kColumns>
__device__ __forceinline__ void start_adding_product(Accumulator<kColumns>& result, auto&& a, auto b) {
  detail::product<true>(result, a, b);
}

// Waits for all but the latest kPending products. `results` are those that this completes.
template <int kPending, class... Results>
__device__ __forceinline__ void finish([[maybe_unused]] Results&... results) {
  if constexpr (kHopperPath) {
    ptx::wgmma_wait<kPending>();
    (results.pin(), ...);
  }
}

// Comes after a thread's ordinary writes to a tile, and before the barrier that hands the tile to products.
__device__ __forceinline__ void fence_for_products() {
  if constexpr (kHopperPath) ptx::fence_async_shared();
}

}  // namespace sf::cuda
