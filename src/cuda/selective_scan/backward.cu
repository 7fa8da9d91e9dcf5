// The selective scan's backward pass, from the last chunk to the first.
//
// For each state, a lane rebuilds h from the chunk's checkpoint as the forward pass does, and with the same decays
// scans the gradient g of h the other way. Sums over states then stay in the lane, and sums over steps nearly so.
// Sums over channels are in relay.cuh.
#include "cuda/selective_scan/relay.cuh"

namespace sf::cuda::scan {
namespace {

template <class T, class Value = float>
class Backward {
 public:
  using Shared = BackwardShared<sizeof(T), kPartsOf<Value>>;
  static constexpr int kParts = kPartsOf<Value>;
  static constexpr int kSteps = Shared::kSteps;
  static constexpr int kRun = kSteps / kSegments;
  static constexpr Direction kTowards = Direction::kEarlier;
  using Round = scan::Round<kSteps>;

  __device__ __forceinline__ Backward(const BackwardParams& p, void* memory)
      : p_(p), shared_(*static_cast<Shared*>(memory)), task_(shared_.task), stage_(shared_), sums_(p, shared_) {}

  __device__ __forceinline__ void run() {
    const Link link(p_.relay);
    const uint32_t share = link.chain * p_.relay.links + link.index;
    if (share >= p_.shares) return;
    open_task<T, kTowards>(p_, shared_, link.strip, share);
    if (task_.sequence == p_.sequences) {
#pragma unroll 1
      for (int view = kGradients; view < kBackwardViews; ++view) write_zeros<T>(shared_.windows[view], task_);
      return;
    }
    sums_.join(link);

    Round round(task_, kTowards);
    request(round, {p_, 0});
    const auto channels = [&](int first) { return channel_of(first); };
    enter_piece<kTowards>(channels, p_.dfinal_state, p_, task_, [&](const auto& channel) {
      if (p_.state <= Pass<Value>::kStates) channel.request(channel.column, p_.A, 0, 0, p_.state);
    });
#pragma unroll 1
    for (; round.exists(); round = round.next()) run_round(round);
    leave_piece<kTowards>(channels, p_.dinitial_state, p_, task_);
  }

 private:
  // What a lane holds of its segment while the states go by.
  struct Segment {
    Floats<kRun> dt;
    float span;                   // the sum of dt
    Floats<kLevels> to_seam;      // that of the segments between this one and each seam
    Floats<kRun> input;           // dt u
    Floats<kRun> dy;              // the gradient before the gate
    Floats<kRun> y, dinput, ddt;  // sums over the states; ddt is the part that comes through the decays
  };

  using Values = std::array<Value, kRun>;

  // A state that has been scanned across the segments.
  struct Prepared {
    int n;
    Value A;
    Values a, b, C;
    Ends<Value> entering;
  };

  struct Inputs {
    Chunk<T, kRun> u, delta, z, dout;
  };

  __device__ __forceinline__ float& lane_sum(int total, int row) const {
    const float* sums = (&shared_.dA)[total][0];
    if (Shared::kSumsFitTiles && total != kTotalA) {
      sums = reinterpret_cast<const float*>(&shared_.couplings[2 * (total - kTotalB)]);
    }
    return in_lane_sums_[static_cast<int>(sums - shared_.dA[0]) + row * int{std::extent_v<LaneSums, 1>}];
  }

  __device__ __forceinline__ Channel<Value> channel_of(int first) const {
    float* rows = (&shared_.dA)[1 + Shared::extra_sums(p_.has_constant)][0];
    return {task_, first, rows, channel_rows(p_.state, kParts, Shared::kStateTables)};
  }

  __device__ __forceinline__ Column starts() const {
    const Lane lane;
    return {&shared_.starts[lane.warp][0][lane.channel % kWarpChannels]};
  }

  // Starts copying whatever this pass needs that the one before did not.
  __device__ __forceinline__ void request(const Round& round, const Pass<Value>& pass) const {
    if (pass.first == 0) stage_.template request_tokens<kU, kOutOrDout>(round);
    if (round.is_first_tile()) stage_.request_couplings(round, pass);
    const Channel<Value> channel = channel_of(round.channel());
    if (pass.states < p_.state) channel.request(channel.column, p_.A, 0, pass.first, pass.states);
    if (round.is_first_chunk() && (task_.piece == 0 || round.steps() == 0)) {
      channel.request(starts(), p_.initial_state, task_.sequence, pass.first, pass.states);
    } else {
      channel.request(starts(), p_.checkpoints, slot_of<kSteps>(task_, round.first()), pass.first, pass.states);
    }
  }

