// Channels are adjacent in memory. A thread takes a few of them and walks down a span, with the latest tokens in
// registers and the next burst of them already on its way. With one channel a thread, any strides will do.
#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/causal_conv1d/packet.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::conv {
namespace {

// A block is the teams of several parts, all on one tile of channels.
struct Worker {
  uint32_t row;  // of blocks
  uint32_t part;
  uint32_t tile_channel;
  uint32_t channel;

  __device__ __forceinline__ Worker(const Params& p, int channels_per_thread) {
    row = blockIdx.x / p.tiles;
    part = row * (kThreads >> p.team_log2) + (threadIdx.x >> p.team_log2);
    tile_channel = ((blockIdx.x - row * p.tiles) << p.team_log2) * channels_per_thread;
    channel = tile_channel + (threadIdx.x & ((1 << p.team_log2) - 1)) * channels_per_thread;
  }

  __device__ __forceinline__ bool busy(const Params& p) const { return part < p.parts && channel < p.filter.channels; }
};

// Steps through a tensor like x, token by token.
template <class T>
struct Cursor {
  T* address;
  int64_t stride;

  __device__ __forceinline__ Cursor(const Activations& tensor, const Span& span, uint32_t channel, int token = 0)
      : address(tensor.at<T>(span.sequence.item, channel, span.sequence.begin + span.first + token)),
        stride(tensor.token_stride) {}

  __device__ __forceinline__ T* next() {
    T* current = address;
    address += stride;
    return current;
  }
};

// The next kBurst tokens, of which the first `count` exist.
template <class T, int kChannels, int kBurst>
struct Burst {
  Packet<T, kChannels> tokens[kBurst];

  __device__ __forceinline__ Burst(Cursor<T>& cursor, int count) {
#pragma unroll
    for (int i = 0; i < kBurst; ++i) {
      const T* address = cursor.next();
      if (i < count) tokens[i].load(address);
    }
  }
};

// The latest kTaps tokens of a thread's channels, oldest first, and their ids.
template <class T, int kTaps, int kChannels>
struct History {
  float x[kChannels][kTaps];
  int32_t ids[kTaps];

  // Starts with the tokens before the span.
  __device__ __forceinline__ History(const Params& p, const Span& span, uint32_t channel) {
    const int past = p.filter.width - 1;
    const int known = static_cast<int>(clamped(span.first, 0, past));
    Cursor<T> source(p.x, span, channel, 1 - kTaps);
    Cursor<int32_t> id_source(p.seq_idx, span, 0, 1 - kTaps);
    Packet<T, kChannels> tokens[kTaps];
#pragma unroll
    for (int i = 1; i < kTaps; ++i) {
      const T* address = source.next();
      const int32_t* id = id_source.next();
      if (kTaps - i <= known) tokens[i].load(address);
      ids[i] = p.seq_idx && kTaps - i <= known ? *id : 0;
    }
#pragma unroll
    for (int i = 1; i < kTaps; ++i) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) x[c][i] = tokens[i][c];
    }
    if (!p.initial_state || known == past || span.sequence.spare) return;
    const T* state = p.initial_state.at<T>(span.sequence.index, channel, past + known - kTaps);
#pragma unroll
    for (int i = 1; i < kTaps; ++i) {
      if (kTaps - i <= known || kTaps - i > past) continue;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        x[c][i] = ptx::to_float(state[c * p.initial_state.channel_stride + i * p.initial_state.token_stride]);
      }
    }
  }

  // Takes in a token, and returns its taps.
  __device__ __forceinline__ Taps<kTaps> push(const Packet<T, kChannels>& token, int32_t id, int width) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      ids[i] = i + 1 < kTaps ? ids[i + 1] : id;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) x[c][i] = i + 1 < kTaps ? x[c][i + 1] : token[c];
    }
    return Taps<kTaps>::of_width(width).within_sequence(ids + kTaps - 1);
  }

  __device__ __forceinline__ const float* latest(int c) const { return x[c] + kTaps - 1; }
};

template <class T, int kTaps, int kChannels>
__device__ __forceinline__ void forward(const Params& p) {
  constexpr int kBurst = kForwardBurst;
  const Worker worker(p, kChannels);
  if (!worker.busy(p)) return;
  ptx::wait_for_prior_grid();
  Filter<kTaps> filters[kChannels];
  load_filters(p.filter, worker.channel, filters);

  for (uint32_t index = worker.part; index < p.spans.count; index += p.parts) {
    const Span span = p.spans.locate(index);
    if (span.count == 0) continue;
    Cursor<T> x(p.x, span, worker.channel);
    Cursor<T> out(p.out, span, worker.channel);
    Cursor<int32_t> ids(p.seq_idx, span, 0);
    Burst<T, kChannels, kBurst> next_x(x, span.count);
    Burst<int32_t, 1, kBurst> next_ids(ids, p.seq_idx ? span.count : 0);
    History<T, kTaps, kChannels> history(p, span, worker.channel);

#pragma unroll 1
    for (int left = span.count; left > 0; left -= kBurst) {
      const auto burst_x = next_x;
      const auto burst_ids = next_ids;
      next_x = {x, left - kBurst};
      next_ids = {ids, p.seq_idx ? left - kBurst : 0};
#pragma unroll
      for (int i = 0; i < kBurst; ++i) {
        const auto taps =
            history.push(burst_x.tokens[i], span.sequence.spare ? -1 : burst_ids.tokens[i][0], p.filter.width);
        float values[kChannels];
#pragma unroll
        for (int c = 0; c < kChannels; ++c) values[c] = output(filters[c], history.latest(c), taps, p.filter.silu);
        const auto packet = Packet<T, kChannels>::rounded(values);
        T* address = out.next();
        if (i < left) packet.store(address);
      }
    }
  }
}

