// What a block does alike in every pass: staging and reading its inputs, and writing its results.
#pragma once

#include "cuda/selective_scan/task.cuh"

namespace sf::cuda::scan {

// What a block works on at one time: one tile of channels, for one chunk of steps. It carries the little of the task
// that decides branches, in a way that lets the compiler keep it in uniform registers.
template <int kSteps>
class Round {
 public:
  // The task's first.
  __device__ __forceinline__ Round(const Task& task, Direction towards)
      : towards_(towards),
        last_chunk_(ptx::uniform(max(task.steps - 1, int64_t{0}) / kSteps)),
        last_steps_(ptx::uniform(task.steps - int64_t{last_chunk_} * kSteps)),
        channels_(ptx::uniform(task.channels)),
        accesses_(ptx::uniform(task.by_rows | task.whole << kBackwardViews | uint32_t{task.is_shifted} << kShiftedBit)),
        chunk_(towards == Direction::kLater ? 0 : last_chunk_) {}

  __device__ __forceinline__ int64_t first() const { return int64_t{chunk_} * kSteps; }
  __device__ __forceinline__ int steps() const { return is_last_chunk() ? last_steps_ : kSteps; }
  __device__ __forceinline__ int channel() const { return channel_; }  // the tile's first, among the block's
  __device__ __forceinline__ int channels() const { return channels_ - channel_; }  // from there on

  // An empty task has one chunk of no steps.
  __device__ __forceinline__ bool exists() const { return static_cast<unsigned>(chunk_) <= last_chunk_; }
  __device__ __forceinline__ bool is_first_chunk() const { return chunk_ == 0; }
  __device__ __forceinline__ bool is_last_chunk() const { return chunk_ == last_chunk_; }
  __device__ __forceinline__ bool is_first_tile() const { return channel_ == 0; }
  __device__ __forceinline__ bool is_last_tile() const { return channels() <= kTileChannels; }

  __device__ __forceinline__ bool is_shifted() const { return (accesses_ >> kShiftedBit) != 0; }
  __device__ __forceinline__ bool by_rows(int view) const { return (accesses_ >> view & 1) != 0; }
  __device__ __forceinline__ bool is_whole(int view) const { return (accesses_ >> kBackwardViews >> view & 1) != 0; }

  // Whether the warps need each other to move u, delta, z, out or a gradient of one.
  __device__ __forceinline__ bool has_whole_tokens() const {
    constexpr unsigned kFour = (1U << kWarps) - 1;
    return (accesses_ >> kBackwardViews & (kFour << kU | kFour << kGradients)) != 0;
  }

  __device__ __forceinline__ Round next() const {
    Round next = *this;
    next.channel_ = is_last_tile() ? 0 : channel_ + kTileChannels;
    if (is_last_tile()) next.chunk_ += towards_ == Direction::kLater ? 1 : -1;
    return next;
  }

  __device__ __forceinline__ Patch of(const Window& window) const {
    return {window, static_cast<uint32_t>(channel_), first(), channels(), steps()};
  }

 private:
  static constexpr int kShiftedBit = 2 * kBackwardViews;

  Direction towards_;
  int last_chunk_, last_steps_, channels_;
  unsigned accesses_;
  int chunk_, channel_ = 0;
};

// The states that it works on at one time. A block that needs more than one pass has a single tile.
template <class Value>
struct Pass {
  static constexpr int kStates = kPassFloats / kPartsOf<Value>;

  int first, states;

  __device__ __forceinline__ Pass(const ScanParams& p, int first_state)
      : first(first_state), states(min(p.state - first_state, kStates)) {}

  // Real states with varying B and C can run a loop without branches.
  __device__ __forceinline__ bool is_plain(const ScanParams& p) const {
    return kPartsOf<Value> == 1 && !p.has_constant;
  }

