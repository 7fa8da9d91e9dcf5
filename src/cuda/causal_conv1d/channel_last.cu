// Channels are adjacent in memory. A thread takes a few of them and walks down a span, with the latest tokens in
// registers and the next burst of them already on its way. With one channel a thread, any strides will do.
#include <type_traits>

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
    row = p.tiles.quotient(blockIdx.x);
    part = row * (kThreads >> p.team_log2) + (threadIdx.x >> p.team_log2);
    tile_channel = (p.tiles.remainder(blockIdx.x) << p.team_log2) * channels_per_thread;
    channel = tile_channel + (threadIdx.x & ((1 << p.team_log2) - 1)) * channels_per_thread;
  }

  __device__ __forceinline__ bool busy(const Params& p) const {
    return part < p.parts.value && channel < p.filter.channels;
  }
};

// Steps through a tensor like x, from `token` tokens into a span.
template <class T>
struct Cursor {
  T* address;
  const int64_t& stride;  // stays among the parameters, and so takes no registers

  __device__ __forceinline__ Cursor(const Activations& tensor, const Span& span, uint32_t channel, int token = 0)
      : address(at<T>(tensor, span.sequence.item, channel, span.sequence.begin + span.first + token)),
        stride(tensor.strides[2]) {}

  __device__ __forceinline__ T* next() {
    T* current = address;
    address = pinned(address + stride);
    return current;
  }
};

template <class T, int kChannels, int kBurst>
struct Burst {
  Packet<T, kChannels> tokens[kBurst];

  // Starts to load the next kBurst tokens, of which the first `count` exist. The others keep their old contents.
  __device__ __forceinline__ void load(Cursor<T>& cursor, int count) {
#pragma unroll
    for (int i = 0; i < kBurst; ++i) tokens[i].load_if(i < count, cursor.next());
  }
};

// The taps of a burst's tokens: a byte for each token, and a bit of that for each lag.
template <int kTaps, int kBurst>
struct BurstTaps {
  using Bits = std::conditional_t<kBurst <= 4, uint32_t, uint64_t>;

  Bits bits;

  // The burst starts `token` tokens into the span, and the first `count` of its tokens are to be used.
  __device__ __forceinline__ BurstTaps(const Params& p, const Span& span, int token, int count) {
    bits = ((1U << p.filter.width) - 1) * (~Bits{0} / 0xff);
    if (count < kBurst) bits &= (Bits{1} << 8 * max(count, 0)) - 1;
    if (p.seq_idx.data == nullptr) return;

    // Where the burst or its halo leaves the sequence any id will do: x is zero before it, and the bits are clear
    // after.
    const int32_t* line = at<int32_t>(p.seq_idx, span.sequence.item, 0);
    int32_t ids[kTaps - 1 + kBurst];
#pragma unroll
    for (int i = 0; i < kTaps - 1 + kBurst; ++i)
      ids[i] = line[clamped(span.first + token - (kTaps - 1) + i, 0, p.spans.length - 1)];
#pragma unroll
    for (int i = 0; i < kBurst; ++i) {
      const int32_t* id = ids + kTaps - 1 + i;
      if (id[0] < 0) bits &= ~(Bits{0xff} << 8 * i);
#pragma unroll
      for (int lag = 1; lag < kTaps; ++lag) {
        if (id[-lag] != id[0]) bits &= ~(Bits{1} << (8 * i + lag));
      }
    }
  }

  __device__ __forceinline__ Taps<kTaps> operator[](int i) const {
    Taps<kTaps> taps;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) taps.on[lag] = (bits & Bits{1} << (8 * i + lag)) != 0;
    return taps;
  }
};

// The latest kTaps tokens of a thread's channels, oldest first.
template <class T, int kTaps, int kChannels>
struct History {
  float x[kChannels][kTaps] = {};
  Packet<T, kChannels> earlier[kTaps - 1];  // by lag, from 1

  // Starts to load the tokens before the span.
  __device__ __forceinline__ History(const Params& p, const Span& span, uint32_t channel) {
    Cursor<T> source(p.x, span, channel, 1 - kTaps);
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag)
      earlier[lag - 1].load_if(lag <= span.first && lag < p.filter.width, source.next());
  }

  // Takes them in. Those that the sequence lacks come from its initial state, or are zero.
  __device__ __forceinline__ void complete(const Params& p, const Span& span, uint32_t channel) {
    const int past = p.filter.width - 1;
    // In plain sight, the negative of this becomes a three-way maximum of negated terms, and CUDA 13.0's ptxas drops a
    // sign when it makes one Hopper instruction of that.
    int known = min(span.first, past);
    asm("" : "+r"(known));
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag) push(earlier[lag - 1].floats());
    if (p.initial_state.data == nullptr || known == past || span.sequence.spare) return;

