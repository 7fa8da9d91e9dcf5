// Tokens are adjacent in memory. A thread takes 16 bytes of them and loads the few on either side itself, from the
// lines that its neighbours bring into L1, so threads share nothing until the filter's gradient is summed.
// Windows are shifted so that the output's vectors are aligned, whatever the length and wherever a sequence starts.
#include "cuda/causal_conv1d/filter.cuh"
#include "cuda/causal_conv1d/packet.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::conv {
namespace {

template <class T>
constexpr int kTokens = kVectorBytes / sizeof(T);

struct Worker {
  int lane;
  uint32_t part;
  uint32_t channel;

  __device__ __forceinline__ explicit Worker(const Params& p) {
    const uint32_t team = blockIdx.x * (kThreads >> p.team_log2) + (threadIdx.x >> p.team_log2);
    lane = threadIdx.x & ((1 << p.team_log2) - 1);
    channel = team / p.parts;
    part = team - channel * p.parts;
  }
};

// One channel of one span. Tokens are counted from the window's origin; those in [low, high) are the sequence's.
template <class T>
struct Window {
  Span span;
  uint32_t channel;
  int low;
  int high;

  __device__ __forceinline__ Window(const Params& p, uint32_t index, uint32_t its_channel) : channel(its_channel) {
    const auto row = reinterpret_cast<uintptr_t>(p.out.at<T>(p.spans.item_of(index), channel, 0));
    span = p.spans.locate(index, static_cast<int>(row % kVectorBytes / sizeof(T)));
    constexpr int64_t kFar = 1 << 20;
    low = static_cast<int>(clamped(-span.origin, -kFar, kFar));
    high = static_cast<int>(clamped(span.sequence.length - span.origin, -kFar, kFar));
  }

  template <class Element>
  __device__ __forceinline__ Element* origin(const Activations& tensor) const {
    return tensor.at<Element>(span.sequence.item, channel, 0) + (span.sequence.begin + span.origin);
  }

  __device__ __forceinline__ bool touches(int token, int count) const { return token < high && token + count > low; }
  __device__ __forceinline__ bool holds(int token, int count) const { return token >= low && token + count <= high; }

  // Zeros outside the sequence.
  template <class Element, int kCount>
  __device__ __forceinline__ void load(Packet<Element, kCount>& packet, const Element* row, int token) const {
    if (holds(token, kCount) && packet.aligned(row + token)) {
      packet.load(row + token);
    } else if (touches(token, kCount)) {
      packet.load_part(row + token, low - token, high - token);
    }
  }

  __device__ __forceinline__ void store(const float (&values)[kTokens<T>], T* row, int token) const {
    const auto packet = Packet<T, kTokens<T>>::rounded(values);
    if (holds(token, kTokens<T>)) {
      packet.store(row + token);
    } else {
      packet.store_part(row + token, low - token, high - token);
    }
  }

  // `x` holds the tokens from `token` on. Those just before the sequence become its initial state.
  template <int kCount>
  __device__ __forceinline__ void prepend_state(const Params& p, float (&x)[kCount], int token) const {
    if (!p.initial_state || token >= low) return;
    const int past = p.filter.width - 1;
    const T* state = p.initial_state.at<T>(span.sequence.index, channel, 0);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int column = token + i - low + past;
      if (column >= 0 && column < past) x[i] = ptx::to_float(state[column * p.initial_state.token_stride]);
    }
  }
};

// A vector of kOwn tokens with kBefore before it and kAfter after it.
template <class T, int kBefore, int kOwn, int kAfter>
struct Stretch {
  static constexpr int kCount = kBefore + kOwn + kAfter;

  // A halo is loaded as one token more than it needs, which makes its size a power of two.
  Packet<T, kBefore + 1> before;
  Packet<T, kOwn> own;
  Packet<T, kAfter + 1> after;

  template <class Window>
  __device__ __forceinline__ void load(const Window& window, const T* row, int token) {
    window.load(own, row, token);
    if constexpr (kBefore > 0) window.load(before, row, token - kBefore - 1);
    if constexpr (kAfter > 0) window.load(after, row, token + kOwn);
  }

  template <class Value>
  __device__ __forceinline__ void unpack(Value (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = i < kBefore ? before[i + 1] : i < kBefore + kOwn ? own[i - kBefore] : after[i - kBefore - kOwn];
    }
  }
};

// Calls compute(taps_of), where taps_of(i) are the taps of the i-th token from `token` on. Without seq_idx they are the
// same for all, and cost nothing.
template <int kTaps, int kAfter, class T, class Compute>
__device__ __forceinline__ void with_taps(const Params& p, const Window<T>& window, int token, const Compute& compute) {
  const auto taps = Taps<kTaps>::of_width(p.filter.width);
  if (!p.seq_idx) return compute([&](int) { return taps; });
  Stretch<int32_t, kTaps - 1, kTokens<T>, kAfter> loaded;
  loaded.load(window, window.template origin<int32_t>(p.seq_idx), token);
  int32_t ids[loaded.kCount];
  loaded.unpack(ids);
  compute([&](int i) { return taps.within_sequence(ids + kTaps - 1 + i); });
}