  __device__ __forceinline__ bool is_last(const ScanParams& p) const { return first + states == p.state; }
  __device__ __forceinline__ Pass next(const ScanParams& p) const { return {p, is_last(p) ? 0 : first + kStates}; }
};

// A block's traffic with the tensors that have a time axis.
//
// Those that are dense along time are requested well before they are needed. Of u, delta, z and their like each warp
// then moves its own rows, and waits for no other. Any other tensor is moved by one warp for the whole block, between
// barriers, and only prefetched.
template <class T, class Value, class Shared>
class Stage {
 public:
  static constexpr int kSteps = Shared::kSteps;
  static constexpr int kRun = kSteps / kSegments;
  using Round = scan::Round<kSteps>;

  __device__ __forceinline__ explicit Stage(Shared& shared) : shared_(shared), task_(shared.task) {}

  __device__ __forceinline__ int warp() const { return warp_; }

  // The warp has finished with what the tiles from kFirst to kLast held.
  template <View kFirst, View kLast = kFirst>
  __device__ __forceinline__ void request_tokens(const Round& round) const {
    if (is_shifted(round)) return each_shifted(kFirst, kLast, round, [](const auto& rows) { rows.request(); });
    const Lane lane;
    const StepVectors<T, TokenTile, kWarpChannels> vectors(lane.thread % 32, lane.warp * kWarpChannels);
    const Spot<T> spot = vectors.spot(round.channel(), round.first(), round.channels(), round.steps());
    Window windows[kLast + 1];
#pragma unroll
    for (int view = kFirst; view <= kLast; ++view) windows[view] = shared_.windows[view];
#pragma unroll
    for (int view = kFirst; view <= kLast; ++view) {
      if (round.by_rows(view)) vectors.request(shared_.tokens[view], windows[view], spot);
    }
  }

  // Makes them ready to be read, once the warp has seen them arrive.
  __device__ __forceinline__ void settle_tokens(View first, View last, const Round& round) const {
    if (!is_shifted(round)) return;
    each_shifted(first, last, round, [](const auto& rows) { rows.settle(); });
    __syncwarp();
  }

  // The block has finished with B and C.
  __device__ __forceinline__ void request_couplings(const Round& round, const Pass<Value>& pass) const {
    if (!kTuned || !round.by_rows(kCouplings + warp_)) return;
    if (is_shifted(round)) return each_shifted(round, pass, [](const auto& rows) { rows.request(); });
    const CouplingVectors vectors(Lane().thread % 32, 0);
    vectors.request(shared_.couplings[warp_], shared_.windows[kCouplings + warp_],
                    vectors.spot(pass.first + skipped(), round.first(), pass.states - skipped(), round.steps()));
  }

  // Loads those of the first `views` that were not requested.
  __device__ __forceinline__ void load_whole(int views, const Round& round) const {
    const Window& window = shared_.windows[warp_];
    if (warp_ >= views || !round.is_whole(warp_)) return;
    load_tile<T, kTuned>(shared_.tokens[warp_], round.of(window));
    if (const Round next = round.next(); kTuned && next.exists()) {
      prefetch_tile(next.of(window));
    }
  }

  // Waits for what was requested, and loads the rest of B and C.
  __device__ __forceinline__ void complete(const Round& round, const Pass<Value>& pass) const {
    ptx::wait_for_copies();
    if (round.is_first_tile()) {
      if (!kTuned || !round.by_rows(kCouplings + warp_)) {
        const Patch patch = coupling_patch(round, pass);
        if (patch.rows > 0 && patch.window.access != Access::kAbsent)
          load_tile<T, kTuned>(shared_.couplings[warp_], patch);
      } else if (is_shifted(round)) {
        __syncwarp();
        each_shifted(round, pass, [](const auto& rows) { rows.settle(); });
      } else {
        CouplingVectors(Lane().thread % 32, 0).widen(shared_.couplings[warp_]);
      }
    }
    if (round.is_first_tile() || round.has_whole_tokens()) __syncthreads();
    __syncwarp();
  }

  // This lane's steps, not yet widened.
  __device__ __forceinline__ Chunk<T, kRun> read(View view, const Lane& lane) const {
    Chunk<T, kRun> chunk;
    chunk.load(segment_in(view, lane), 0);
    return chunk;
  }

