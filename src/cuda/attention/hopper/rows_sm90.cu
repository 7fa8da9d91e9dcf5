// The small, bandwidth-bound kernels around attention's main ones.
#include "cuda/attention/hopper/params.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/store.cuh"

namespace sf::cuda::attention::hopper {

template <HalfWidth T>
__device__ __forceinline__ float dot(uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w};
  const uint32_t right[] = {b.x, b.y, b.z, b.w};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = ptx::unpack<T>(left[i]);
    const float2 y = ptx::unpack<T>(right[i]);
    sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
  }
  return sum;
}

// A block's kRowKernelQueries rows. Neighbouring blocks take the same rows of neighbouring heads, which lie side by
// side in the usual layout. They run from the last batch item to the first, against the main kernel, so that each
// kernel starts on what the one before has left in L2.
__device__ __forceinline__ Work own_rows(const Shape& shape, const RowSums& sums) {
  const uint32_t index = gridDim.x - 1 - blockIdx.x;
  const uint32_t blocks = ceil_div(sums.padded_queries, kRowKernelQueries);
  return {.batch = static_cast<int>(index / shape.heads / blocks),
          .head = static_cast<int>(index % shape.heads),
          .first = static_cast<int>(index / shape.heads % blocks) * kRowKernelQueries};
}

// Fills RowSums before the backward pass. Eight lanes share a row, and take two.
template <HalfWidth T>
__device__ __forceinline__ void prepare(const PrepareParams& params) {
  constexpr int kLanes = 8;
  constexpr int kRowsAtOnce = kRowKernelThreads / kLanes;
  constexpr int kRounds = kRowKernelQueries / kRowsAtOnce;
  const Shape& shape = params.shape;
  const RowSums& sums = params.sums;
  const Work work = own_rows(shape, sums);
  const int own = work.first + static_cast<int>(threadIdx.x / kLanes);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (blockIdx.x == 0 && threadIdx.x < kScheduleCounters) params.counters[threadIdx.x] = 0;

  // Padding reads the last row again, so that no load waits behind a branch.
  const T* out[kRounds];
  const T* dout[kRounds];
  float lse[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = min(own + round * kRowsAtOnce, shape.queries - 1);
    out[round] = params.out.at<const T>(work.batch, row, work.head);
    dout[round] = params.dout.at<const T>(work.batch, row, work.head);
    lse[round] = *params.lse.at<const float>(work.batch, row, work.head);
  }
  float delta[kRounds] = {};
#pragma unroll 1
  for (int column = 8 * (threadIdx.x % kLanes); column < shape.head_size; column += 8 * kLanes) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      delta[round] += dot<T>(__ldcs(reinterpret_cast<const uint4*>(out[round] + column)),
                             *reinterpret_cast<const uint4*>(dout[round] + column));
    }
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = own + round * kRowsAtOnce;
    const float sum = quad_sum(delta[round] + __shfl_xor_sync(kWholeWarp, delta[round], 4));
    if (row < sums.padded_queries && threadIdx.x % kLanes == 0) {
      const bool counts = row < shape.queries && lse[round] != -kInfinity;
      const int64_t index = sums.index(shape, work.batch, work.head, row);
      sums.delta[index] = counts ? sum : 0;
      sums.log2_sum[index] = counts ? lse[round] * kLog2E : kInfinity;
    }
  }

  if (sums.dq == nullptr) return;
  auto* dq = reinterpret_cast<float4*>(sums.dq + sums.index(shape, work.batch, work.head, work.first) * sums.dq_width);
  const int count = min(kRowKernelQueries, sums.padded_queries - work.first) * sums.dq_width / 4;
  for (int i = threadIdx.x; i < count; i += kRowKernelThreads) dq[i] = {};
}

// Scales and rounds the float32 sum of dq, with a warp to 8 queries. The sum lies as the key kernel's warps held
// dQ^T: runs of piece_queries queries, and in each run a WarpFragment for every 16 columns.
template <HalfWidth T>
__device__ __forceinline__ void round_dq(const RoundParams& params) {
  static_assert(kRowKernelQueries == kRowKernelThreads / 32 * 8);
  constexpr int kStrips = kPanelColumns / 16;
  const Shape& shape = params.shape;
  const RowSums& sums = params.sums;
  const Work work = own_rows(shape, sums);
  const int first = work.first + static_cast<int>(threadIdx.x / 32 * 8);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (first >= shape.queries) return;

  const int in_piece = first % params.piece_queries;
  const float* source =
      sums.dq + sums.index(shape, work.batch, work.head, first - in_piece) * sums.dq_width + 16 * in_piece;
  const int row = first + ptx::lane() / 4;
  T* target = params.dq.at<T>(work.batch, row, work.head);
  const auto turn = [&](float x, float y) { return ptx::transpose(ptx::pack<T>(x * params.scale, y * params.scale)); };

  for (int panel = 0; panel < shape.head_size; panel += kPanelColumns) {
    float4 strips[kStrips];
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      strips[i] =
          __ldcs(reinterpret_cast<const float4*>(source + (panel + 16 * i) * params.piece_queries) + ptx::lane());
    }
#pragma unroll
    for (int i = 0; i < kStrips; i += 2) {
      const float4 left = strips[i];
      const float4 right = strips[i + 1];
      uint32_t pairs[4] = {turn(left.x, left.y), turn(left.z, left.w), turn(right.x, right.y), turn(right.z, right.w)};
      const int column = panel + 16 * i;
      store_quad(target + column, pairs, row < shape.queries ? shape.head_size - column : 0);
    }
  }
}

#define SF_ROW_KERNEL(NAME, PARAMS, BODY)                                                                       \
  extern "C" __global__ void __launch_bounds__(kRowKernelThreads) NAME(const __grid_constant__ PARAMS params) { \
    BODY(params);                                                                                               \
  }
SF_ROW_KERNEL(sf_attention_prepare_sm90_bf16, PrepareParams, prepare<BFloat16>)
SF_ROW_KERNEL(sf_attention_prepare_sm90_f16, PrepareParams, prepare<Float16>)
SF_ROW_KERNEL(sf_attention_round_dq_sm90_bf16, RoundParams, round_dq<BFloat16>)
SF_ROW_KERNEL(sf_attention_round_dq_sm90_f16, RoundParams, round_dq<Float16>)

// The results when the other length is zero, with a thread to a row.
extern "C" __global__ void sf_attention_fill_sm90(const __grid_constant__ FillParams params) {
  ptx::wait_for_prior_grid();
  const int64_t index = int64_t{blockIdx.x} * kRowKernelThreads + threadIdx.x;
  if (index >= params.rows) return;
  const int64_t head = index % params.heads;
  const int64_t row = index / params.heads % params.length;
  const int64_t batch = index / params.heads / params.length;
  auto* zeros = reinterpret_cast<uint4*>(params.zeros.at<uint16_t>(batch, row, head));
  for (int i = 0; i < params.head_size / 8; ++i) zeros[i] = {};
  if (params.lse.data != nullptr) *params.lse.at<float>(batch, row, head) = -kInfinity;
}

}  // namespace sf::cuda::attention::hopper
