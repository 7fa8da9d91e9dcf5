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

// A warp's kWarpRows rows of the workspace, and the queries that they stand for.
struct WarpRows {
  int batch, head;
  int sum_row;
  int first_query;
  int queries;  // left in the sequence from there on; not above 0 in padding
};

// Neighbouring blocks take the same rows of neighbouring heads, which lie side by side in the usual layout. They run
// from the last batch item to the first, against the main kernel, so that each kernel starts on what the one before
// has left in L2.
__device__ __forceinline__ WarpRows own_rows(const SumRows& all) {
  const Shape& shape = all.shape;
  const uint32_t index = gridDim.x - 1 - blockIdx.x;
  const uint32_t blocks = ceil_div(shape.padded_queries, kRowKernelRows);
  const int batch = index / shape.heads / blocks;
  const int row = index / shape.heads % blocks * kRowKernelRows + threadIdx.x / 32 * kWarpRows;
  const auto start = [&](int sequence) {
    return first_sum_row(all.queries.slot(sequence).first, sequence, all.sums.block_queries);
  };
  const bool packed = static_cast<bool>(all.queries.bounds);
  const int sequence = packed ? last_sequence(all.sequences, [&](int each) { return start(each) <= row; }) : batch;
  const int within = packed ? row - start(sequence) : row;
  const RowSpan<int> used = all.queries.used(sequence);
  return {batch, static_cast<int>(index % shape.heads), row, used.first + within,
          within < 0 ? 0 : used.length - within};
}

// Fills RowSums before the backward pass. Eight lanes share a row, and take two.
template <HalfWidth T>
__device__ __forceinline__ void prepare(const PrepareParams& params) {
  constexpr int kLanes = 8;
  constexpr int kRowsAtOnce = 32 / kLanes;
  constexpr int kRounds = kWarpRows / kRowsAtOnce;
  const Shape& shape = params.rows.shape;
  const RowSums& sums = params.rows.sums;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (blockIdx.x == 0 && threadIdx.x < kMaxPasses) params.counters[threadIdx.x] = 0;
  const WarpRows rows = own_rows(params.rows);
  if (rows.sum_row >= shape.padded_queries) return;
  const int own = ptx::lane() / kLanes;

  // Padding reads some other row, so that no load waits behind a branch.
  const T* out[kRounds];
  const T* dout[kRounds];
  float lse[kRounds];
  float delta[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = min(max(rows.first_query + own + round * kRowsAtOnce, 0), shape.queries - 1);
    out[round] = params.out.at<const T>(rows.batch, row, rows.head);
    dout[round] = params.dout.at<const T>(rows.batch, row, rows.head);
    lse[round] = *params.lse.at<const float>(rows.batch, row, rows.head);
    if (params.dlse.data != nullptr && threadIdx.x % kLanes == 0) {
      delta[round] = -*params.dlse.at<const float>(rows.batch, row, rows.head);
    }
  }
#pragma unroll 1
  for (int column = 8 * (threadIdx.x % kLanes); column < shape.value_size; column += 8 * kLanes) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      delta[round] += dot<T>(__ldcs(reinterpret_cast<const uint4*>(out[round] + column)),
                             *reinterpret_cast<const uint4*>(dout[round] + column));
    }
  }
  const int64_t index = shape.sum_index(rows.batch, rows.head, rows.sum_row);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = own + round * kRowsAtOnce;
    const float sum = quad_sum(delta[round] + __shfl_xor_sync(kWholeWarp, delta[round], 4));
    if (threadIdx.x % kLanes == 0) {
      const bool counts = row < rows.queries && lse[round] != -kInfinity;
      sums.delta[index + row] = counts ? sum : 0;
      sums.log2_sum[index + row] = counts ? lse[round] * kLog2E : kInfinity;
    }
  }

  if (sums.dq == nullptr) return;
  auto* dq = reinterpret_cast<float4*>(sums.dq + index * sums.dq_width);
  for (int i = ptx::lane(); i < kWarpRows * sums.dq_width / 4; i += 32) dq[i] = {};
}

