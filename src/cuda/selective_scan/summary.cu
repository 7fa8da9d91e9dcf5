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

  using Round = scan::Round<kSteps>;

  __device__ __forceinline__ Summary(const SummaryParams& p, void* memory)
      : p_(p), shared_(*static_cast<Shared*>(memory)), task_(shared_.task), stage_(shared_) {}

  // Pieces that run side by side have one tile to a block.
  __device__ __forceinline__ void run() {
    open_task<T, Direction::kLater>(p_, shared_, blockIdx.x / p_.shares, blockIdx.x % p_.shares);
    if (task_.sequence == p_.sequences || task_.piece == (p_.for_backward ? 0 : p_.pieces - 1)) return;

    const Channel<float> channel(task_, 0, reinterpret_cast<float*>(&shared_ + 1), channel_rows(p_.state, 1, 1));
    Round round(task_, p_.for_backward ? Direction::kLater : Direction::kEarlier);
    channel.request_scalars(p_);
    channel.request(channel.states(), {}, 0, 0, p_.state);
    request_tokens(round);
#pragma unroll 1
    for (; round.exists(); round = round.next()) run_round(channel, round);

    const int64_t index = piece_index(p_, task_, task_.piece);
    channel.store(channel.states(), p_.summaries, index, p_.state);
    if (channel.segment == 0 && channel.exists) *p_.durations.at(index, channel.index, 0) = elapsed_;
  }

 private:
  __device__ __forceinline__ void request_tokens(const Round& round) const {
    if (round.exists()) stage_.template request_tokens<kU, kZ>(round);
  }

  __device__ __forceinline__ void run_round(const Channel<float>& channel, const Round& round) {
    stage_.load_whole(kOutOrDout, round);
    Floats<kRun> time, input;
#pragma unroll 1
    for (int first = 0; first < p_.state; first += Pass<float>::kStates) {
      const Pass<float> pass(p_, first);
      channel.request(channel.column, p_.A, 0, first, pass.states);
      stage_.request_couplings(round, pass);
      stage_.complete(round, pass);
      if (first == 0) {
        stage_.settle_tokens(kU, kZ, round);
        begin_segment(time, input, channel.column[kBiasRow], round);
        __syncwarp();
        request_tokens(round.next());
      }
#pragma unroll 2
      for (int n = 0; n < pass.states; ++n) {
        const float A = channel.column[n];
        const auto coupling = stage_.varying(1, n);
        float added = 0;
#pragma unroll
        for (int t = 0; t < kRun; ++t) added = fmaf(decay(time[t], A), input[t] * coupling[t], added);
        added = sum_segments(added);
        if (lane_.segment == 0) channel.states()[first + n] += added;
      }
      __syncthreads();
    }
  }

  __device__ __forceinline__ void begin_segment(Floats<kRun>& time, Floats<kRun>& input, float bias,
                                                const Round& round) {
    const auto read = [&](View view) { return stage_.read(view, lane_).floats(); };
    const Floats<kRun> dt = time_steps<T>(p_, read(kDelta), bias, round.steps() - lane_.segment * kRun);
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
    float before = 0;
#pragma unroll
    for (int lanes = kWarpChannels; lanes < 32; lanes *= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, span, lanes);
      if (((threadIdx.x & lanes) != 0) == (kTowards == Direction::kLater)) before += other;
      span += other;
    }
    return before;
  }

  const SummaryParams& p_;
  Shared& shared_;
  const Task& task_;
  const Lane lane_;
  const Stage<T, float, Shared> stage_;
  float elapsed_ = 0;  // in the chunks so far
};

}  // namespace
}  // namespace sf::cuda::scan

SF_SCAN_KERNELS(sf_selective_scan_summary, Summary, SummaryParams)
