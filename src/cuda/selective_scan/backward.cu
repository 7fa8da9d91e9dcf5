// The selective scan's backward pass, from the last chunk to the first.
//
// For each state, a lane rebuilds h from the chunk's checkpoint as the forward pass does, and with the same decays
// scans the gradient g of h the other way. Sums over states then stay in the lane, and sums over steps nearly so.
// Sums over channels, dB and dC, go through the warp, the block, a chain of blocks and the reduce kernel, each in a
// fixed order.
#include "cuda/ptx/tf32.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/selective_scan/block.cuh"

namespace sf::cuda::scan {
namespace {

constexpr int kSumSteps = 8;  // of a segment, whose dB and dC are summed together

// Adds up kSumSteps steps of dB and of dC over the warp's four channels, on top of `sums`. The channels' lanes get, in
// turn, the first and second half of dB and of dC.
template <class T>
__device__ __forceinline__ float4 sum_channels(const Floats<2 * kSumSteps>& terms, float4 sums) {
  if constexpr (HalfWidth<T>) {
    // A product with columns of ones. The tensor core cuts each term to 11 bits, which is three more than the result
    // keeps in bfloat16. For float16, half of the last bit is added first, so that the cut rounds.
    const auto term = [&](int i) {
      if constexpr (std::same_as<T, BFloat16>) return terms[i];
      return fmaf(__uint_as_float(__float_as_uint(terms[i]) & 0xff800000U), 0x1p-11F, terms[i]);
    };
    const int column = threadIdx.x % 32 / 4;
#pragma unroll
    for (int j = 3; j >= 0; --j) {
      ptx::mma_tf32(sums, {term(4 * j), term(4 * j + 2), term(4 * j + 1), term(4 * j + 3)},
                    {column == 2 * j ? 1.0F : 0.0F, column == 2 * j + 1 ? 1.0F : 0.0F});
    }
    return sums;
  } else {
    // Each round keeps one half of the values and hands the other to the lane that keeps that.
    Floats<2 * kSumSteps> v = terms;
#pragma unroll
    for (int bit = 2; bit >= 1; --bit) {
      const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
      for (int i = 0; i < 4 * bit; ++i) {
        const float low = v[i], high = v[i + 4 * bit];
        v[i] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, bit);
      }
    }
    return {sums.x + v[0], sums.y + v[1], sums.z + v[2], sums.w + v[3]};
  }
}

// A block's place among the chains; see Relay and kChainsAbreast.
struct Link {
  uint32_t strip, chain, index;
  uint32_t spacing;  // in the grid, from the link before

  __device__ __forceinline__ explicit Link(const Relay& relay) {
    const uint32_t band_blocks = kChainsAbreast * relay.links;
    const uint32_t band = blockIdx.x / band_blocks;
    const uint32_t in_band = blockIdx.x % band_blocks;
    spacing = min(gridDim.x - band * band_blocks, band_blocks) / relay.links;
    const uint32_t number = band * kChainsAbreast + in_band % spacing;
    strip = number / relay.chains;
    chain = number % relay.chains;
    index = in_band / spacing;
  }
};

template <class T, class Value = float>
class Backward {
 public:
  using Shared = BackwardShared<sizeof(T), kPartsOf<Value>>;
  static constexpr int kParts = kPartsOf<Value>;
  static constexpr int kSteps = Shared::kSteps;
  static constexpr int kRun = kSteps / kSegments;

  __device__ __forceinline__ Backward(const BackwardParams& p, void* memory)
      : p_(p),
        shared_(*static_cast<Shared*>(memory)),
        carry_(reinterpret_cast<float*>(&shared_ + 1)),
        lane_sums_(reinterpret_cast<LaneSums*>(carry_ + table_floats(p.state, kParts))),
        task_(shared_.task) {}

