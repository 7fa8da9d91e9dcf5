// Channel-first, for the usual case: at most four taps, and rows that are whole, aligned vectors of one sequence each.
// A thread asks for all of its vectors at once and then ends. The blocks in flight thus cover a compact range of
// addresses, which DRAM serves a few percent faster than the many slow streams of channel_first.cu.
#include "cuda/causal_conv1d/vector.cuh"
#include "cuda/ptx/grid.cuh"

namespace sf::cuda::conv {
namespace {

constexpr int kTaps = kFewTaps;

// A thread's vectors of one span.
template <class T, int kVectors>
struct Share {
  uint32_t item;
  uint32_t channel;
  int first;
  int step;
  int length;

  __device__ __forceinline__ Share(const Params& p, const Worker& worker, uint32_t span)
      : item(p.windows.quotient(span)),
        channel(worker.channel),
        first(static_cast<int>(p.windows.remainder(span)) * p.spans.size + worker.lane * kTokens<T>),
        step(kTokens<T> << p.team_log2),
        length(p.spans.length) {}

  __device__ __forceinline__ int token(int vector) const { return first + vector * step; }
  __device__ __forceinline__ T* line(const Activations& tensor) const { return pinned(at<T>(tensor, item, channel)); }

  template <class Stretch>
  __device__ __forceinline__ void load(const Activations& tensor, Stretch (&stretches)[kVectors]) const {
    const T* source = line(tensor);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      stretches[v].for_each_packet([&](auto& packet, int offset, int) {
        const bool exists = token(v) + max(offset, 0) < length && (v > 0 || offset >= 0 || first > 0);
        packet.load_if(exists, source + token(v) + offset);
      });
    }
  }
};

template <class T>
__device__ __forceinline__ void forward(const Params& p) {
  const Worker worker(p);
  if (worker.channel >= p.filter.channels) return;
  ptx::wait_for_prior_grid();
  const Share<T, kForwardVectors> share(p, worker, worker.part);
  ForwardInput<T, kTaps> inputs[kForwardVectors];
  share.load(p.x, inputs);
  const auto filter = load_filter<kTaps>(p.filter, worker.channel);
  const auto taps_of = [&](int) { return Taps<kTaps>::of_width(p.filter.width); };
  T* target = share.line(p.out);

#pragma unroll
  for (int v = 0; v < kForwardVectors; ++v) {
    if (share.token(v) >= share.length) break;
    auto x = inputs[v].floats();
    if (v == 0 && share.first == 0) prepend_state<T, kTaps>(p, share.item, share.channel, 0, x.data());
    float out[kTokens<T>];
    convolve(filter, p.filter.silu, x.data(), taps_of, out);
    Packet<T, kTokens<T>>::rounded(out).store_if(true, target + share.token(v));
  }
}

template <class T>
__device__ __forceinline__ void backward(const Params& p) {
  const Worker worker(p);
  if (worker.channel >= p.filter.channels) return;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const auto taps_of = [&](int) { return Taps<kTaps>::of_width(p.filter.width); };
  Filter<kTaps> sums{};

#pragma unroll 1
  for (uint32_t span = worker.part; span < p.spans.count; span += p.parts.value) {
    const Share<T, kBackwardVectors> share(p, worker, span);
    BackwardInput<T, kTaps> inputs[kBackwardVectors];
    Upstream<T, kTaps> upstreams[kBackwardVectors];
    share.load(p.x, inputs);
    share.load(p.dout, upstreams);
    const auto filter = load_filter<kTaps>(p.filter, worker.channel);  // here, so that it does not hold up the loads
    T* target = share.line(p.out);

#pragma unroll
    for (int v = 0; v < kBackwardVectors; ++v) {
      if (share.token(v) >= share.length) break;
      auto x = inputs[v].floats();
      if (v == 0 && share.first == 0) prepend_state<T, kTaps>(p, share.item, share.channel, 0, x.data());
      float dx[kTokens<T>] = {};
      differentiate(filter, p.filter.silu, x.data(), upstreams[v].floats().data(), taps_of, dx, sums);
      Packet<T, kTokens<T>>::rounded(dx).store_if(true, target + share.token(v));
    }
  }
  write_sums(p, worker, sums);
}

}  // namespace

#define SF_KERNELS(T, dtype)                                                        \
  SF_CONV_KERNEL(forward_channel_first_aligned_##dtype##_w4, Params, 8, forward<T>) \
  SF_CONV_KERNEL(backward_channel_first_aligned_##dtype##_w4, Params, 4, backward<T>)
SF_KERNELS(float, f32)
SF_KERNELS(Float16, f16)
SF_KERNELS(BFloat16, bf16)

}  // namespace sf::cuda::conv
