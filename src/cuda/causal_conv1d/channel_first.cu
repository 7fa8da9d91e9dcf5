// Tokens are adjacent in memory. In each round a thread takes 16 bytes of them, with the next round's already on their
// way. It loads the few on either side itself, from the lines that its neighbours bring into L1, so threads share
// nothing until the filter's gradient is summed. Windows are shifted so that the output's vectors are aligned, whatever
// the length and wherever a sequence starts.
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
    channel = p.parts.quotient(team);
    part = p.parts.remainder(team);
  }
};

// One channel of one sequence of a tensor.
template <class T>
struct Line {
  T* data;
  int length;
  bool aligned;  // wherever the output's vectors are

  // `origin` is the start of any one of those vectors.
  __device__ __forceinline__ Line(const Activations& tensor, const Sequence& sequence, uint32_t channel, int origin)
      : data(pinned(at<T>(tensor, sequence.item, channel) + sequence.begin)),
        length(sequence.length),
        aligned(reinterpret_cast<uintptr_t>(data + origin) % kVectorBytes == 0) {}

  __device__ __forceinline__ bool holds(int token, int count) const { return token >= 0 && token <= length - count; }

  // A bit for each of the next `count` tokens that exists.
  __device__ __forceinline__ unsigned present(int token, int count) const {
    return (1U << clamped(length - token, 0, count)) - (1U << clamped(-token, 0, count));
  }

  template <int kCount>
  __device__ __forceinline__ void load_rest(Packet<T, kCount>& packet, int token) const {
    const unsigned which = aligned && holds(token, kCount) ? 0 : present(token, kCount);
    if (which != 0) packet.load_some(which, data + token);
  }

  __device__ __forceinline__ void store(const float (&values)[kTokens<T>], int token) const {
    const auto packet = Packet<T, kTokens<T>>::rounded(values);
    packet.store_if(holds(token, kTokens<T>), data + token);
    if (!holds(token, kTokens<T>)) packet.store_some(present(token, kTokens<T>), data + token);
  }
};

// kOwn tokens of a line with kBefore before them and kAfter after them; zeros outside the sequence.
template <class T, int kBefore, int kOwn, int kAfter>
struct Stretch {
  static constexpr int kCount = kBefore + kOwn + kAfter;

  // A halo is loaded as one token more than it needs, which makes its size a power of two.
  Packet<T, kBefore + 1> before;
  Packet<T, kOwn> own;
  Packet<T, kAfter + 1> after;

  // Only starts loads. What is cut by an end of the sequence, or is misaligned, is left to finish().
  __device__ __forceinline__ Stretch(const Line<T>& line, int token, bool wanted = true) {
    const T* address = line.data + token;
    const auto start = [&]<int kSize>(Packet<T, kSize>& packet, int offset) {
      packet.load_if(wanted && line.aligned && line.holds(token + offset, kSize), address + offset);
    };
    start(own, 0);
    if constexpr (kBefore > 0) start(before, -kBefore - 1);
    if constexpr (kAfter > 0) start(after, kOwn);
  }

  __device__ __forceinline__ void finish(const Line<T>& line, int token) {
    line.load_rest(own, token);
    if constexpr (kBefore > 0) line.load_rest(before, token - kBefore - 1);
    if constexpr (kAfter > 0) line.load_rest(after, token + kOwn);
  }

  __device__ __forceinline__ void unpack(float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = i < kBefore          ? before.floats()[i + 1]
                  : i < kBefore + kOwn ? own.floats()[i - kBefore]
                                       : after.floats()[i - kBefore - kOwn];
    }
  }
};

// A thread's vectors of one span: from `token`, in steps of `step`, up to `end`. All count from the sequence's start.
template <class T>
struct Walk {
  Span span;
  uint32_t channel;
  int token;
  int step;
  int end;
  bool ragged;  // an end of the sequence may cut a vector, or a halo that is longer than one

  __device__ __forceinline__ Walk(const Params& p, const Worker& worker, uint32_t index) : channel(worker.channel) {
    const uint32_t item = p.windows.quotient(index);
    const auto row = reinterpret_cast<uintptr_t>(at<T>(p.out, item, channel));
    span = p.spans.locate(index, item, static_cast<int>(row % kVectorBytes / sizeof(T)));
    token = span.origin + worker.lane * kTokens<T>;
    step = kTokens<T> << p.team_log2;

    ragged = (span.origin | span.sequence.length) % kTokens<T> != 0 || p.filter.width > kTokens<T>;
    // A packed sequence may start anywhere in its window.
    if (token <= -kTokens<T>) token = ((token + kTokens<T> - 1) & (step - 1)) - (kTokens<T> - 1);
    end = span.count > 0 ? span.first + span.count : token;
  }

  template <class Element>
  __device__ __forceinline__ Line<Element> line(const Activations& tensor) const {
    return {tensor, span.sequence, channel, span.origin};
  }

  // Makes the tokens just before the sequence its initial state. `x` starts kHalo tokens before the vector.
  template <int kHalo, int kCount>
  __device__ __forceinline__ void prepend_state(const Params& p, float (&x)[kCount]) const {
    if (p.initial_state.data == nullptr || token >= kHalo) return;
#pragma unroll 1
    for (int column = 0; column < p.filter.width - 1; ++column) {
      const float value = ptx::to_float(*at<T>(p.initial_state, span.sequence.index, channel, column));
      const int position = column - (p.filter.width - 1) - token + kHalo;
#pragma unroll
      for (int i = 0; i < kHalo + kTokens<T> - 1; ++i) x[i] = i == position ? value : x[i];
    }
  }