  __device__ __forceinline__ Inputs read_inputs() const {
    const Lane lane;
    return {stage_.read(kU, lane), stage_.read(kDelta, lane), stage_.read(kZ, lane), stage_.read(kOutOrDout, lane)};
  }

  __device__ __forceinline__ void run_round(const Round& round) {
    stage_.load_whole(kWarps, round);
    Segment s;
#pragma unroll 1
    for (int first = 0;; first += Pass<Value>::kStates) {
      const Pass<Value> pass(p_, first);
      if (round.is_first_tile()) sums_.clear();
      stage_.complete(round, pass);
      const Column column{held(channel_of(round.channel()).column.data)};
      if (first == 0) {
        stage_.settle_tokens(kU, kOutOrDout, round);
        begin_segment(s, read_inputs(), column, round);
      }
      if (pass.is_plain(p_) && pass.states % (2 * kWarps) == 0) {
        scan_states<false>(s, column, round, pass);
      } else {
        scan_states<true>(s, column, round, pass);
      }

      // The latency of each read from global memory hides behind the work that follows it here.
      const bool relays = round.is_last_tile(), ends = pass.is_last(p_);
      const uint32_t seen = relays ? sums_.peek() : 0;
      const Inputs inputs = read_inputs();
      __syncthreads();
      if (const Round next = ends ? round.next() : round; next.exists()) request(next, pass.next(p_));
      add_lane_sums(round, pass);
      const auto before = sums_.fetch(round, pass, seen);
      if (!ends) {
        sums_.relay(before, round, pass);
        continue;
      }
      end_segment(s, inputs, round);
      if (relays) {
        sums_.relay(before, round, pass);
      } else if (round.has_whole_tokens()) {
        __syncthreads();
      }
      break;
    }
    if (round.has_whole_tokens()) stage_.store_whole(kGradients + stage_.warp(), round);
  }

  __device__ __forceinline__ void begin_segment(Segment& s, const Inputs& inputs, Column column, const Round& round) {
    const float D = column[kDRow];
    s.dt = time_steps<T>(p_, inputs.delta.floats(), column[kBiasRow], round.steps() - seams_.segment() * kRun);
    s.span = sum(s.dt);
    s.to_seam = to_seams(s.span, 0.0F, [](float a, float b) { return a + b; });
    s.dy = inputs.dout.floats();
    if (p_.views[kZ].present) gate(s.dy, inputs.z.floats());
    const Floats<kRun> u = inputs.u.floats();
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      s.input[t] = s.dt[t] * u[t];
      s.y[t] = D * u[t];
      s.dinput[t] = s.ddt[t] = 0;
    }
  }

  // The warps take the pass's quarters in rotation, so that each has a quarter of the block's sums to itself. The
  // barrier after the last is the caller's.
  template <bool kAnyForm>
  __device__ __forceinline__ void scan_states(Segment& s, Column column, const Round& round, const Pass<Value>& pass) {
    const Column carry = column.from(kStateRows + pass.first * kParts);
    const Column edge{held((seams_.segment() == 0 ? starts() : carry).data)};
    const auto coupling = [&](int which, int n) {
      return stage_.template coupling<kAnyForm>(p_, which, round, pass, n);
    };
    const auto prepare_state = [&](int n) {
      return prepare(s, n, column.read<Value>(n), edge.read<Value>(n), coupling(0, n), coupling(1, n));
    };
    const auto finish_state = [&](const Prepared& state) { finish<kAnyForm>(s, state, carry, coupling(0, state.n)); };

    const int quarter = ceil_div(pass.states, kWarps);
    if constexpr (kAnyForm || kSteps == kShortChunk) {
#pragma unroll 1
      for (unsigned turn = 0; turn < kWarps; ++turn) {
        const int begin = (stage_.warp() + turn) % kWarps * quarter;
        if (turn > 0) __syncthreads();
#pragma unroll 1
        for (int n = begin; n < min(begin + quarter, pass.states); ++n) finish_state(prepare_state(n));
      }
    } else {
      // Each prepare, which is mostly waits, shares a stretch of straight code with the finish before it, whose
      // arithmetic fills them. A quarter is one or two pairs of states.
      int n = stage_.warp() * quarter;
      Prepared even = prepare_state(n), odd;
#pragma unroll 1
      for (int left = pass.states;;) {
        odd = prepare_state(n + 1);
        finish_state(even);
        if ((left -= 2) == 0) break;
        n = n + 2 == pass.states ? 0 : n + 2;
        even = prepare_state(n);
        finish_state(odd);
        if ((left & (quarter - 1)) == 0) __syncthreads();
      }
      finish_state(odd);
    }
  }

