// Matrix products of tiles: result[m][n] is the sum over k of a[m][k] b[n][k]. A warpgroup calls these together.
//
// Each call only starts its product. Result and operands belong to the tensor cores until finish() covers it.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/register_tile.cuh"
#include "cuda/tile/shared_tile.cuh"

namespace sf::cuda {

// result = a b^T
template <class T, int kColumns, int kDepth, class LayoutA, bool kTransposedA, class LayoutB, bool kTransposedB>
__device__ __forceinline__ void start_product(Accumulator<kColumns>& result,
                                              SharedOperand<T, LayoutA, kMmaRows, kDepth, kTransposedA> a,
                                              SharedOperand<T, LayoutB, kColumns, kDepth, kTransposedB> b) {
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / kMmaDepth; ++step) {
    ptx::Wgmma<kColumns>::template issue<T, kTransposedA, kTransposedB>(result.values, a.descriptor(step),
                                                                        b.descriptor(step), step > 0);
  }
  ptx::wgmma_commit();
}

// result += a b^T
template <class T, int kColumns, int kDepth, class LayoutB, bool kTransposedB>
__device__ __forceinline__ void start_adding_product(Accumulator<kColumns>& result, RegisterOperand<T, kDepth>& a,
                                                     SharedOperand<T, LayoutB, kColumns, kDepth, kTransposedB> b) {
  a.pin();
  result.pin();
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / kMmaDepth; ++step) {
    ptx::Wgmma<kColumns>::template issue<T, kTransposedB>(result.values, a.pairs[step], b.descriptor(step), true);
  }
  ptx::wgmma_commit();
}

// Waits for all but the latest kPending products. `results` are those that this completes.
template <int kPending, class... Results>
__device__ __forceinline__ void finish(Results&... results) {
  ptx::wgmma_wait<kPending>();
  (results.pin(), ...);
}

}  // namespace sf::cuda