  // Writes this lane's steps of a result: straight to its tensor, or to the tile for store_whole.
  __device__ __forceinline__ void write(int view, const Round& round, const Lane& lane,
                                        const Floats<kRun>& values) const {
    constexpr int kVectors = kRun / kVectorElements<T>;
    const Spot<T> spot(lane.channel, lane.segment * kRun, round.channel(), round.first(), round.channels(),
                       round.steps());
    uint4 vectors[kVectors];
    Chunk<T, kRun>::store(values, vectors, 0);
    const auto write_to = [&](int tile) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) reinterpret_cast<uint4*>(segment_in(tile, lane))[i] = vectors[i];
    };
    if (round.is_whole(view)) write_to(view % kWarps);
    if (is_shifted(round) && round.by_rows(view)) {
      write_to(kSpareTile);
      __syncwarp();
      store_shifted_rows<T>(shared_.tokens[kSpareTile], round.of(shared_.windows[view]), warp_ * kWarpChannels);
      __syncwarp();
      return;
    }
    auto* target = reinterpret_cast<uint4*>(spot.in(shared_.windows[view]));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (round.by_rows(view) && spot.has(0, i * kVectorElements<T>)) target[i] = vectors[i];
    }
  }

  // By the warp whose tile it is, after a barrier.
  __device__ __forceinline__ void store_whole(int view, const Round& round) const {
    const Window& window = shared_.windows[view];
    if (round.is_whole(view)) store_tile<T, kTuned>(shared_.tokens[view % kWarps], round.of(window));
    __syncwarp();
  }

  // This lane's steps of B (coupling 0) or C (1) for state n of the pass, if it varies.
  __device__ __forceinline__ std::array<Value, kRun> varying(int coupling, int n) const {
    const auto read = [&](int half) {
      Chunk<float, kRun> chunk;
      chunk.load(in_couplings_ + (2 * coupling + half) * int{sizeof(CouplingTile)} + n * CouplingTile::kPitch, 0);
      return chunk.floats();
    };
    if constexpr (std::same_as<Value, float>) {
      return read(0);  // the second half follows the first
    } else {
      const auto re = read(0), im = read(1);
      std::array<Value, kRun> values;
#pragma unroll
      for (int t = 0; t < kRun; ++t) values[t] = {re[t], im[t]};
      return values;
    }
  }

  // The same for any form of it, or without kAnyForm for one that varies.
  template <bool kAnyForm>
  __device__ __forceinline__ std::array<Value, kRun> coupling(const ScanParams& p, int coupling, const Round& round,
                                                              const Pass<Value>& pass, int n) const {
    const StateView& constant = coupling == 0 ? p.constant_B : p.constant_C;
    if (!kAnyForm || constant.data == nullptr) return varying(coupling, n);
    Value value{};
    if (const int channel = round.channel() + Lane().channel; channel < task_.channels) {
      value = read_value<Value>(constant.at(0, task_.first_channel + channel, pass.first + n));
    }
    std::array<Value, kRun> values;
#pragma unroll
    for (int t = 0; t < kRun; ++t) values[t] = value;
    return values;
  }

 private:
  static constexpr bool kTuned = Shared::kTuned;
  using TokenTile = std::remove_extent_t<decltype(Shared::tokens)>;
  using CouplingTile = std::remove_extent_t<decltype(Shared::couplings)>;
  using CouplingVectors = StepVectors<T, CouplingTile, kHalfPass>;

  static constexpr int kSpareTile = std::extent_v<decltype(Shared::tokens)> - 1;  // holds no input

  static __device__ __forceinline__ bool is_shifted(const Round& round) { return kTuned && round.is_shifted(); }

  __device__ __forceinline__ void each_shifted(int first, int last, const Round& round, const auto& visit) const {
#pragma unroll 1
    for (int view = first; view <= last; ++view) {
      if (!round.by_rows(view)) continue;
      visit(ShiftedRows<T, TokenTile>(shared_.tokens[view], round.of(shared_.windows[view]), warp_ * kWarpChannels));
    }
  }

  __device__ __forceinline__ void each_shifted(const Round& round, const Pass<Value>& pass, const auto& visit) const {
    const Patch patch = coupling_patch(round, pass);
#pragma unroll 1
    for (int row = 0; row < kHalfPass; row += kWarpChannels) {
      visit(ShiftedRows<T, CouplingTile>(shared_.couplings[warp_], patch, row));
    }
  }

  // This warp's half of B or C.
  __device__ __forceinline__ Patch coupling_patch(const Round& round, const Pass<Value>& pass) const {
    return Patch(shared_.windows[kCouplings + warp_], pass.first + skipped(), round.first(), pass.states - skipped(),
                 round.steps());
  }

  __device__ __forceinline__ char* segment_in(int tile, const Lane& lane) const {
    return shared_.tokens[tile].bytes + TokenTile::offset(lane.channel, lane.segment * kRun);
  }

  // The states of a pass that come before this warp's half of B or C.
  __device__ __forceinline__ int skipped() const { return std::same_as<Value, float> ? warp_ % 2 * kHalfPass : 0; }

  Shared& shared_;
  const Task& task_;
  const int warp_ = ptx::uniform(Lane().warp);
  const char* const in_couplings_ = held(shared_.couplings[0].bytes + CouplingTile::offset(0, Lane().segment* kRun));
};