  __device__ __forceinline__ Prepared prepare(const Segment& s, int n, Value A, Value at_edge, const Values& B,
                                              const Values& C) const {
    Prepared state{.n = n, .A = A, .C = C};
    Ends<Value> added;
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      state.a[t] = decay(s.dt[t], state.A);
      state.b[t] = s.input[t] * B[t];
      added.state = t == 0 ? state.b[t] : multiply_add(state.a[t], added.state, state.b[t]);
    }
#pragma unroll
    for (int t = kRun - 1; t >= 0; --t) {
      const Value g =
          t == kRun - 1 ? dy(s, t) * conjugate(C[t]) : multiply_add(dy(s, t), conjugate(C[t]), added.gradient);
      added.gradient = conjugate(state.a[t]) * g;
    }

    const Value whole = whole_decay(A, state.a, s.span);
    std::array<Value, kLevels> to_seam;
    if constexpr (std::same_as<Value, float>) {
#pragma unroll
      for (int level = 1; level < kLevels; ++level) to_seam[level] = decay(s.to_seam[level], A);
    } else {
      to_seam = to_seams(whole, Value{1, 0}, [](Value a, Value b) { return a * b; });
    }
    const Ends<Value> carried{.state = seams_.segment() == 0 ? at_edge : Value{},
                              .gradient = seams_.segment() == kSegments - 1 ? at_edge : Value{}};
    state.entering = seams_.scan(carried, added, whole, to_seam);
    return state;
  }

  static __device__ __forceinline__ float dy(const Segment& s, int t) { return float{kParts} * s.dy[t]; }

  // B is read a second time, which costs less than the registers to keep it.
  template <bool kAnyForm>
  __device__ __forceinline__ void finish(Segment& s, const Prepared& state, Column carry, const Values& B) {
    const int n = state.n;
    // These are read early, because the compiler cannot lift a read of shared memory above the writes that follow.
    float4 sums[kParts][kRun / kSumSteps];
#pragma unroll
    for (int i = 0; i < kParts * kRun / kSumSteps; ++i) {
      sums[i % kParts][i / kParts] = sums_.at(n * kParts + i % kParts, i / kParts);
    }

    // h[t] is the state before step t, and `back` the gradient of the state before the steps done so far.
    Value h[kRun + 1] = {state.entering.state};
    Value back = state.entering.gradient;
    Values dB, dC;
    Value dA{};
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      h[t + 1] = multiply_add(state.a[t], h[t], state.b[t]);
      s.y[t] = add_real_part(float{kParts} * state.C[t], h[t + 1], s.y[t]);
      dC[t] = dy(s, t) * conjugate(h[t + 1]);
    }
#pragma unroll
    for (int t = kRun - 1; t >= 0; --t) {
      const Value g = multiply_add(dy(s, t), conjugate(state.C[t]), back);
      back = conjugate(state.a[t]) * g;
      const Value dexponent = back * conjugate(h[t]);
      dA = multiply_add(s.dt[t], dexponent, dA);
      s.ddt[t] = add_real_part(conjugate(state.A), dexponent, s.ddt[t]);
      s.dinput[t] = add_real_part(conjugate(B[t]), g, s.dinput[t]);
      dB[t] = s.input[t] * g;
    }