// Scales and rounds the float32 sum of dq, with a warp to 8 queries. The sum lies as the key kernel's warps held
// dQ^T: runs of piece_queries queries, and in each run a WarpFragment for every 16 columns.
template <HalfWidth T>
__device__ __forceinline__ void round_dq(const RoundParams& params) {
  static_assert(kWarpRows == 8);
  constexpr int kStrips = kPanelColumns / 16;
  const Shape& shape = params.rows.shape;
  const RowSums& sums = params.rows.sums;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const WarpRows rows = own_rows(params.rows);
  if (rows.queries <= 0 || rows.sum_row >= shape.padded_queries) return;

  const int in_piece = rows.sum_row % params.piece_queries;
  const float* source =
      sums.dq + shape.sum_index(rows.batch, rows.head, rows.sum_row - in_piece) * sums.dq_width + 16 * in_piece;
  const int row = ptx::lane() / 4;
  T* target = params.dq.at<T>(rows.batch, rows.first_query + row, rows.head);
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
      store_quad(target + column, pairs, row < rows.queries ? shape.head_size - column : 0);
    }
  }
}

// Even blocks take dk and odd ones dv, with a thread to 8 columns.
template <HalfWidth T>
__device__ __forceinline__ void add_parts(const PartParams& params) {
  const PartSum& sum = params.sums[blockIdx.x % 2];
  const uint32_t chunks = sum.size / 8;
  const uint32_t index = blockIdx.x / 2 * kRowKernelThreads + threadIdx.x;
  const uint32_t line = index / chunks;
  const uint32_t row = line / params.heads;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (row / params.rows >= params.batch) return;

  float2 totals[4] = {};
  const uint4* source = static_cast<const uint4*>(sum.parts) + int64_t{line} * params.parts * chunks + index % chunks;
  for (int part = 0; part < params.parts; ++part) {
    const uint4 chunk = source[part * chunks];
    const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = ptx::unpack<T>(pairs[i]);
      totals[i] = {totals[i].x + pair.x, totals[i].y + pair.y};
    }
  }
  const auto pack = [&](int i) { return ptx::pack<T>(totals[i].x, totals[i].y); };
  T* target = sum.total.at<T>(row / params.rows, row % params.rows, line % params.heads);
  reinterpret_cast<uint4*>(target)[index % chunks] = {pack(0), pack(1), pack(2), pack(3)};
}

#define SF_ROW_KERNEL(NAME, PARAMS, BODY)                                                                       \
  extern "C" __global__ void __launch_bounds__(kRowKernelThreads) NAME(const __grid_constant__ PARAMS params) { \
    BODY(params);                                                                                               \
  }
SF_ROW_KERNEL(sf_attention_prepare_sm90_bf16, PrepareParams, prepare<BFloat16>)
SF_ROW_KERNEL(sf_attention_prepare_sm90_f16, PrepareParams, prepare<Float16>)
SF_ROW_KERNEL(sf_attention_round_dq_sm90_bf16, RoundParams, round_dq<BFloat16>)
SF_ROW_KERNEL(sf_attention_round_dq_sm90_f16, RoundParams, round_dq<Float16>)
SF_ROW_KERNEL(sf_attention_add_parts_sm90_bf16, PartParams, add_parts<BFloat16>)
SF_ROW_KERNEL(sf_attention_add_parts_sm90_f16, PartParams, add_parts<Float16>)

// The sinks' gradient, with a block to a head: minus the sum over its rows of the sink's probability times delta.
extern "C" __global__ void __launch_bounds__(kRowKernelThreads)
    sf_attention_sinks_sm90(const __grid_constant__ SinkParams params) {
  __shared__ float of_warp[kRowKernelThreads / 32];
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const int head = blockIdx.x;
  const float sink = params.sinks[head] * kLog2E;
  const int runs = params.shape.padded_queries / 4;
  float sum = 0;
  for (int64_t i = threadIdx.x; i < int64_t{params.batch} * runs; i += kRowKernelThreads) {
    const int64_t index = params.shape.sum_index(i / runs, head, i % runs * 4);
    const float4 total = *reinterpret_cast<const float4*>(params.sums.log2_sum + index);
    const float4 delta = *reinterpret_cast<const float4*>(params.sums.delta + index);
    sum += ptx::exp2(sink - total.x) * delta.x + ptx::exp2(sink - total.y) * delta.y +
           ptx::exp2(sink - total.z) * delta.z + ptx::exp2(sink - total.w) * delta.w;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
  if (ptx::lane() == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  float gradient = 0;
  for (const float part : of_warp) gradient -= part;
  params.dsinks[head] = gradient;
}

}  // namespace sf::cuda::attention::hopper