// Zeroes the values from the `steps`-th on, which only the end of a sequence needs.
template <size_t kRun>
__device__ __forceinline__ void zero_past(int steps, std::array<float, kRun>& values) {
  if (!__any_sync(kWholeWarp, steps < int{kRun})) return;
#pragma unroll
  for (int t = 0; t < kRun; ++t) values[t] = t < steps ? values[t] : 0.0F;
}

// How long each of a lane's steps lasts. Those past the end of the sequence last no time, and so are the identity.
template <class T, size_t kRun>
__device__ __forceinline__ auto time_steps(const ScanParams& p, std::array<float, kRun> dt, float bias, int steps) {
#pragma unroll
  for (int t = 0; t < kRun; ++t) dt[t] += bias;
  if (p.delta_softplus) {
#pragma unroll
    for (int t = 0; t < kRun; ++t) dt[t] = softplus_for<T>(dt[t]);
  }
  zero_past(steps, dt);
  return dt;
}

// Multiplies by silu(z).
template <size_t kRun>
__device__ __forceinline__ void gate(std::array<float, kRun>& values, const std::array<float, kRun>& z) {
#pragma unroll
  for (int t = 0; t < kRun; ++t) values[t] *= z[t] * sigmoid(z[t]);
}

template <class Value, size_t kRun>
__device__ __forceinline__ Value sum(const std::array<Value, kRun>& values) {
  Value total = values[0];
#pragma unroll
  for (int t = 1; t < kRun; ++t) total = total + values[t];
  return total;
}

// Hiding where it is stops the compiler from asking the hardware again at each use.
__device__ __forceinline__ void* shared_memory() {
  extern __shared__ uint4 memory[];
  return __cvta_shared_to_generic(static_cast<uint32_t>(ptx::uniform(__cvta_generic_to_shared(memory))));
}

}  // namespace sf::cuda::scan

// Defines kernels NAME_f32, NAME_f16 and NAME_bf16, which run Block<their element type>.
#define SF_SCAN_KERNEL(name, Block, Params)                                                                         \
  extern "C" __global__ void __launch_bounds__(sf::cuda::scan::kThreads, sf::cuda::scan::Block::Shared::kResidents) \
      name(const __grid_constant__ sf::cuda::scan::Params p) {                                                      \
    sf::cuda::scan::Block(p, sf::cuda::scan::shared_memory()).run();                                                \
  }
#define SF_SCAN_KERNELS(name, Block, Params)                   \
  SF_SCAN_KERNEL(name##_f32, Block<float>, Params)             \
  SF_SCAN_KERNEL(name##_f16, Block<sf::cuda::Float16>, Params) \
  SF_SCAN_KERNEL(name##_bf16, Block<sf::cuda::BFloat16>, Params)