    write_lane_sum(kTotalA, n, dA);
    if (kAnyForm && p_.constant_B.data != nullptr) write_lane_sum(kTotalB, n, sum(dB));
    if (kAnyForm && p_.constant_C.data != nullptr) write_lane_sum(kTotalC, n, sum(dC));
    __syncwarp();  // the channel's other lanes have read the carry
    if (seams_.segment() == 0) carry.write(n, back);
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
#pragma unroll
      for (int slice = kRun / kSumSteps - 1; slice >= 0; --slice) {
        Floats<2 * kSumSteps> terms;
#pragma unroll
        for (int t = 0; t < kSumSteps; ++t) {
          terms[t] = part(dB[slice * kSumSteps + t], i);
          terms[kSumSteps + t] = part(dC[slice * kSumSteps + t], i);
        }
        sums_.at(n * kParts + i, slice) = sum_channels_(terms, sums[i][slice]);
      }
    }
  }

  // The sigmoids are taken again here: that costs less than the registers to keep them.
  __device__ __forceinline__ void end_segment(Segment& s, const Inputs& inputs, const Round& round) {
    const Channel<Value> channel = channel_of(round.channel());
    const Lane lane;
    const float D = channel.column[kDRow], bias = channel.column[kBiasRow];
    const Floats<kRun> u = inputs.u.floats();
    Floats<kRun> du, ddelta;
    float dD = 0;
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      du[t] = fmaf(s.dt[t], s.dinput[t], D * s.dy[t]);
      ddelta[t] = fmaf(u[t], s.dinput[t], s.ddt[t]);
      dD = fmaf(s.dy[t], u[t], dD);
    }
    if (p_.delta_softplus) {
      const Floats<kRun> delta = inputs.delta.floats();
#pragma unroll
      for (int t = 0; t < kRun; ++t) ddelta[t] *= sigmoid(delta[t] + bias);
    }
    zero_past(round.steps() - seams_.segment() * kRun, ddelta);
    add_scalar_sums(channel, round, dD, sum(ddelta));
    stage_.write(kGradients + kU, round, lane, du);
    stage_.write(kGradients + kDelta, round, lane, ddelta);

    if (p_.views[kZ].present) {
      const Floats<kRun> z = inputs.z.floats();
      Floats<kRun> dz = inputs.dout.floats();
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        const float open = sigmoid(z[t]);
        const float gated = s.y[t] * open;
        s.y[t] = gated * z[t];
        dz[t] *= fmaf(s.y[t], 1 - open, gated);
      }
      stage_.write(kGradients + kZ, round, lane, dz);
    }
    if (p_.views[kGradients + kOutOrDout].present) stage_.write(kGradients + kOutOrDout, round, lane, s.y);
  }

  // A channel's even lanes add up dD and its odd ones ddelta_bias. The piece's last round stores them.
  __device__ __forceinline__ void add_scalar_sums(const Channel<Value>& channel, const Round& round, float dD,
                                                  float dbias) const {
    const bool odd = channel.segment % 2 != 0;
    float value = (odd ? dbias : dD) + __shfl_xor_sync(kWholeWarp, odd ? dD : dbias, kWarpChannels);
#pragma unroll
    for (int lanes = 2 * kWarpChannels; lanes < 32; lanes *= 2) value += __shfl_xor_sync(kWholeWarp, value, lanes);
    if (channel.segment >= 2) return;
    value = channel.column[kDSumRow + channel.segment] += value;
    if (!round.is_first_chunk() || !channel.exists) return;
    const StateView& total = p_.totals[kTotalD + channel.segment];
    if (total.data != nullptr) *total.at(piece_index(p_, task_, task_.piece), channel.index, 0) = value;
  }

  __device__ __forceinline__ void write_lane_sum(Total total, int n, Value value) const {
#pragma unroll
    for (int i = 0; i < kParts; ++i) lane_sum(total, n * kParts + i) = part(value, i);
  }

  // Adds up each channel's lanes into this piece's totals. One thread alone touches each, so its atomics keep their
  // order; they only spare it the wait for a load.
  __device__ __forceinline__ void add_lane_sums(const Round& round, const Pass<Value>& pass) const {
    const Channel<Value> channel = channel_of(round.channel());
    const bool is_first = round.is_last_chunk();
    const int64_t piece = piece_index(p_, task_, task_.piece);
    const auto add = [&](int total) {
      // A channel's states lie side by side.
      float* target = p_.totals[total].at(piece, channel.index, 0) + pass.first * kParts + channel.segment;
#pragma unroll
      for (int row = 0; row < kPassFloats; row += kSegments) {
        Chunk<float, kSegments> lanes;
        lanes.load(&lane_sum(total, row + channel.segment), -channel.segment);
        const float value = sum(lanes.floats());
        if (!channel.exists || row + channel.segment >= pass.states * kParts) continue;
        if (is_first) {
          target[row] = value;
        } else {
          atomicAdd(target + row, value);
        }
      }
    };
    add(kTotalA);
#pragma unroll 1
    for (int total = kTotalB; p_.has_constant && total <= kTotalC; ++total) {
      if (p_.totals[total].data != nullptr) add(total);
    }
  }

  const BackwardParams& p_;
  Shared& shared_;
  const Task& task_;
  const Seams seams_;
  const Stage<T, Value, Shared> stage_;
  const WarpSum<T> sum_channels_;
  BlockSums<Value, Shared> sums_;
  float* const in_lane_sums_ = held(shared_.dA[0] + Lane().channel * kSegments + Lane().segment);
};

template <class T>
using ComplexBackward = Backward<T, Complex>;

}  // namespace
}  // namespace sf::cuda::scan

SF_SCAN_KERNELS(sf_selective_scan_backward, Backward, BackwardParams)
SF_SCAN_KERNELS(sf_selective_scan_backward_complex, ComplexBackward, BackwardParams)