#pragma unroll 1
    for (int column = 0; column < past; ++column) {
      const int position = column < known ? 0 : column + kTaps - past - known;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float value = ptx::to_float(*at<T>(p.initial_state, span.sequence.index, channel + c, column));
#pragma unroll
        for (int i = 1; i < kTaps; ++i) x[c][i] = i == position ? value : x[c][i];
      }
    }
  }

  __device__ __forceinline__ void push(const Floats<kChannels>& token) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int i = 0; i < kTaps; ++i) x[c][i] = i + 1 < kTaps ? x[c][i + 1] : token[c];
    }
  }

  __device__ __forceinline__ const float* latest(int c) const { return x[c] + kTaps - 1; }
};

template <class T, int kTaps, int kChannels>
__device__ __forceinline__ void forward(const Params& p) {
  constexpr int kBurst = kForwardBurst;
  const Worker worker(p, kChannels);
  if (!worker.busy(p)) return;
  ptx::wait_for_prior_grid();
  const Span span = p.spans.locate(worker.part, p.windows.quotient(worker.part), 0);
  if (span.count == 0) return;
  Cursor<T> x(p.x, span, worker.channel);
  Cursor<T> out(p.out, span, worker.channel);
  Burst<T, kChannels, kBurst> next;
  next.load(x, span.count);
  History<T, kTaps, kChannels> history(p, span, worker.channel);
  Filter<kTaps> filters[kChannels];
  load_filters(p.filter, worker.channel, filters);
  history.complete(p, span, worker.channel);

#pragma unroll 1
  for (int done = 0; done < span.count; done += kBurst) {
    const int left = span.count - done;
    const BurstTaps<kTaps, kBurst> taps(p, span, done, span.sequence.spare ? 0 : kBurst);
    const auto burst = next;
    next.load(x, left - kBurst);
#pragma unroll
    for (int i = 0; i < kBurst; ++i) {
      history.push(burst.tokens[i].floats());
      float values[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) values[c] = output(filters[c], history.latest(c), taps[i], p.filter.silu);
      Packet<T, kChannels>::rounded(values).store_if(i < left, out.next());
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
  const int reach = span.sequence.spare ? 0 : min(span.count + p.filter.width - 1, span.sequence.length - span.first);
  Cursor<T> x(p.x, span, channel);
  Cursor<T> dout(p.dout, span, channel);
  Cursor<T> dx(p.out, span, channel, -kDelay);
  Burst<T, kChannels, kBurst> next_x;
  Burst<T, kChannels, kBurst> next_dout;
  next_x.load(x, reach);
  next_dout.load(dout, reach);
  History<T, kTaps, kChannels> history(p, span, channel);
  history.complete(p, span, channel);
  float pending[kTaps][kChannels] = {};  // by lag

#pragma unroll 1
  for (int done = 0; done < span.count + kDelay; done += kBurst) {
    const BurstTaps<kTaps, kBurst> taps(p, span, done, reach - done);
    const auto burst_x = next_x;
    const auto burst_dout = next_dout;
    next_x.load(x, reach - done - kBurst);
    next_dout.load(dout, reach - done - kBurst);
#pragma unroll
    for (int i = 0; i < kBurst; ++i) {
      const int token = done + i;
      history.push(burst_x.tokens[i].floats());
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float dz = slope(filters[c], history.latest(c), taps[i], p.filter.silu, burst_dout.tokens[i].floats()[c]);
        accumulate(sums[c], history.latest(c), taps[i], token < span.count ? dz : 0.0F);
#pragma unroll
        for (int lag = kDelay; lag >= 0; --lag) {
          pending[lag][c] = lag > 0 ? pending[lag - 1][c] : 0.0F;
          add_product(pending[lag][c], dz, filters[c].weight[lag], taps[i].on[lag]);
        }
      }
      Packet<T, kChannels>::rounded(pending[kDelay])
          .store_if(token >= kDelay && token < span.count + kDelay, dx.next());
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
    for (uint32_t index = worker.part; index < p.spans.count; index += p.parts.value) {
      const Span span = p.spans.locate(index, p.windows.quotient(index), 0);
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

#define SF_PASSES(layout, T, dtype, taps, forward_packet, backward_packet)                          \
  SF_CONV_KERNEL(forward_##layout##_##dtype##_w##taps, Params, 5, forward<T, taps, forward_packet>) \
  SF_CONV_KERNEL(backward_##layout##_##dtype##_w##taps, Params, backward_blocks(sizeof(T), taps),   \
                 backward<T, taps, backward_packet>)
#define SF_KERNELS(T, dtype, taps)                                                              \
  SF_PASSES(channel_last, T, dtype, taps, forward_channels(sizeof(T), taps), kBackwardChannels) \
  SF_PASSES(strided, T, dtype, taps, 1, 1)
SF_CONV_VARIANTS(SF_KERNELS)

}  // namespace sf::cuda::conv
