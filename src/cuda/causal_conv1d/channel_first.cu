// Channel-first, for any width, length, alignment and packing. A thread takes one vector a round, with the next one
// already on its way. Windows are shifted so that the output's vectors are aligned, wherever a sequence starts.
#include "cuda/causal_conv1d/vector.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::conv {
namespace {

// One channel of one sequence of a tensor.
template <class T>
struct Line {
  T* data;
  int length;
  bool aligned;  // wherever the output's vectors are

  __device__ __forceinline__ Line(const Activations& tensor, const Span& span, uint32_t channel)
      : data(pinned(at<T>(tensor, span.sequence.item, channel) + span.sequence.begin)),
        length(span.sequence.length),
        aligned(reinterpret_cast<uintptr_t>(data + span.origin) % kVectorBytes == 0) {}

  __device__ __forceinline__ bool holds(int token, int count) const { return token >= 0 && token <= length - count; }

  // A bit for each of the next `count` tokens that exists.
  __device__ __forceinline__ unsigned present(int token, int count) const {
    return (1U << clamped(length - token, 0, count)) - (1U << clamped(-token, 0, count));
  }

  // Starts to load the packets that are whole and aligned.
  template <class Stretch>
  __device__ __forceinline__ Stretch start(int token, bool wanted = true) const {
    Stretch stretch;
    stretch.for_each_packet([&](auto& packet, int offset, int size) {
      packet.load_if(wanted && aligned && holds(token + offset, size), data + token + offset);
    });
    return stretch;
  }

  // Loads what exists of the others.
  template <class Stretch>
  __device__ __forceinline__ void finish(Stretch& stretch, int token) const {
    stretch.for_each_packet([&](auto& packet, int offset, int size) {
      const unsigned which = aligned && holds(token + offset, size) ? 0 : present(token + offset, size);
      if (which != 0) packet.load_some(which, data + token + offset);
    });
  }

  __device__ __forceinline__ void store(const float (&values)[kTokens<T>], int token) const {
    const auto packet = Packet<T, kTokens<T>>::rounded(values);
    packet.store_if(holds(token, kTokens<T>), data + token);
    if (!holds(token, kTokens<T>)) packet.store_some(present(token, kTokens<T>), data + token);
  }
};

// A thread's vectors of one span: from `token`, in steps of `step`, up to `end`. All count from the sequence's start.
template <class T>
struct Walk {
  Span span;
  int token;
  int step;
  int end;

  __device__ __forceinline__ Walk(const Params& p, const Worker& worker, uint32_t index) {
    const uint32_t item = p.windows.quotient(index);
    const auto row = reinterpret_cast<uintptr_t>(at<T>(p.out, item, worker.channel));
    span = p.spans.locate(index, item, static_cast<int>(row % kVectorBytes / sizeof(T)));
    token = span.origin + worker.lane * kTokens<T>;
    step = kTokens<T> << p.team_log2;
    // A packed sequence may start anywhere in its window.
    if (token <= -kTokens<T>) token = ((token + kTokens<T> - 1) & (step - 1)) - (kTokens<T> - 1);
    end = span.count > 0 ? span.first + span.count : token;
  }

