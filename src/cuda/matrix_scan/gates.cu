// The small kernels of the chunked operators: the gates' gradients, their sums over tokens, and spare tokens.
#include "cuda/matrix_scan/tokens.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::matrix_scan {

// dg and dbeta. A warp takes one chunk of one head, with two neighbouring tokens to a lane.
extern "C" __global__ void __launch_bounds__(kRowThreads)
    sf_chunk_gate_gradients(const __grid_constant__ Params params) {
  const Inputs& in = params.in;
  const Workspace& work = params.work;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const uint32_t record = blockIdx.x * kRowWarps + threadIdx.x / 32;
  if (record >= in.sequences.slots() * in.value_heads) return;
  const int head = static_cast<int>(record % in.value_heads);
  const Place place = place_of_slot(in.sequences, record / in.value_heads);
  const int lane = static_cast<int>(threadIdx.x % 32);

  float drate = 0;
  float dbias = 0;
  if (place.tokens > 0) {
    const LaneGates inputs(in.gates, place, head);
    const char2 latest_resets = reinterpret_cast<const char2*>(work.scalars[record].reset)[lane];
    const auto add = [](float2& sum, const float* terms, int pair) {
      const float2 more = reinterpret_cast<const float2*>(terms)[pair];
      sum = {sum.x + more.x, sum.y + more.y};
    };
    float2 mirrored{};  // from_here of lane 31 - lane, so that an upward scan sums the later tokens
    float2 after_here{};
    float2 dbeta{};
    for (int pair = 0; pair < in.key_pairs(); ++pair) {
      const GateTerms& terms = work.gate_terms[record * in.key_pairs() + pair];
      add(mirrored, terms.from_here, 31 - lane);
      add(after_here, terms.after_here, lane);
      add(dbeta, terms.beta, lane);
    }
    const auto sum_below = [&](float2 pair) {
      const float sum =
          __shfl_up_sync(kWholeWarp, scan_lanes(pair.x + pair.y, [](float a, float b) { return a + b; }), 1);
      return lane > 0 ? sum : 0;
    };
    const float from_second = sum_below(mirrored) + mirrored.y;
    const float before_first = sum_below(after_here);
    const float dlogs[2] = {__shfl_xor_sync(kWholeWarp, from_second + mirrored.x, 31) + before_first,
                            __shfl_xor_sync(kWholeWarp, from_second, 31) + before_first + after_here.x};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 2 * lane + i;
      if (row >= place.tokens) break;
      const Gate gate(in.gates, inputs.of[i]);
      const bool resets = (i == 0 ? latest_resets.x : latest_resets.y) == row;
      const float dlog = resets ? 0 : dlogs[i];
      const float own_dbeta = i == 0 ? dbeta.x : dbeta.y;
      const float dg = (dlog * gate.rate + (in.gates.beta_is_step ? own_dbeta : 0)) * gate.step_slope;
      write(params.dg, dg, place.batch, place.first + row, head);
      write(params.dbeta, own_dbeta * gate.beta_slope, place.batch, place.first + row, head);
      drate += resets ? 0 : dlog * gate.step * (in.gates.rate_is_log ? gate.rate : 1);
      dbias += dg;
    }
  }
  __syncwarp();
  const float2 totals{warp_sum(drate), warp_sum(dbias)};
  if (lane == 0) reinterpret_cast<float2*>(work.rate_terms)[record] = totals;
}

// The gradients of a head's parameters, summed in a fixed order by one warp.
extern "C" __global__ void __launch_bounds__(32) sf_chunk_head_gradients(const __grid_constant__ Params params) {
  const Inputs& in = params.in;
  const int head = static_cast<int>(blockIdx.x);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  float2 sums{};
  for (int64_t slot = threadIdx.x; slot < in.sequences.slots(); slot += 32) {
    const float2 terms = reinterpret_cast<const float2*>(params.work.rate_terms)[slot * in.value_heads + head];
    sums = {sums.x + terms.x, sums.y + terms.y};
  }
  float dskip = 0;
  for (int value = static_cast<int>(threadIdx.x); value < in.value_size && params.dskip.data != nullptr; value += 32) {
    float sum = 0;
    for (int64_t sequence = 0; sequence < in.sequences.count; ++sequence) {
      const int64_t first = (sequence * in.value_heads + head) * params.split.segments;
      for (int segment = 0; segment < params.split.segments; ++segment) {
        sum += params.work.skip_terms[(first + segment) * in.value_panels() * kChunk + value];
      }
    }
    dskip += sum;
    if (!params.skip_per_head) write(params.dskip, sum, head, value);
  }
  __syncwarp();
  sums = {warp_sum(sums.x), warp_sum(sums.y)};
  dskip = warp_sum(dskip);
  if (threadIdx.x > 0) return;
  write(params.drate, sums.x, head);
  write(params.dbias, sums.y, head);
  if (params.skip_per_head) write(params.dskip, dskip, head);
}

extern "C" __global__ void __launch_bounds__(kRowThreads)
    sf_chunk_clear_spare(const __grid_constant__ ClearParams params) {
  const Sequences& all = params.sequences;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  for (int64_t token = bound(all, all.count) + blockIdx.x; token < all.length; token += gridDim.x) {
    for (int i = 0; i < ClearParams::kMostTensors; ++i) {
      const int size = params.sizes[i];
      for (int64_t index = threadIdx.x; index < int64_t{params.heads[i]} * size; index += kRowThreads) {
        write(params.tensors[i], 0, 0, token, index / size, index % size);
      }
    }
  }
}

}  // namespace sf::cuda::matrix_scan
