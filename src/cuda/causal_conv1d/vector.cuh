// What the two channel-first schedules share. Tokens are adjacent in memory, and a thread works on a vector of 16 bytes
// of them. It loads the few on either side itself, from the lines that its neighbours bring into L1, so threads share
// nothing until the filter's gradient is summed.
#pragma once

#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/causal_conv1d/packet.cuh"

namespace sf::cuda::conv {

template <class T>
constexpr int kTokens = kVectorBytes / sizeof(T);

// A team is a warp or a part of one.
struct Worker {
  int lane;
  uint32_t part;
  uint32_t channel;

  __device__ __forceinline__ explicit Worker(const Params& p) {
    const uint32_t team = blockIdx.x * (kThreads >> p.team_log2) + (threadIdx.x >> p.team_log2);
    lane = threadIdx.x & ((1 << p.team_log2) - 1);
    channel = p.parts.quotient(team);
    part = p.parts.remainder(team);
  }
};

// kOwn tokens with kBefore before them and kAfter after them. Those that are not loaded are zero.
template <class T, int kBefore, int kOwn, int kAfter>
struct Stretch {
  static constexpr int kCount = kBefore + kOwn + kAfter;

  // A halo is loaded as one token more than it needs, which makes its size a power of two.
  Packet<T, kBefore + 1> before;
  Packet<T, kOwn> own;
  Packet<T, kAfter + 1> after;

  // Calls visit(packet, its first token's distance from the first of `own`, its size).
  template <class Visit>
  __device__ __forceinline__ void for_each_packet(const Visit& visit) {
    visit(own, 0, kOwn);
    if constexpr (kBefore > 0) visit(before, -kBefore - 1, kBefore + 1);
    if constexpr (kAfter > 0) visit(after, kOwn, kAfter + 1);
  }

  __device__ __forceinline__ Floats<kCount> floats() const {
    Floats<kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = i < kBefore          ? before.floats()[i + 1]
                  : i < kBefore + kOwn ? own.floats()[i - kBefore]
                                       : after.floats()[i - kBefore - kOwn];
    }
    return values;
  }
};

template <class T, int kTaps>
using ForwardInput = Stretch<T, kTaps - 1, kTokens<T>, 0>;

// dx of a vector needs the slopes of the kTaps - 1 tokens after it, which are computed again.
template <class T, int kTaps>
using BackwardInput = Stretch<T, kTaps - 1, kTokens<T>, kTaps - 1>;

template <class T, int kTaps>
using Upstream = Stretch<T, 0, kTokens<T>, kTaps - 1>;

// Makes the tokens just before a sequence its initial state. `x` starts kTaps - 1 tokens before the sequence's `token`.
template <class T, int kTaps>
__device__ __forceinline__ void prepend_state(const Params& p, uint32_t sequence, uint32_t channel, int token,
                                              float* x) {
  if (p.initial_state.data == nullptr || token >= kTaps - 1) return;
#pragma unroll 1
  for (int column = 0; column < p.filter.width - 1; ++column) {
    const float value = ptx::to_float(*at<T>(p.initial_state, sequence, channel, column));
    const int position = column + kTaps - p.filter.width - token;
#pragma unroll
    for (int i = 0; i < kTaps + kTokens<T> - 2; ++i) x[i] = i == position ? value : x[i];
  }
}

// Here and below, taps_of(i) are the taps of the vector's i-th token.
template <int kTaps, int kCount, class TapsOf>
__device__ __forceinline__ void convolve(const Filter<kTaps>& filter, bool silu, const float* x, const TapsOf& taps_of,
                                         float (&out)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) out[i] = output(filter, x + kTaps - 1 + i, taps_of(i), silu);
}

// Adds to `dx` and `sums`.
template <int kTaps, int kCount, class TapsOf>
__device__ __forceinline__ void differentiate(const Filter<kTaps>& filter, bool silu, const float* x, const float* dout,
                                              const TapsOf& taps_of, float (&dx)[kCount], Filter<kTaps>& sums) {
#pragma unroll
  for (int i = 0; i < kCount + kTaps - 1; ++i) {
    const Taps<kTaps> taps = taps_of(i);
    const float dz = slope(filter, x + kTaps - 1 + i, taps, silu, dout[i]);
    if (i < kCount) accumulate(sums, x + kTaps - 1 + i, taps, dz);
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      if (i - lag >= 0 && i - lag < kCount) add_product(dx[i - lag], dz, filter.weight[lag], taps.on[lag]);
    }
  }
}

// Each team leaves its channel's entries in the row of its part.
template <int kTaps>
__device__ __forceinline__ void write_sums(const Params& p, const Worker& worker, Filter<kTaps> sums) {
  for (int distance = 1; distance < 1 << p.team_log2; distance *= 2) {
#pragma unroll
    for (float& sum : sums.weight) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    sums.bias += __shfl_xor_sync(kWholeWarp, sums.bias, distance);
  }
  if (worker.lane != 0) return;
  float* target = sum_address(p, worker.part, -1, worker.channel);
  *target = sums.bias;
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) {
    target -= p.filter.channels;
    if (lag < p.filter.width) *target = sums.weight[lag];
  }
}

}  // namespace sf::cuda::conv