  // Calls compute(taps_of), where taps_of(i) are the taps of the vector's i-th token. Without seq_idx they are the same
  // for all, and cost nothing.
  template <int kTaps, int kAfter, class Compute>
  __device__ __forceinline__ void with_taps(const Params& p, const Compute& compute) const {
    const auto taps = Taps<kTaps>::of_width(p.filter.width);
    if (p.seq_idx.data == nullptr) return compute([&](int) { return taps; });
    const Line<int32_t> ids_line = line<int32_t>(p.seq_idx);
    Stretch<int32_t, kTaps - 1, kTokens<T>, kAfter> loaded(ids_line, token);
    loaded.finish(ids_line, token);
    float ids[loaded.kCount];  // only their bits matter
    loaded.unpack(ids);
    compute(
        [&](int i) { return taps.within_sequence([&](int lag) { return __float_as_int(ids[kTaps - 1 + i - lag]); }); });
  }
};

template <class T, int kTaps>
__device__ __forceinline__ void forward(const Params& p) {
  constexpr int kHalo = kTaps - 1;
  using Input = Stretch<T, kHalo, kTokens<T>, 0>;
  const Worker worker(p);
  if (worker.channel >= p.filter.channels) return;
  ptx::wait_for_prior_grid();
  Walk<T> walk(p, worker, worker.part);
  const Line<T> x_line = walk.template line<T>(p.x);
  const Line<T> out_line = walk.template line<T>(p.out);
  Input next(x_line, walk.token, walk.token < walk.end);
  const auto filter = load_filter<kTaps>(p.filter, worker.channel);

#pragma unroll 1
  for (; walk.token < walk.end; walk.token += walk.step) {
    Input input = next;
    next = {x_line, walk.token + walk.step, walk.token + walk.step < walk.end};
    if (walk.ragged || !x_line.aligned) input.finish(x_line, walk.token);
    float out[kTokens<T>] = {};
    if (!walk.span.sequence.spare) {
      float x[Input::kCount];
      input.unpack(x);
      walk.template prepend_state<kHalo>(p, x);
      walk.template with_taps<kTaps, 0>(p, [&](const auto& taps_of) {
#pragma unroll
        for (int i = 0; i < kTokens<T>; ++i) out[i] = output(filter, x + kHalo + i, taps_of(i), p.filter.silu);
      });
    }
    out_line.store(out, walk.token);
  }
}

// dx of a vector needs the slopes of the kHalo tokens after it, which are computed again here.
template <class T, int kTaps>
__device__ __forceinline__ void walk_backward(const Params& p, Walk<T> walk, const Filter<kTaps>& filter,
                                              Filter<kTaps>& sums) {
  constexpr int kHalo = kTaps - 1;
  using Input = Stretch<T, kHalo, kTokens<T>, kHalo>;
  using Upstream = Stretch<T, 0, kTokens<T>, kHalo>;
  const Line<T> x_line = walk.template line<T>(p.x);
  const Line<T> dout_line = walk.template line<T>(p.dout);
  const Line<T> dx_line = walk.template line<T>(p.out);
  Input next_input(x_line, walk.token, walk.token < walk.end);
  Upstream next_upstream(dout_line, walk.token, walk.token < walk.end);

#pragma unroll 1
  for (; walk.token < walk.end; walk.token += walk.step) {
    Input input = next_input;
    Upstream upstream = next_upstream;
    const int later = walk.token + walk.step;
    next_input = {x_line, later, later < walk.end};
    next_upstream = {dout_line, later, later < walk.end};
    if (walk.ragged || !x_line.aligned || !dout_line.aligned) {
      input.finish(x_line, walk.token);
      upstream.finish(dout_line, walk.token);
    }
    float dx[kTokens<T>] = {};
    if (!walk.span.sequence.spare) {
      float x[Input::kCount];
      float dout[Upstream::kCount];
      input.unpack(x);
      upstream.unpack(dout);
      walk.template prepend_state<kHalo>(p, x);
      walk.template with_taps<kTaps, kHalo>(p, [&](const auto& taps_of) {
#pragma unroll
        for (int i = 0; i < Upstream::kCount; ++i) {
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
    dx_line.store(dx, walk.token);
  }
}

template <class T, int kTaps>
__device__ __forceinline__ void backward(const Params& p) {
  const Worker worker(p);
  if (worker.channel >= p.filter.channels) return;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const auto filter = load_filter<kTaps>(p.filter, worker.channel);
  Filter<kTaps> sums{};
  for (uint32_t index = worker.part; index < p.spans.count; index += p.parts.value) {
    walk_backward(p, Walk<T>(p, worker, index), filter, sums);
  }

  // Each warp of a team, or each team of a warp, leaves one row of sums.
  const int lanes_log2 = min(p.team_log2, kWarpLog2);
  for (int distance = 1; distance < 1 << lanes_log2; distance *= 2) {
#pragma unroll
    for (float& sum : sums.weight) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    sums.bias += __shfl_xor_sync(kWholeWarp, sums.bias, distance);
  }
  if (worker.lane % (1 << kWarpLog2) != 0) return;
  const uint32_t row = (worker.part << (p.team_log2 - lanes_log2)) + (worker.lane >> kWarpLog2);
#pragma unroll
  for (int lag = -1; lag < kTaps; ++lag) {
    if (lag < p.filter.width) *sum_address(p, row, lag, worker.channel) = lag < 0 ? sums.bias : sums.weight[lag];
  }
}

}  // namespace

#define SF_KERNELS(T, dtype, taps)                                                     \
  SF_CONV_KERNEL(forward_channel_first_##dtype##_w##taps, Params, 1, forward<T, taps>) \
  SF_CONV_KERNEL(backward_channel_first_##dtype##_w##taps, Params, 1, backward<T, taps>)
SF_CONV_VARIANTS(SF_KERNELS)

}  // namespace sf::cuda::conv
