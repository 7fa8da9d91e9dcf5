// The selective scan's forward pass.
//
// For each state, a lane works out the decays of its segment and what the segment adds, the channel's lanes scan
// those, and each replays its segment from the state that enters it. Every exponential is taken once.
#include "cuda/selective_scan/block.cuh"

namespace sf::cuda::scan {
namespace {

template <class T, class Value = float>
class Forward {
 public:
  using Shared = ForwardShared<sizeof(T), kPartsOf<Value>>;
  static constexpr int kParts = kPartsOf<Value>;
  static constexpr int kSteps = Shared::kSteps;
  static constexpr int kRun = kSteps / kSegments;
  static constexpr Direction kTowards = Direction::kLater;
  using Round = scan::Round<kSteps>;

  __device__ __forceinline__ Forward(const ForwardParams& p, void* memory)
      : p_(p), shared_(*static_cast<Shared*>(memory)), task_(shared_.task), stage_(shared_) {}

  __device__ __forceinline__ void run() {
    open_task<T, kTowards>(p_, shared_, blockIdx.x / p_.shares, blockIdx.x % p_.shares);
    if (task_.sequence == p_.sequences) return write_zeros<T>(shared_.windows[kOutOrDout], task_);

    Round round(task_, kTowards);
    stage_.template request_tokens<kU, kDelta>(round);
    stage_.request_couplings(round, {p_, 0});
    const auto channels = [&](int first) { return channel_of(first); };
    enter_piece<kTowards>(channels, p_.initial_state, p_, task_, [&](const auto& channel) { enter(channel); });
#pragma unroll 1
    for (; round.exists(); round = round.next()) run_round(round);
    leave_piece<kTowards>(channels, p_.final_state, p_, task_);
  }

 private:
  // What a lane holds of its segment while the states go by.
  struct Segment {
    Floats<kRun> dt;
    float span;          // the sum of dt
    Floats<kRun> input;  // dt u
    Floats<kRun> y;
  };

  // A state whose segment is ready for the scan.
  struct Prepared {
    std::array<Value, kRun> a, b;
    Value whole;  // the product of a
    Value carry;  // from the chunk before; zero but in the first segment
    Value local;  // what leaves the segment if only the carry enters
  };

  __device__ __forceinline__ Channel<Value> channel_of(int first) const {
    return {task_, first, reinterpret_cast<float*>(&shared_ + 1), channel_rows(p_.state, kParts, Shared::kStateTables)};
  }

  __device__ __forceinline__ void enter(const Channel<Value>& channel) const {
    channel.request(channel.column, p_.A, 0, 0, Pass<Value>(p_, 0).states);
    if (task_.piece > 0 && task_.steps > 0) {
      ptx::wait_for_copies();
      channel.store(channel.states(), p_.checkpoints, slot_of<Shared::kCheckpointSteps>(task_, 0), p_.state);
    }
  }

  __device__ __forceinline__ void run_round(const Round& round) {
    stage_.load_whole(kOutOrDout, round);
    Segment s;
#pragma unroll 1
    for (int first = 0; first < p_.state; first += Pass<Value>::kStates) {
      const Pass<Value> pass(p_, first);
      stage_.complete(round, pass);
      const Column column{held(channel_of(round.channel()).column.data)};
      if (first == 0) {
        stage_.settle_tokens(kU, kDelta, round);
        const Lane lane;
        const auto u = stage_.read(kU, lane), delta = stage_.read(kDelta, lane);
        __syncwarp();
        stage_.template request_tokens<kZ>(round);
        if (const Round next = round.next(); next.exists()) stage_.template request_tokens<kU, kDelta>(next);
        begin_segment(s, u.floats(), delta.floats(), column, round);
      }
      if (pass.is_plain(p_) && pass.states % 2 == 0) {
        scan_states<false>(s, column, round, pass);
      } else {
        scan_states<true>(s, column, round, pass);
      }
      ptx::wait_for_copies();
      __syncwarp();
      if (round.is_last_tile()) request_after(round, pass);
    }
    stage_.settle_tokens(kZ, kZ, round);
    const Lane lane;
    if (p_.views[kZ].present) gate(s.y, stage_.read(kZ, lane).floats());
    stage_.write(kOutOrDout, round, lane, s.y);
    if (p_.checkpoints.data != nullptr) store_checkpoints(round);
    if (round.has_whole_tokens()) {
      __syncthreads();
      if (stage_.warp() == kOutOrDout) stage_.store_whole(kOutOrDout, round);
    }
  }