  __device__ __forceinline__ void run() {
    const Link link(p_.relay);
    const uint32_t tile = link.chain * p_.relay.links + link.index;
    if (tile >= p_.group_tiles) return;
    open_task<T, Direction::kEarlier>(p_, shared_, link.strip, tile);
    if (task_.sequence == p_.sequences) {
#pragma unroll 1
      for (int view = kGradients; view < kBackwardViews; ++view) write_zeros<T>(shared_.windows[view], task_);
      return;
    }
    if (threadIdx.x == 0) {
      const int64_t chain = (int64_t{task_.batch} * p_.groups + task_.group) * p_.relay.chains + link.chain;
      shared_.chain_sums = p_.relay.sums + chain * p_.relay.chain_floats;
    }
    spacing_ = link.index > 0 ? link.spacing : 0;

    enter_piece<Direction::kEarlier, Value>(carry_, p_.dfinal_state, p_, task_);
    D_ = per_channel(p_.D, task_, lane_);
    bias_ = per_channel(p_.delta_bias, task_, lane_);
    // An empty piece gets one chunk of no steps, which writes its totals.
    int64_t first = max(task_.steps - 1, int64_t{0}) / kSteps * kSteps;
    int steps = task_.steps - first;
#pragma unroll 1
    for (; first >= 0; first -= kSteps, steps = kSteps) {
      run_chunk({.first = first, .steps = steps, .next = {-kSteps, first > 0 ? kSteps : 0}}, passes_done_ == 0);
    }
    leave_piece<Direction::kEarlier, Value>(carry_, p_.dinitial_state, p_, task_);
    store_total(kTotalD, dD_);
    store_total(kTotalBias, dbias_);
  }

 private:
  // What a lane holds of its segment while the states go by.
  struct Segment {
    Floats<kRun> dt;
    float span;                   // the sum of dt
    Floats<kRun> input;           // dt u
    Floats<kRun> dy;              // the gradient before the gate
    Floats<kRun> y, dinput, ddt;  // sums over the states; ddt is the part that comes through the decays
  };

  // A thread relays one step: both its dB and its dC in a long chunk, and one of them in a short one.
  static constexpr int kRelayed = 2 * kSteps / kThreads * Relay::kQuads;
  using ChainSums = std::array<float4, kRelayed>;

  __device__ __forceinline__ void run_chunk(const Stretch& chunk, bool is_last) {
    stage_tokens<T, Value>(shared_, lane_, chunk);

    Segment s;
#pragma unroll 1
    for (int first = 0; first < p_.state; first += Pass<Value>::kStates) {
      const Pass<Value> pass(p_, first);
      const bool one_of_many = pass.states < p_.state;
      if (is_last || one_of_many) {
        stage_states<Value>(&shared_.A[0][0][0], p_.A, 0, task_, first, pass.states);
        clear_lane_sums();
      }
      stage_starts(chunk, pass);
      stage_couplings<T>(shared_, lane_, chunk, pass);
      clear_coupling_sums();
      ptx::wait_for_copies();
      __syncthreads();
      if (first == 0) begin_segment(s, chunk);
      choose_form(p_, pass, [&]<bool kAnyForm>() { scan_states<kAnyForm>(s, pass); });
      const ChainSums before = fetch_chain_sums(chunk, pass);
      if (chunk.first == 0 || one_of_many) flush_lane_sums(pass, one_of_many && !is_last);
      if (first + pass.states == p_.state) end_segment(s, chunk);
      relay(before, chunk, pass);
    }
    if (const Window& window = shared_.windows[kGradients + lane_.warp]; window.access != Access::kAbsent) {
      store_tile<T, kParts == 1>(shared_.tokens[lane_.warp],
                                 Patch(window, 0, chunk.first, task_.channels, chunk.steps));
    }
    __syncwarp();  // this warp loads the tile next
  }

  __device__ __forceinline__ void stage_starts(const Stretch& chunk, const Pass<Value>& pass) {
    float* table = &shared_.starts[0][0][0];
    if (chunk.first == 0 && (task_.piece == 0 || chunk.steps == 0)) {
      return stage_states<Value>(table, p_.initial_state, task_.sequence, task_, pass.first, pass.states);
    }
    const int64_t slot = slot_of<Shared::kCheckpointSteps>(task_, chunk.first);
    stage_states<Value>(table, p_.checkpoints, slot, task_, pass.first, pass.states);
    if (chunk.first > kSteps && threadIdx.x < pass.states) {
      ptx::prefetch_to_l2(p_.checkpoints.at(slot - 1, task_.first_channel, pass.first + threadIdx.x));
    }
  }

  __device__ __forceinline__ Floats<kRun> read(View view) const {
    return read_segment<T>(shared_.tokens[view], lane_.channel, lane_.segment);
  }

  __device__ __forceinline__ void write(View view, const Floats<kRun>& values) {
    write_segment<T>(shared_.tokens[view], lane_.channel, lane_.segment, values);
  }

