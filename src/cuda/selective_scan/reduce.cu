// Ends the selective scan's backward pass: adds the pieces' totals and the chains' buffers, in order, and writes
// them out as gradients.
#include "cuda/common/chunk.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/selective_scan/params.hpp"

namespace sf::cuda::scan {
namespace {

// One thread for each float of a gradient of A, D, delta_bias or a constant B or C.
__device__ __forceinline__ void add_pieces(const ReduceParams& p, int total, int64_t index) {
  const int parts = total < kTotalD ? p.parts : 1;
  const int states = total < kTotalD ? p.state : 1;
  const int64_t channel = index / (states * parts);
  if (channel >= p.channels) return;
  const int in_channel = index % (states * parts);
  const int n = in_channel / parts, part = in_channel % parts;

  const StateView& source = p.totals[total];
  const float* term = source.at(0, channel, n) + part;
  double sum = 0;  // there may be very many sequences
#pragma unroll 16
  for (int64_t piece = 0; piece < p.pieces; ++piece) sum += term[piece * source.sequence];
  p.gradients[total].at(0, channel, n)[part] = static_cast<float>(sum);
}

// One thread for each float4 of a chain's buffer, and each batch item and group.
__device__ __forceinline__ void add_chains(const ReduceParams& p, int64_t index) {
  const Relay& relay = p.relay;
  const int64_t strip = 4 * index / relay.chain_floats;
  const int64_t in_chain = 4 * index % relay.chain_floats;
  const int pass = in_chain / relay.pass_floats;
  const int64_t run = in_chain % relay.pass_floats / Relay::kRunFloats;
  const int64_t token = run * Relay::kRunTokens + threadIdx.x % Relay::kRunTokens;
  const int row = threadIdx.x / Relay::kRunTokens % (2 * Relay::kQuads);
  const int coupling = row / Relay::kQuads;
  const int first_float = pass * kPassFloats + row % Relay::kQuads * 4;
  const Operand<4>& target = coupling == 0 ? p.dB : p.dC;
  if (strip >= p.batch * p.groups || token >= p.length || first_float >= p.state * p.parts || target.data == nullptr)
    return;

  Floats<4> sums{};
  if (p.last_boundary == nullptr || token < *p.last_boundary) {
    const float* first = relay.sums + strip * relay.chains * relay.chain_floats + in_chain;
#pragma unroll 8
    for (uint32_t chain = 0; chain < relay.chains; ++chain) {
      const float4 term = *reinterpret_cast<const float4*>(first + chain * relay.chain_floats);
      sums = {sums[0] + term.x, sums[1] + term.y, sums[2] + term.z, sums[3] + term.w};
    }
  }
  const int64_t at =
      strip / p.groups * target.strides[0] + strip % p.groups * target.strides[1] + token * target.strides[3];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int n = (first_float + i) / p.parts;
    const int64_t offset = at + n * target.strides[2] + i % p.parts * p.imaginary[coupling];
    if (n < p.state) AnyChunk<1>::store({sums[i]}, target, offset);
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kReduceThreads)
    sf_selective_scan_reduce(const __grid_constant__ ReduceParams p) {
  int job = 0;
  while (job < kTotals && blockIdx.x >= p.first_blocks[job + 1]) ++job;
  const int64_t index = int64_t{blockIdx.x - p.first_blocks[job]} * kReduceThreads + threadIdx.x;
  ptx::wait_for_prior_grid();
  if (job < kTotals) {
    add_pieces(p, job, index);
  } else {
    add_chains(p, index);
  }
}

}  // namespace sf::cuda::scan