  // Requests B, C and, if it changes, A for the pass after this one.
  __device__ __forceinline__ void request_after(Round round, const Pass<Value>& pass) const {
    if (pass.is_last(p_)) round = round.next();
    if (!round.exists()) return;
    const Pass<Value> next = pass.next(p_);
    __syncthreads();
    stage_.request_couplings(round, next);
    if (pass.states < p_.state) {
      const Channel<Value> channel = channel_of(0);
      channel.request(channel.column, p_.A, 0, next.first, next.states);
    }
  }

  __device__ __forceinline__ void begin_segment(Segment& s, const Floats<kRun>& u, const Floats<kRun>& delta,
                                                Column column, const Round& round) const {
    const float D = column[kDRow];
    s.dt = time_steps<T>(p_, delta, column[kBiasRow], round.steps() - segment_ * kRun);
    s.span = sum(s.dt);
#pragma unroll
    for (int t = 0; t < kRun; ++t) s.input[t] = s.dt[t] * u[t], s.y[t] = D * u[t];
  }

  template <bool kAnyForm>
  __device__ __forceinline__ void scan_states(Segment& s, Column column, const Round& round, const Pass<Value>& pass) {
    // A lane whose segment begins at a checkpoint looks after that checkpoint's table.
    constexpr int kTableSegments = Shared::kCheckpointSteps / kRun;
    const bool has_table = segment_ % kTableSegments == 0;
    const Column table = column.from(kStateRows + (segment_ / kTableSegments * p_.state + pass.first) * kParts);

    const auto prepare = [&](int n) {
      const Value A = column.read<Value>(n);
      const auto B = stage_.template coupling<kAnyForm>(p_, 0, round, pass, n);
      Prepared state{.carry = segment_ == 0 ? table.read<Value>(n) : Value{}};
      state.local = state.carry;
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        state.a[t] = decay(s.dt[t], A);
        state.b[t] = s.input[t] * B[t];
        state.local = multiply_add(state.a[t], state.local, state.b[t]);
      }
      state.whole = whole_decay(A, state.a, s.span);
      return state;
    };
    const auto finish = [&](const Prepared& state, int n) {
      const auto C = stage_.template coupling<kAnyForm>(p_, 1, round, pass, n);
      const Value scanned = scan_segments(state.whole, state.local);
      if (has_table) table.write(n, scanned);
      Value h = segment_ == 0 ? state.carry : scanned;
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        h = multiply_add(state.a[t], h, state.b[t]);
        s.y[t] = add_real_part(float{kParts} * C[t], h, s.y[t]);
      }
    };

    if constexpr (kAnyForm) {
#pragma unroll 1
      for (int n = 0; n < pass.states; ++n) finish(prepare(n), n);
    } else {
      // One state's exponentials fill the waits of the scan of the one before.
      Prepared even = prepare(0);
      int n = 1;
#pragma unroll 1
      for (; n < pass.states - 1; n += 2) {
        const Prepared odd = prepare(n);
        finish(even, n - 1);
        even = prepare(n + 1);
        finish(odd, n);
      }
      const Prepared last = prepare(n);
      finish(even, n - 1);
      finish(last, n);
    }
  }

  __device__ __forceinline__ void store_checkpoints(const Round& round) const {
    const Channel<Value> channel = channel_of(round.channel());
#pragma unroll
    for (int table = 0; table < Shared::kStateTables; ++table) {
      const int steps = kSteps - table * Shared::kCheckpointSteps;
      if (round.is_last_chunk() && steps >= round.steps()) continue;
      channel.store(channel.states().from(table * p_.state * kParts), p_.checkpoints,
                    slot_of<Shared::kCheckpointSteps>(task_, round.first() + steps), p_.state);
    }
  }

  const ForwardParams& p_;
  Shared& shared_;
  const Task& task_;
  const Stage<T, Value, Shared> stage_;
  const int segment_ = held(Lane().segment);
};

template <class T>
using ComplexForward = Forward<T, Complex>;

}  // namespace
}  // namespace sf::cuda::scan

SF_SCAN_KERNELS(sf_selective_scan_forward, Forward, ForwardParams)
SF_SCAN_KERNELS(sf_selective_scan_forward_complex, ComplexForward, ForwardParams)
