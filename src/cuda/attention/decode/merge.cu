// Finishes the rows whose keys were run in several parts, and zeroes those of no sequence.
#include "cuda/attention/decode/merge.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::attention::decode {

// The parts `first`, `first + step` and so on. They are asked for in batches, since each wait is a trip to L2.
__device__ __forceinline__ Partial gather(const Params& params, Parts parts, int first, int step, int column) {
  constexpr int kBatch = 9;
  const Workspace& work = params.work;
  const int count = static_cast<int>(parts.count);
  Partial result;
#pragma unroll 1
  for (; first < count; first += kBatch * step) {
    Partial batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = parts.first + (first + i * step) * work.stride;
      if (first + i * step >= count) continue;
      batch[i] = {*reinterpret_cast<const float4*>(work.sums + row * params.value_size + column), work.totals[row]};
    }
#pragma unroll
    for (const Partial& part : batch) result.add(part);
  }
  return result;
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    sf_attention_decode_merge(const __grid_constant__ Params params) {
  __shared__ float4 sums[kThreads];
  __shared__ Totals totals[kThreads];
  const bool shares_row = params.merge_warps > 1;
  const int warp = static_cast<int>(threadIdx.x / 32);
  const uint32_t row = shares_row ? blockIdx.x : blockIdx.x * kWarps + warp;
  const Side<int>& queries = params.sequences.queries;
  const int head = static_cast<int>(row % params.heads);
  const int query = static_cast<int>(row / params.heads % queries.rows);
  const int batch = static_cast<int>(row / params.heads / queries.rows);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (batch >= queries.batch) return;
  const Parts parts = params.work.parts[row];
  if (parts.count == 1) return;

#pragma unroll 1
  for (int first_column = 0; first_column < params.value_size; first_column += 4 * 32) {
    const int column = first_column + static_cast<int>(threadIdx.x % 32 * 4);
    const bool exists = column < params.value_size;
    Partial result = gather(params, parts, shares_row ? warp : 0, params.merge_warps, exists ? column : 0);
    if (shares_row) {
      if (first_column > 0) __syncthreads();
      sums[threadIdx.x] = result.sums;
      totals[threadIdx.x] = result.totals;
      __syncthreads();
      if (warp > 0) continue;
#pragma unroll
      for (int other = 32; other < kThreads; other += 32) {
        result.add({sums[other + threadIdx.x], totals[other + threadIdx.x]});
      }
    }
    if (parts.count > 0) result.add_sink(params, head);
    if (exists) result.finish(params, batch, query, head, column);
  }
}

}  // namespace sf::cuda::attention::decode