// Each token adds to dx of itself and the kTaps - 1 before it, and completes the oldest of them. So the walk goes on
// past the span's end, over tokens whose share of the filter's gradient is left to the next span.
template <class T, int kTaps, int kChannels>
__device__ __forceinline__ void walk_backward(const Params& p, const Span& span, uint32_t channel,
                                              const Filter<kTaps> (&filters)[kChannels],
                                              Filter<kTaps> (&sums)[kChannels]) {
  constexpr int kBurst = kBackwardBurst;
  constexpr int kDelay = kTaps - 1;
  const int64_t rest = span.sequence.spare ? 0 : span.sequence.length - span.first;
  const int reach = static_cast<int>(clamped(rest, 0, span.count + p.filter.width - 1));
  Cursor<T> x(p.x, span, channel);
  Cursor<T> dout(p.dout, span, channel);
  Cursor<T> dx(p.out, span, channel, -kDelay);
  Cursor<int32_t> ids(p.seq_idx, span, 0);
  Burst<T, kChannels, kBurst> next_x(x, reach);
  Burst<T, kChannels, kBurst> next_dout(dout, reach);
  Burst<int32_t, 1, kBurst> next_ids(ids, p.seq_idx ? reach : 0);
  History<T, kTaps, kChannels> history(p, span, channel);
  float pending[kTaps][kChannels] = {};  // by lag

#pragma unroll 1
  for (int done = 0; done < span.count + kDelay; done += kBurst) {
    const auto burst_x = next_x;
    const auto burst_dout = next_dout;
    const auto burst_ids = next_ids;
    const int later = reach - done - kBurst;
    next_x = {x, later};
    next_dout = {dout, later};
    next_ids = {ids, p.seq_idx ? later : 0};
#pragma unroll
    for (int i = 0; i < kBurst; ++i) {
      const int token = done + i;
      const auto taps = history.push(burst_x.tokens[i], token < reach ? burst_ids.tokens[i][0] : -1, p.filter.width);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float dz = slope(filters[c], history.latest(c), taps, p.filter.silu, burst_dout.tokens[i][c]);
        accumulate(sums[c], history.latest(c), taps, token < span.count ? dz : 0.0F);
#pragma unroll
        for (int lag = kDelay; lag >= 0; --lag) {
          pending[lag][c] = lag > 0 ? pending[lag - 1][c] : 0.0F;
          add_product(pending[lag][c], dz, filters[c].weight[lag], taps.on[lag]);
        }
      }
      const auto packet = Packet<T, kChannels>::rounded(pending[kDelay]);
      T* address = dx.next();
      if (token >= kDelay && token < span.count + kDelay) packet.store(address);
    }
  }
}

template <class T, int kTaps, int kChannels>
__device__ __forceinline__ void backward(const Params& p) {
  const Worker worker(p, kChannels);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  Filter<kTaps> sums[kChannels] = {};
  if (worker.busy(p)) {
    Filter<kTaps> filters[kChannels];
    load_filters(p.filter, worker.channel, filters);
    for (uint32_t index = worker.part; index < p.spans.count; index += p.parts) {
      const Span span = p.spans.locate(index);
      if (span.count > 0) walk_backward<T>(p, span, worker.channel, filters, sums);
    }
  }

  // The block's parts are added up here, which leaves one row of sums for each row of blocks.
  __shared__ float shares[kTaps + 1][kThreads * kChannels];
#pragma unroll
  for (int lag = -1; lag < kTaps; ++lag) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      shares[lag + 1][threadIdx.x * kChannels + c] = lag < 0 ? sums[c].bias : sums[c].weight[lag];
  }
  __syncthreads();
  const int tile = kChannels << p.team_log2;
  for (int i = threadIdx.x; i < (p.filter.width + 1) * tile; i += kThreads) {
    const int lag = i / kChannels >> p.team_log2;
    const int column = i & (tile - 1);
    float total = 0.0F;
#pragma unroll 1
    for (int each = column; each < kThreads * kChannels; each += tile) total += shares[lag][each];
    if (worker.tile_channel + column < p.filter.channels)
      *sum_address(p, worker.row, lag - 1, worker.tile_channel + column) = total;
  }
}

}  // namespace

#define SF_KERNEL(pass, layout, T, dtype, taps, channels)                                        \
  extern "C" __global__ void __launch_bounds__(kThreads)                                         \
      sf_causal_conv1d_##pass##_##layout##_##dtype##_w##taps(const __grid_constant__ Params p) { \
    pass<T, taps, channels>(p);                                                                  \
  }
#define SF_KERNELS(T, dtype, taps)                                           \
  SF_KERNEL(forward, channel_last, T, dtype, taps, kForwardWeights / taps)   \
  SF_KERNEL(backward, channel_last, T, dtype, taps, kBackwardWeights / taps) \
  SF_KERNEL(forward, strided, T, dtype, taps, 1)                             \
  SF_KERNEL(backward, strided, T, dtype, taps, 1)
SF_CONV_VARIANTS(SF_KERNELS)

}  // namespace sf::cuda::conv