  __device__ __forceinline__ void begin_segment(Segment& s, const Stretch& chunk) {
    s.dt = time_steps<T>(p_, read(kDelta), bias_, chunk.steps - lane_.segment * kRun);
    s.span = sum(s.dt);
    s.dy = read(kOutOrDout);
    if (p_.views[kZ].present) gate(s.dy, read(kZ));
    const Floats<kRun> u = read(kU);
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      s.input[t] = s.dt[t] * u[t];
      s.y[t] = D_ * u[t];
      s.dinput[t] = s.ddt[t] = 0;
    }
  }

  // The warps take the pass's quarters in rotation, so that each has a quarter of coupling_sums to itself.
  template <bool kAnyForm>
  __device__ __forceinline__ void scan_states(Segment& s, const Pass<Value>& pass) {
    const int states = kAnyForm ? pass.states : pass.kStates;
    const int quarter = ceil_div(states, kWarps);
#pragma unroll 1
    for (unsigned turn = 0; turn < kWarps; ++turn) {
      const int begin = (lane_.warp + turn) % kWarps * quarter;
      if (turn == kWarps - 1) peek_at_link_before();
#pragma unroll 1
      for (int n = begin; n < min(begin + quarter, states); ++n) {
        scan_state<kAnyForm>(s, pass, n, Decays(read_value<Value>(shared_.A[n][lane_.channel]), s.dt, s.span));
      }
      __syncthreads();
    }
  }

  template <bool kAnyForm>
  __device__ __forceinline__ void scan_state(Segment& s, const Pass<Value>& pass, int n,
                                             const Decays<Value, kRun>& decays) {
    const auto& a = decays.each;
    const auto B = read_coupling<kAnyForm>(shared_, p_, 0, lane_, pass, n);
    const auto C = read_coupling<kAnyForm>(shared_, p_, 1, lane_, pass, n);
    float* carry = carry_ + ((pass.first + n) * kTileChannels + lane_.channel) * kParts;
    const auto dy = [&](int t) { return float{kParts} * s.dy[t]; };

    // h[t] is the state before step t, and `back` the gradient of the state before the steps done so far.
    Value b[kRun], h[kRun + 1];
    h[0] = lane_.segment == 0 ? read_value<Value>(shared_.starts[n][lane_.channel]) : Value{};
    Value back = lane_.segment == kSegments - 1 ? read_value<Value>(carry) : Value{};
    Value local = h[0], local_back = back;
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      b[t] = s.input[t] * B[t];
      local = multiply_add(a[t], local, b[t]);
    }
    Value e[kRun];  // what each step adds to g
#pragma unroll
    for (int t = kRun - 1; t >= 0; --t) {
      e[t] = dy(t) * conjugate(C[t]);
      local_back = t == kRun - 1 ? local_back + e[t] : multiply_add(conjugate(a[t + 1]), local_back, e[t]);
    }
    local_back = conjugate(a[0]) * local_back;

    local = scan_segments<Direction::kLater>(decays.product, local);
    local_back = scan_segments<Direction::kEarlier>(conjugate(decays.product), local_back);
    h[0] = lane_.segment == 0 ? h[0] : local;
    back = lane_.segment == kSegments - 1 ? back : local_back;

    // These are read early, because the compiler cannot lift a read of shared memory above the writes that follow.
    float4 sums[kParts][kRun / kSumSteps];
#pragma unroll
    for (int i = 0; i < kParts * kRun / kSumSteps; ++i) {
      sums[i % kParts][i / kParts] = coupling_sums(n * kParts + i % kParts, i / kParts);
    }

    std::array<Value, kRun> dB, dC;
    Value dA{};
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      h[t + 1] = multiply_add(a[t], h[t], b[t]);
      s.y[t] = add_real_part(float{kParts} * C[t], h[t + 1], s.y[t]);
      dC[t] = dy(t) * conjugate(h[t + 1]);
    }
    Value g;