  // Calls compute(taps_of). Without seq_idx all tokens have the same taps, which then cost nothing.
  template <int kTaps, int kAfter, class Compute>
  __device__ __forceinline__ void with_taps(const Params& p, const Compute& compute) const {
    const auto taps = Taps<kTaps>::of_width(p.filter.width);
    if (p.seq_idx.data == nullptr) return compute([&](int) { return taps; });
    const Line<int32_t> line(p.seq_idx, span, 0);
    auto stretch = line.start<Stretch<int32_t, kTaps - 1, kTokens<T>, kAfter>>(token);
    line.finish(stretch, token);
    const auto ids = stretch.floats();  // only their bits matter
    compute(
        [&](int i) { return taps.within_sequence([&](int lag) { return __float_as_int(ids[kTaps - 1 + i - lag]); }); });
  }
};

template <class T, int kTaps>
__device__ __forceinline__ void forward(const Params& p) {
  using Input = ForwardInput<T, kTaps>;
  const Worker worker(p);
  if (worker.channel >= p.filter.channels) return;
  ptx::wait_for_prior_grid();
  Walk<T> walk(p, worker, worker.part);
  const Line<T> x_line(p.x, walk.span, worker.channel);
  const Line<T> out_line(p.out, walk.span, worker.channel);
  auto next = x_line.template start<Input>(walk.token, walk.token < walk.end);
  const auto filter = load_filter<kTaps>(p.filter, worker.channel);

#pragma unroll 1
  for (int& token = walk.token; token < walk.end; token += walk.step) {
    Input input = next;
    next = x_line.template start<Input>(token + walk.step, token + walk.step < walk.end);
    if (!x_line.aligned || !x_line.holds(token - kTaps, kTaps + kTokens<T>)) x_line.finish(input, token);
    float out[kTokens<T>] = {};
    if (!walk.span.sequence.spare) {
      auto x = input.floats();
      prepend_state<T, kTaps>(p, walk.span.sequence.index, worker.channel, token, x.data());
      walk.template with_taps<kTaps, 0>(
          p, [&](const auto& taps_of) { convolve(filter, p.filter.silu, x.data(), taps_of, out); });
    }
    out_line.store(out, token);
  }
}

template <class T, int kTaps>
__device__ __forceinline__ void walk_backward(const Params& p, Walk<T> walk, uint32_t channel,
                                              const Filter<kTaps>& filter, Filter<kTaps>& sums) {
  using Input = BackwardInput<T, kTaps>;
  using Gradient = Upstream<T, kTaps>;
  const Line<T> x_line(p.x, walk.span, channel);
  const Line<T> dout_line(p.dout, walk.span, channel);
  const Line<T> dx_line(p.out, walk.span, channel);
  auto next_input = x_line.template start<Input>(walk.token, walk.token < walk.end);
  auto next_upstream = dout_line.template start<Gradient>(walk.token, walk.token < walk.end);

#pragma unroll 1
  for (int& token = walk.token; token < walk.end; token += walk.step) {
    Input input = next_input;
    Gradient upstream = next_upstream;
    const int later = token + walk.step;
    next_input = x_line.template start<Input>(later, later < walk.end);
    next_upstream = dout_line.template start<Gradient>(later, later < walk.end);
    if (!x_line.aligned || !dout_line.aligned || !x_line.holds(token - kTaps, 2 * kTaps + kTokens<T>)) {
      x_line.finish(input, token);
      dout_line.finish(upstream, token);
    }
    float dx[kTokens<T>] = {};
    if (!walk.span.sequence.spare) {
      auto x = input.floats();
      prepend_state<T, kTaps>(p, walk.span.sequence.index, channel, token, x.data());
      walk.template with_taps<kTaps, kTaps - 1>(p, [&](const auto& taps_of) {
        differentiate(filter, p.filter.silu, x.data(), upstream.floats().data(), taps_of, dx, sums);
      });
    }
    dx_line.store(dx, token);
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
    walk_backward(p, Walk<T>(p, worker, index), worker.channel, filter, sums);
  }
  write_sums(p, worker, sums);
}

}  // namespace

#define SF_KERNELS(T, dtype, taps)                                                                            \
  SF_CONV_KERNEL(forward_channel_first_##dtype##_w##taps, Params, taps == kFewTaps ? 7 : 4, forward<T, taps>) \
  SF_CONV_KERNEL(backward_channel_first_##dtype##_w##taps, Params, taps == kFewTaps ? 5 : 3, backward<T, taps>)
SF_CONV_VARIANTS(SF_KERNELS)

}  // namespace sf::cuda::conv