template <class T, int kTaps>
__device__ __forceinline__ void forward(const Params& p) {
  constexpr int kHalo = kTaps - 1;
  const Worker worker(p);
  if (worker.channel >= p.filter.channels) return;
  ptx::wait_for_prior_grid();
  const Window<T> window(p, worker.part, worker.channel);
  const auto token_of = [&](int vector) { return ((vector << p.team_log2) + worker.lane) * kTokens<T>; };

  Stretch<T, kHalo, kTokens<T>, 0> loaded[kForwardVectors];
#pragma unroll
  for (int v = 0; v < kForwardVectors; ++v) loaded[v].load(window, window.template origin<T>(p.x), token_of(v));
  const auto filter = load_filter<kTaps>(p.filter, worker.channel);

#pragma unroll
  for (int v = 0; v < kForwardVectors; ++v) {
    const int token = token_of(v);
    if (!window.touches(token, kTokens<T>)) continue;
    float out[kTokens<T>] = {};
    if (!window.span.sequence.spare) {
      float x[kHalo + kTokens<T>];
      loaded[v].unpack(x);
      window.prepend_state(p, x, token - kHalo);
      with_taps<kTaps, 0>(p, window, token, [&](const auto& taps_of) {
#pragma unroll
        for (int i = 0; i < kTokens<T>; ++i) out[i] = output(filter, x + kHalo + i, taps_of(i), p.filter.silu);
      });
    }
    window.store(out, window.template origin<T>(p.out), token);
  }
}

// dx of a vector needs the slopes of the kHalo tokens after it, which are computed again here.
template <class T, int kTaps>
__device__ __forceinline__ void backward(const Params& p) {
  constexpr int kHalo = kTaps - 1;
  constexpr int kVectors = backward_vectors(kTaps);
  const Worker worker(p);
  if (worker.channel >= p.filter.channels) return;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const auto token_of = [&](int vector) { return ((vector << p.team_log2) + worker.lane) * kTokens<T>; };
  const auto filter = load_filter<kTaps>(p.filter, worker.channel);
  Filter<kTaps> sums{};

  for (uint32_t index = worker.part; index < p.spans.count; index += p.parts) {
    const Window<T> window(p, index, worker.channel);
    Stretch<T, kHalo, kTokens<T>, kHalo> loaded_x[kVectors];
    Stretch<T, 0, kTokens<T>, kHalo> loaded_dout[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      loaded_x[v].load(window, window.template origin<T>(p.x), token_of(v));
      loaded_dout[v].load(window, window.template origin<T>(p.dout), token_of(v));
    }

#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int token = token_of(v);
      if (window.span.count == 0 || !window.touches(token, kTokens<T>)) continue;
      float dx[kTokens<T>] = {};
      if (!window.span.sequence.spare) {
        float x[kHalo + kTokens<T> + kHalo];
        float dout[kTokens<T> + kHalo];
        loaded_x[v].unpack(x);
        loaded_dout[v].unpack(dout);
        window.prepend_state(p, x, token - kHalo);
        with_taps<kTaps, kHalo>(p, window, token, [&](const auto& taps_of) {
#pragma unroll
          for (int i = 0; i < kTokens<T> + kHalo; ++i) {
            const Taps<kTaps> taps = taps_of(i);
            const float dz = slope(filter, x + kHalo + i, taps, p.filter.silu, dout[i]);
            if (i < kTokens<T>) accumulate(sums, x + kHalo + i, taps, dz);
#pragma unroll
            for (int lag = 0; lag < kTaps; ++lag) {
              if (i - lag >= 0 && i - lag < kTokens<T>) add_product(dx[i - lag], dz, filter.weight[lag], taps.on[lag]);
            }
          }
        });
      }
      window.store(dx, window.template origin<T>(p.out), token);
    }
  }

  for (int distance = 1; distance < 1 << p.team_log2; distance *= 2) {
#pragma unroll
    for (float& sum : sums.weight) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    sums.bias += __shfl_xor_sync(kWholeWarp, sums.bias, distance);
  }
  if (worker.lane != 0) return;
#pragma unroll
  for (int lag = -1; lag < kTaps; ++lag) {
    if (lag < p.filter.width)
      *sum_address(p, worker.part, lag, worker.channel) = lag < 0 ? sums.bias : sums.weight[lag];
  }
}

}  // namespace

#define SF_KERNELS(T, dtype, taps)                                                                  \
  extern "C" __global__ void __launch_bounds__(kThreads)                                            \
      sf_causal_conv1d_forward_channel_first_##dtype##_w##taps(const __grid_constant__ Params p) {  \
    forward<T, taps>(p);                                                                            \
  }                                                                                                 \
  extern "C" __global__ void __launch_bounds__(kThreads)                                            \
      sf_causal_conv1d_backward_channel_first_##dtype##_w##taps(const __grid_constant__ Params p) { \
    backward<T, taps>(p);                                                                           \
  }
SF_CONV_VARIANTS(SF_KERNELS)

}  // namespace sf::cuda::conv