#pragma unroll
    for (int t = kRun - 1; t >= 0; --t) {
      g = t == kRun - 1 ? back + e[t] : multiply_add(conjugate(a[t + 1]), g, e[t]);
      back = conjugate(a[t]) * g;
      const Value dexponent = back * conjugate(h[t]);
      dA = multiply_add(s.dt[t], dexponent, dA);
      s.ddt[t] = add_real_part(conjugate(decays.A), dexponent, s.ddt[t]);
      s.dinput[t] = add_real_part(conjugate(B[t]), g, s.dinput[t]);
      dB[t] = s.input[t] * g;
    }

    add_to_lane_sum(kTotalA, n, dA);
    if (kAnyForm && p_.constant_B.data != nullptr) add_to_lane_sum(kTotalB, n, sum(dB));
    if (kAnyForm && p_.constant_C.data != nullptr) add_to_lane_sum(kTotalC, n, sum(dC));
    if (lane_.segment == kSegments - 1) write_value(local_back, carry);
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
        coupling_sums(n * kParts + i, slice) = sum_channels<T>(terms, sums[i][slice]);
      }
    }
  }

  // A row of coupling_sums holds the first kSumSteps steps of every segment, then the next.
  static __device__ __forceinline__ unsigned place_of(unsigned segment, unsigned step) {
    return (step / kSumSteps * kSegments + segment) * kSumSteps + step % kSumSteps;
  }

  // What sum_channels gives this lane for one slice of kSumSteps steps.
  __device__ __forceinline__ float4& coupling_sums(int row, int slice) const {
    float* sums = shared_.coupling_sums[row][threadIdx.x / 2 % 2] + place_of(lane_.segment, threadIdx.x % 2 * 4);
    return *reinterpret_cast<float4*>(sums + place_of(0, slice * kSumSteps));
  }

  // The sigmoids are taken again here: that costs less than the registers to keep them.
  __device__ __forceinline__ void end_segment(Segment& s, const Stretch& chunk) {
    const Floats<kRun> u = read(kU);
    Floats<kRun> du, ddelta;
    float dD = 0;
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      du[t] = fmaf(s.dt[t], s.dinput[t], D_ * s.dy[t]);
      ddelta[t] = fmaf(u[t], s.dinput[t], s.ddt[t]);
      dD = fmaf(s.dy[t], u[t], dD);
    }
    if (p_.delta_softplus) {
      const Floats<kRun> delta = read(kDelta);
#pragma unroll
      for (int t = 0; t < kRun; ++t) ddelta[t] *= sigmoid(delta[t] + bias_);
    }
    zero_past(chunk.steps - lane_.segment * kRun, ddelta);
    dD_ += dD;
    dbias_ += sum(ddelta);
    write(kU, du);
    write(kDelta, ddelta);

    if (p_.views[kZ].present) {
      const Floats<kRun> z = read(kZ);
      Floats<kRun> dz = read(kOutOrDout);
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        const float open = sigmoid(z[t]);
        const float gated = s.y[t] * open;
        s.y[t] = gated * z[t];
        dz[t] *= fmaf(s.y[t], 1 - open, gated);
      }
      write(kZ, dz);
    }
    if (p_.views[kGradients + kOutOrDout].present) write(kOutOrDout, s.y);
  }

  // The link before is usually ahead, and then this early look, whose latency nothing waits for, is the only one.
  __device__ __forceinline__ void peek_at_link_before() {
    if (spacing_ > 0) passes_seen_ = ptx::load_relaxed(p_.progress + blockIdx.x - spacing_);
  }

  // This thread's first float4 in the chain's buffer, or null.
  __device__ __forceinline__ float4* chain_sums(const Stretch& chunk, const Pass<Value>& pass) const {
    const unsigned thread = ptx::fresh_thread_index();
    const int step = thread % kSteps;
    if (p_.relay.sums == nullptr || step >= chunk.steps) return nullptr;
    float* sums = shared_.chain_sums + static_cast<uint32_t>(pass.first) / pass.kStates * p_.relay.pass_floats;
    return reinterpret_cast<float4*>(sums + Relay::offset(token_of(p_, task_, chunk.first + step), thread / kSteps));
  }

  // Waits for the link before to have added this pass, and starts reading the result. The reads go to L2, and cannot
  // start before the flag has arrived, so they need no fence.
  __device__ __forceinline__ ChainSums fetch_chain_sums(const Stretch& chunk, const Pass<Value>& pass) {
    ChainSums before{};
    if (const float4* sums = chain_sums(chunk, pass); sums != nullptr && spacing_ > 0) {
      while (passes_seen_ <= passes_done_) peek_at_link_before();
#pragma unroll
      for (int i = 0; i < kRelayed; ++i) before[i] = ptx::load_relaxed(sums + i * Relay::kRunTokens);
    }
    return before;
  }

  // Adds this block's dB and dC, and tells the next link. Ends with a barrier.
  __device__ __forceinline__ void relay(const ChainSums& before, const Stretch& chunk, const Pass<Value>& pass) {
    if (float4* sums = chain_sums(chunk, pass); sums != nullptr) {
      const unsigned thread = ptx::fresh_thread_index();
      const unsigned place = place_of(thread % kSteps / kRun, thread % kRun);
#pragma unroll
      for (int i = 0; i < kRelayed; ++i) {
        const auto own = [&](int row) {
          return shared_.coupling_sums[i % Relay::kQuads * 4 + row][thread / kSteps + i / Relay::kQuads][place];
        };
        __stcg(sums + i * Relay::kRunTokens,
               float4{before[i].x + own(0), before[i].y + own(1), before[i].z + own(2), before[i].w + own(3)});
      }
    }
    __syncthreads();
    ++passes_done_;
    // The last warp has the least to store, and so the most time for the fence.
    if (threadIdx.x == kThreads - 1 && p_.relay.links > 1) ptx::store_release(p_.progress + blockIdx.x, passes_done_);
  }

  __device__ __forceinline__ void clear_coupling_sums() {
    constexpr int kRounds = sizeof shared_.coupling_sums / sizeof(float4) / kThreads;
    static_assert(kRounds * kThreads * sizeof(float4) == sizeof shared_.coupling_sums);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) reinterpret_cast<float4*>(shared_.coupling_sums)[i * kThreads + threadIdx.x] = {};
  }

  __device__ __forceinline__ int lane_sum_count() const { return p_.has_constant ? kTotalC + 1 : 1; }

  __device__ __forceinline__ void clear_lane_sums() {
#pragma unroll 1
    for (int total = 0; total < lane_sum_count(); ++total) {
#pragma unroll
      for (int row = 0; row < kPassFloats; ++row) lane_sums_[total][row][threadIdx.x] = 0;
    }
  }

  __device__ __forceinline__ void add_to_lane_sum(Total total, int n, Value value) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) lane_sums_[total][n * kParts + i][threadIdx.x] += part(value, i);
  }

  // Adds up each channel's lanes into this piece's totals, which only this block touches.
  __device__ __forceinline__ void flush_lane_sums(const Pass<Value>& pass, bool adds) {
    if (lane_.channel >= task_.channels) return;
#pragma unroll 1
    for (int total = 0; total < lane_sum_count(); ++total) {
      const StateView& view = p_.totals[total];
      if (view.data == nullptr) continue;
#pragma unroll 1
      for (int row = lane_.segment; row < pass.states * kParts; row += kSegments) {
        float* target = view.at(piece_index(p_, task_, task_.piece), task_.first_channel + lane_.channel,
                                pass.first + row / kParts) +
                        row % kParts;
        const float* lanes = &lane_sums_[total][row][threadIdx.x - lane_.segment * kWarpChannels];
        const float before = adds ? *target : 0.0F;
        float value = 0;
#pragma unroll
        for (int segment = 0; segment < kSegments; ++segment) value += lanes[segment * kWarpChannels];
        *target = before + value;
      }
    }
  }

  __device__ __forceinline__ void store_total(Total total, float share) const {
    const float value = sum_segments(share);
    if (p_.totals[total].data != nullptr && lane_.segment == 0 && lane_.channel < task_.channels) {
      *p_.totals[total].at(piece_index(p_, task_, task_.piece), task_.first_channel + lane_.channel, 0) = value;
    }
  }

  const BackwardParams& p_;
  Shared& shared_;
  float* carry_;  // (state, channel): the state's gradient between chunks, which a channel's last lane reads and writes
  LaneSums* lane_sums_;
  const Task& task_;
  const Lane lane_;
  float D_, bias_;
  float dD_ = 0, dbias_ = 0;
  uint32_t spacing_;  // of the link before; 0 if there is none
  uint32_t passes_done_ = 0;
  uint32_t passes_seen_ = 0;  // of the link before
};

template <class T>
using ComplexBackward = Backward<T, Complex>;

}  // namespace
}  // namespace sf::cuda::scan

SF_SCAN_KERNELS(sf_selective_scan_backward, Backward, BackwardParams)
SF_SCAN_KERNELS(sf_selective_scan_backward_complex, ComplexBackward, BackwardParams)
