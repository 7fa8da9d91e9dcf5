// Lets the pieces of a sequence run side by side: works out what each adds to the state at its end (for the forward
// pass) or to the gradient of the state at its start (for the backward pass). Either is a sum over its steps of
//
//     exp(A * the time between the step and that edge) * B dt u        or ... * C dy
//
// so no scan is needed. The chunks go from that edge inwards.
#include "cuda/selective_scan/block.cuh"

namespace sf::cuda::scan {
namespace {

template <class T>
class Summary {
 public:
  using Shared = ForwardShared<sizeof(T), 1>;
  static constexpr int kSteps = Shared::kSteps;
  static constexpr int kRun = kSteps / kSegments;

  __device__ __forceinline__ Summary(const SummaryParams& p, void* memory)
      : p_(p),
        shared_(*static_cast<Shared*>(memory)),
        sums_(reinterpret_cast<float*>(&shared_ + 1)),
        task_(shared_.task) {}

  __device__ __forceinline__ void run() {
    open_task<T, Direction::kLater>(p_, shared_, blockIdx.x / p_.group_tiles, blockIdx.x % p_.group_tiles);
    if (task_.sequence == p_.sequences || task_.piece == (p_.for_backward ? 0 : p_.pieces - 1)) return;

    stage_states<float>(sums_, {}, 0, task_, 0, p_.state);
    bias_ = per_channel(p_.delta_bias, task_, lane_);
    const int64_t chunks = ceil_div(task_.steps, kSteps);
#pragma unroll 1
    for (int64_t done = 0; done < chunks; ++done) {
      const int64_t first = kSteps * (p_.for_backward ? done : chunks - 1 - done);
      const int left = min(task_.steps - first, int64_t{2 * kSteps});
      const Next next =
          p_.for_backward ? Next{kSteps, min(left - kSteps, kSteps)} : Next{-kSteps, first > 0 ? kSteps : 0};
      run_chunk({.first = first, .steps = min(left, kSteps), .next = next});
    }
    ptx::wait_for_copies();  // an empty piece has yet to; each thread stores the sums that it cleared
    const int64_t index = piece_index(p_, task_, task_.piece);
    store_states<float>(sums_, p_.summaries, index, task_, p_.state);
    if (lane_.segment == 0 && lane_.channel < task_.channels) {
      *p_.durations.at(index, task_.first_channel + lane_.channel, 0) = elapsed_;
    }
  }

 private:
  __device__ __forceinline__ void run_chunk(const Stretch& chunk) {
    stage_tokens<T, float>(shared_, lane_, chunk);

    Floats<kRun> time, input;
#pragma unroll 1
    for (int first = 0; first < p_.state; first += Pass<float>::kStates) {
      const Pass<float> pass(p_, first);
      stage_states<float>(&shared_.A[0][0][0], p_.A, 0, task_, first, pass.states);
      stage_couplings<T>(shared_, lane_, chunk, pass);
      ptx::wait_for_copies();
      __syncthreads();
      if (first == 0) begin_segment(time, input, chunk);
#pragma unroll 2
      for (int n = 0; n < pass.states; ++n) {
        const float A = shared_.A[n][lane_.channel][0];
        const auto coupling = read_coupling<false>(shared_, p_, 1, lane_, pass, n);
        float added = 0;
#pragma unroll
        for (int t = 0; t < kRun; ++t) added = fmaf(decay(time[t], A), input[t] * coupling[t], added);
        added = sum_segments(added);
        if (lane_.segment == 0) sums_[(first + n) * kTileChannels + lane_.channel] += added;
      }
      __syncthreads();
    }
  }

  __device__ __forceinline__ void begin_segment(Floats<kRun>& time, Floats<kRun>& input, const Stretch& chunk) {
    const auto read = [&](View view) { return read_segment<T>(shared_.tokens[view], lane_.channel, lane_.segment); };
    const Floats<kRun> dt = time_steps<T>(p_, read(kDelta), bias_, chunk.steps - lane_.segment * kRun);
    const float span = sum(dt);
    input = read(kU);
    if (p_.views[kZ].present) gate(input, read(kZ));
    if (p_.for_backward) {
      float so_far = time_before<Direction::kLater>(span);
#pragma unroll
      for (int t = 0; t < kRun; ++t) time[t] = elapsed_ + (so_far += dt[t]);
    } else {
      float so_far = time_before<Direction::kEarlier>(span);
#pragma unroll
      for (int t = kRun - 1; t >= 0; so_far += dt[t--]) time[t] = elapsed_ + so_far, input[t] *= dt[t];
    }
    elapsed_ += sum_segments(span);
  }

  // The spans of the segments that come before this lane's, going that way.
  template <Direction kTowards>
  __device__ __forceinline__ float time_before(float span) const {
    const float scanned = scan_segments<kTowards>(1.0F, span);
    return lane_.segment == (kTowards == Direction::kLater ? 0 : kSegments - 1) ? 0.0F : scanned;
  }

  const SummaryParams& p_;
  Shared& shared_;
  float* sums_;  // (state, channel)
  const Task& task_;
  const Lane lane_;
  float bias_;
  float elapsed_ = 0;  // in the chunks so far
};

}  // namespace
}  // namespace sf::cuda::scan

SF_SCAN_KERNELS(sf_selective_scan_summary, Summary, SummaryParams)
