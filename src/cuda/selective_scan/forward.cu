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
  static constexpr int kStoringWarp = kOutOrDout;

  __device__ __forceinline__ Forward(const ForwardParams& p, void* memory)
      : p_(p),
        shared_(*static_cast<Shared*>(memory)),
        tables_(reinterpret_cast<float*>(&shared_ + 1)),
        task_(shared_.task) {}

  __device__ __forceinline__ void run() {
    open_task<T, Direction::kLater>(p_, shared_, blockIdx.x / p_.group_tiles, blockIdx.x % p_.group_tiles);
    if (task_.sequence == p_.sequences) return write_zeros<T>(shared_.windows[kOutOrDout], task_);

    enter_piece<Direction::kLater, Value>(tables_, p_.initial_state, p_, task_);
    if (task_.piece > 0 && task_.steps > 0) {
      ptx::wait_for_copies();
      store_states<Value>(tables_, p_.checkpoints, slot_of<Shared::kCheckpointSteps>(task_, 0), task_, p_.state);
    }
    D_ = per_channel(p_.D, task_, lane_);
    bias_ = per_channel(p_.delta_bias, task_, lane_);
#pragma unroll 1
    for (int64_t first = 0; first < task_.steps; first += kSteps) {
      const int left = min(task_.steps - first, int64_t{2 * kSteps});
      run_chunk({.first = first, .steps = min(left, kSteps), .next = {kSteps, max(left - kSteps, 0)}});
    }
    leave_piece<Direction::kLater, Value>(tables_, p_.final_state, p_, task_);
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
    Decays<Value, kRun> decays;
    Value carry;  // from the chunk before; zero but in the first segment
    Value b[kRun];
    Value local;  // what leaves the segment if only the carry enters
  };

  __device__ __forceinline__ void run_chunk(const Stretch& chunk) {
    if (lane_.warp != kStoringWarp) stage_tokens<T, Value>(shared_, lane_, chunk);

    Segment s;
#pragma unroll 1
    for (int first = 0; first < p_.state; first += Pass<Value>::kStates) {
      const Pass<Value> pass(p_, first);
      if (first > 0) __syncthreads();
      if (chunk.first == 0 || pass.states < p_.state)
        stage_states<Value>(&shared_.A[0][0][0], p_.A, 0, task_, first, pass.states);
      stage_couplings<T>(shared_, lane_, chunk, pass);
      ptx::wait_for_copies();
      __syncthreads();
      if (first == 0) begin_segment(s, chunk);
      choose_form(p_, pass, [&]<bool kAnyForm>() { scan_states<kAnyForm>(s, pass); });
    }
    end_segment(s);
    __syncthreads();
    if (lane_.warp == kStoringWarp) {
      store_tile<T, kParts == 1>(shared_.tokens[kOutOrDout],
                                 Patch(shared_.windows[kOutOrDout], 0, chunk.first, task_.channels, chunk.steps));
    }
#pragma unroll
    for (int table = 0; table < Shared::kStateTables; ++table) {
      const int step = kSteps - table * Shared::kCheckpointSteps;
      if (p_.checkpoints.data != nullptr && step < chunk.steps + chunk.next.steps) {
        store_states<Value>(tables_ + table * table_floats(p_.state, kParts), p_.checkpoints,
                            slot_of<Shared::kCheckpointSteps>(task_, chunk.first + step), task_, p_.state);
      }
    }
  }

  __device__ __forceinline__ Floats<kRun> read(View view) const {
    return read_segment<T>(shared_.tokens[view], lane_.channel, lane_.segment);
  }

  __device__ __forceinline__ void begin_segment(Segment& s, const Stretch& chunk) const {
    s.dt = time_steps<T>(p_, read(kDelta), bias_, chunk.steps - lane_.segment * kRun);
    s.span = sum(s.dt);
    const Floats<kRun> u = read(kU);
#pragma unroll
    for (int t = 0; t < kRun; ++t) s.input[t] = s.dt[t] * u[t], s.y[t] = D_ * u[t];
  }

  template <bool kAnyForm>
  __device__ __forceinline__ void scan_states(Segment& s, const Pass<Value>& pass) {
    // A lane whose segment begins at a checkpoint looks after that checkpoint's table.
    constexpr int kTableSegments = Shared::kCheckpointSteps / kRun;
    const bool has_table = lane_.segment % kTableSegments == 0;
    float* table = tables_ + lane_.segment / kTableSegments * table_floats(p_.state, kParts) +
                   (pass.first * kTileChannels + lane_.channel) * kParts;

    const auto prepare = [&](int n) {
      Prepared next{.decays = {read_value<Value>(shared_.A[n][lane_.channel]), s.dt, s.span}};
      next.carry = lane_.segment == 0 ? read_value<Value>(table + n * kTileChannels * kParts) : Value{};
      const auto B = read_coupling<kAnyForm>(shared_, p_, 0, lane_, pass, n);
      next.local = next.carry;
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        next.b[t] = s.input[t] * B[t];
        next.local = multiply_add(next.decays.each[t], next.local, next.b[t]);
      }
      return next;
    };
    const auto finish = [&](const Prepared& state, int n) {
      const auto C = read_coupling<kAnyForm>(shared_, p_, 1, lane_, pass, n);
      const Value scanned = scan_segments<Direction::kLater>(state.decays.product, state.local);
      Value h = lane_.segment == 0 ? state.carry : scanned;
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        h = multiply_add(state.decays.each[t], h, state.b[t]);
        s.y[t] = add_real_part(float{kParts} * C[t], h, s.y[t]);
      }
      if (has_table) write_value(scanned, table + n * kTileChannels * kParts);
    };

    if constexpr (kAnyForm) {
#pragma unroll 1
      for (int n = 0; n < pass.states; ++n) finish(prepare(n), n);
    } else {
      // One state's exponentials fill the waits of the scan of the one before.
      Prepared even = prepare(0);
#pragma unroll 1
      for (int n = 0; n < pass.kStates - 2; n += 2) {
        const Prepared odd = prepare(n + 1);
        finish(even, n);
        even = prepare(n + 2);
        finish(odd, n + 1);
      }
      const Prepared last = prepare(pass.kStates - 1);
      finish(even, pass.kStates - 2);
      finish(last, pass.kStates - 1);
    }
  }

  __device__ __forceinline__ void end_segment(Segment& s) {
    if (p_.views[kZ].present) gate(s.y, read(kZ));
    write_segment<T>(shared_.tokens[kOutOrDout], lane_.channel, lane_.segment, s.y);
  }

  const ForwardParams& p_;
  Shared& shared_;
  float* tables_;  // each (state, channel); the first carries the state from chunk to chunk
  const Task& task_;
  const Lane lane_;
  float D_, bias_;
};

template <class T>
using ComplexForward = Forward<T, Complex>;

}  // namespace
}  // namespace sf::cuda::scan

SF_SCAN_KERNELS(sf_selective_scan_forward, Forward, ForwardParams)
SF_SCAN_KERNELS(sf_selective_scan_forward_complex, ComplexForward, ForwardParams)
