// What a block does alike in both passes: finding its part of the problem, and staging and reading its inputs.
#pragma once

#include "cuda/ptx/flags.cuh"
#include "cuda/ptx/warpgroup.cuh"
#include "cuda/selective_scan/recurrence.cuh"
#include "cuda/selective_scan/tile.cuh"

namespace sf::cuda::scan {

// `strip` counts (piece, sequence, group), the pieces in the order in which the pass needs them. Boundaries are
// clamped, so that no value of theirs leads outside the tensors.
template <Direction kTowards, int kCheckpointSteps>
__device__ __forceinline__ Task find_task(const ScanParams& p, uint32_t strip, uint32_t tile) {
  const uint32_t turn = strip / p.piece_strips;
  Task task{.first_token = 0,
            .steps = p.length,
            .sequence = strip % p.piece_strips / p.groups,
            .piece = kTowards == Direction::kLater ? turn : p.pieces - 1 - turn,
            .group = strip % p.groups,
            .tile = tile};
  const int64_t in_group = int64_t{tile} * kTileChannels;
  task.first_channel = task.group * p.group_channels + in_group;
  task.channels = min(p.group_channels - in_group, int64_t{kTileChannels});
  if (p.cu_seqlens == nullptr) {
    task.batch = task.sequence;
    task.first_slot = task.batch * p.row_checkpoints;
  } else {
    const bool is_spare = task.sequence == p.sequences;
    const int64_t end = is_spare ? p.length : min(int64_t{p.cu_seqlens[task.sequence + 1]}, p.length);
    task.first_token = min(int64_t{max(p.cu_seqlens[task.sequence], 0)}, p.length);
    task.steps = max(end - task.first_token, int64_t{0});
    // Checkpoints are at least kCheckpointSteps tokens apart even across sequences, so no two share a slot.
    task.first_slot = task.first_token / kCheckpointSteps;
  }
  if (p.pieces > 1) {
    // Pieces are whole chunks, so the last ones of a short sequence may be empty.
    const uint32_t chunks = ceil_div(task.steps, kLongChunk);
    const int64_t longest = int64_t{ceil_div(chunks, p.pieces)} * kLongChunk;
    const int64_t before = min(task.piece * longest, task.steps);
    const int64_t steps = min(task.steps - before, longest);
    task.first_token += p.reverse ? task.steps - before - steps : before;
    task.first_slot += before / kCheckpointSteps;
    task.steps = steps;
  }
  return task;
}

__device__ __forceinline__ int64_t piece_index(const ScanParams& p, const Task& task, uint32_t piece) {
  return int64_t{task.sequence} * p.pieces + piece;
}

__device__ __forceinline__ int64_t token_of(const ScanParams& p, const Task& task, int64_t step) {
  return task.first_token + (p.reverse ? task.steps - 1 - step : step);
}

// The slot for the state before `step`, a multiple of kCheckpointSteps. A sequence's first step has none.
template <int kCheckpointSteps>
__device__ __forceinline__ int64_t slot_of(const Task& task, uint64_t step) {
  return task.first_slot + static_cast<int64_t>(step / kCheckpointSteps) - 1;
}

// Leaves the task and a window on each view in shared memory, where they take no registers from the scan.
template <class T, Direction kTowards, class Params, class Shared>
__device__ __forceinline__ void open_task(const Params& p, Shared& shared, uint32_t strip, uint32_t tile) {
  if (threadIdx.x < sizeof p.views / sizeof(TokenView)) {
    const Task task = find_task<kTowards, Shared::kCheckpointSteps>(p, strip, tile);
    const TokenView& view = p.views[threadIdx.x];
    const int64_t offset =
        task.batch * view.batch + task.group * view.group + task.tile * view.tile + token_of(p, task, 0) * view.token;
    Window window{.data = view.data + offset, .row = view.row, .step = p.reverse ? -view.token : view.token};
    window.access = view.present ? fastest_access<T>(window) : Access::kAbsent;
    shared.windows[threadIdx.x] = window;
    if (threadIdx.x == 0) shared.task = task;
  }
  __syncthreads();
}

template <class T>
__device__ __forceinline__ void write_zeros(const Window& target, const Task& task) {
  if (target.access == Access::kAbsent) return;
#pragma unroll 1
  for (int64_t step = threadIdx.x; step < task.steps; step += kThreads) {
#pragma unroll 1
    for (int row = 0; row < task.channels; ++row)
      *reinterpret_cast<T*>(target.data + row * target.row + step * target.step) = {};
  }
}

// D or delta_bias of this lane's channel, or zero.
__device__ __forceinline__ float per_channel(const StateView& view, const Task& task, const Lane& lane) {
  return view.data != nullptr && lane.channel < task.channels ? *view.at(0, task.first_channel + lane.channel, 0)
                                                              : 0.0F;
}

// The steps of a sequence that a block works on at one time.
struct Stretch {
  int64_t first;
  int steps;
  Next next;
};

// The states that it works on at one time.
template <class Value>
struct Pass {
  static constexpr int kStates = kPassFloats / kPartsOf<Value>;

  int first, states;

  __device__ __forceinline__ Pass(const ScanParams& p, int first_state)
      : first(first_state), states(min(p.state - first_state, kStates)) {}
};

inline constexpr int kStatesAtOnce = kThreads / kTileChannels;

// Starts copying `states` states of the block's channels from `source` (null for zeros) into a (state, channel) table.
template <class Value>
__device__ __forceinline__ void stage_states(float* table, const StateView& source, int64_t sequence, const Task& task,
                                             int first, int states) {
  constexpr int kParts = kPartsOf<Value>;
  const unsigned thread = ptx::fresh_thread_index();
  const int channel = thread % kTileChannels;
  const int state = thread / kTileChannels;
  const bool present = source.data != nullptr && channel < task.channels;
  const float* from = source.at(sequence, task.first_channel + channel, first + state);
  float* to = table + thread * kParts;
#pragma unroll 1
  for (int n = state; n < states; n += kStatesAtOnce, from += kStatesAtOnce * source.state, to += kThreads * kParts) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) ptx::copy_async<4>(to + i, from + i, present);
  }
}

// The reverse, for all of the states.
template <class Value>
__device__ __forceinline__ void store_states(const float* table, const StateView& target, int64_t sequence,
                                             const Task& task, int states) {
  constexpr int kParts = kPartsOf<Value>;
  const unsigned thread = ptx::fresh_thread_index();
  const int channel = thread % kTileChannels;
  const int state = thread / kTileChannels;
  if (target.data == nullptr || channel >= task.channels) return;
  const float* from = table + thread * kParts;
  float* to = target.at(sequence, task.first_channel + channel, state);
#pragma unroll 1
  for (int n = state; n < states; n += kStatesAtOnce, from += kThreads * kParts, to += kStatesAtOnce * target.state) {
    write_value(read_value<Value>(from), to);
  }
}

// Takes what stage_states put in `table` across the pieces that come before this block's, going that way.
template <Direction kTowards>
__device__ __forceinline__ void cross_pieces(float* table, const ScanParams& p, const Task& task) {
  constexpr bool kLater = kTowards == Direction::kLater;
  const int channel = threadIdx.x % kTileChannels;
  const uint32_t pieces = kLater ? task.piece : p.pieces - 1 - task.piece;
  if (pieces == 0 || channel >= task.channels) return;
  ptx::wait_for_copies();
#pragma unroll 1
  for (int n = threadIdx.x / kTileChannels; n < p.state; n += kStatesAtOnce) {
    const float A = *p.A.at(0, task.first_channel + channel, n);
    const int64_t first = piece_index(p, task, kLater ? 0 : p.pieces - 1);
    const float* added = p.summaries.at(first, task.first_channel + channel, n);
    const float* duration = p.durations.at(first, task.first_channel + channel, 0);
    float& value = table[n * kTileChannels + channel];
#pragma unroll 4
    for (uint32_t i = 0; i < pieces; ++i) {
      value = fmaf(decay(__ldg(duration), A), value, __ldg(added));
      added += kLater ? p.summaries.sequence : -p.summaries.sequence;
      duration += kLater ? p.durations.sequence : -p.durations.sequence;
    }
  }
}

__device__ __forceinline__ uint32_t* handed_flag(const ScanParams& p, const Task& task, uint32_t piece) {
  return p.handed + (piece_index(p, task, piece) * p.groups + task.group) * p.group_tiles + task.tile;
}

// Starts filling `table` with what enters this block's piece, given what enters the sequence.
template <Direction kTowards, class Value>
__device__ __forceinline__ void enter_piece(float* table, const StateView& given, const ScanParams& p,
                                            const Task& task) {
  constexpr bool kLater = kTowards == Direction::kLater;
  if (p.handed != nullptr && task.piece != (kLater ? 0 : p.pieces - 1)) {
    const uint32_t before = kLater ? task.piece - 1 : task.piece + 1;
    while (ptx::load_acquire(handed_flag(p, task, before)) == 0) __nanosleep(200);
    return stage_states<Value>(table, p.summaries, piece_index(p, task, before), task, 0, p.state);
  }
  stage_states<Value>(table, given, task.sequence, task, 0, p.state);
  if constexpr (std::same_as<Value, float>) cross_pieces<kTowards>(table, p, task);
}

// Passes on what leaves the piece: to `result` at the sequence's end, else to the next piece if that waits for it.
template <Direction kTowards, class Value>
__device__ __forceinline__ void leave_piece(const float* table, const StateView& result, const ScanParams& p,
                                            const Task& task) {
  ptx::wait_for_copies();  // an empty piece has yet to; each thread stores the states that it copied
  if (task.piece == (kTowards == Direction::kLater ? p.pieces - 1 : 0)) {
    store_states<Value>(table, result, task.sequence, task, p.state);
  } else if (p.handed != nullptr) {
    store_states<Value>(table, p.summaries, piece_index(p, task, task.piece), task, p.state);
    __syncthreads();
    if (threadIdx.x == 0) ptx::store_release(handed_flag(p, task, task.piece), 1);
  }
}

// Loads this warp's tile of u, delta, z or dout.
template <class T, class Value, class Shared>
__device__ __forceinline__ void stage_tokens(Shared& shared, const Lane& lane, const Stretch& chunk) {
  const Window& window = shared.windows[lane.warp];
  if (window.access == Access::kAbsent) return;
  const Patch patch(window, 0, chunk.first, shared.task.channels, chunk.steps);
  load_tile<T, std::same_as<Value, float>>(shared.tokens[lane.warp], patch, chunk.next);
}

// The same for its half of B or C.
template <class T, class Value, class Shared>
__device__ __forceinline__ void stage_couplings(Shared& shared, const Lane& lane, const Stretch& chunk,
                                                const Pass<Value>& pass) {
  const Window& window = shared.windows[kCouplings + lane.warp];
  const int skipped = std::same_as<Value, float> ? lane.warp % 2 * kHalfPass : 0;
  if (window.access == Access::kAbsent || pass.states <= skipped) return;
  const Patch patch(window, pass.first + skipped, chunk.first, min(pass.states - skipped, kHalfPass), chunk.steps);
  load_tile<T, std::same_as<Value, float>>(shared.couplings[lane.warp], patch, chunk.next);
}

// This lane's steps of B (coupling 0) or C (1) for state n of the pass. Only with kAnyForm may it be constant.
template <bool kAnyForm, class Value, class Shared>
__device__ __forceinline__ auto read_coupling(const Shared& shared, const ScanParams& p, int coupling, const Lane& lane,
                                              const Pass<Value>& pass, int n) {
  constexpr int kRun = Shared::kSteps / kSegments;
  const Task& task = shared.task;
  const auto read = [&](int half) {
    return read_segment<float>(shared.couplings[2 * coupling + half], n, lane.segment);
  };
  std::array<Value, kRun> values;
  const StateView& constant = coupling == 0 ? p.constant_B : p.constant_C;
  if (kAnyForm && constant.data != nullptr) {
    Value value{};
    if (lane.channel < task.channels)
      value = read_value<Value>(constant.at(0, task.first_channel + lane.channel, pass.first + n));
#pragma unroll
    for (int t = 0; t < kRun; ++t) values[t] = value;
  } else if constexpr (std::same_as<Value, float>) {
    values = read(0);  // the second half follows the first
  } else {
    const auto re = read(0), im = read(1);
#pragma unroll
    for (int t = 0; t < kRun; ++t) values[t] = {re[t], im[t]};
  }
  return values;
}

// Calls run.operator()<kAnyForm>(). A whole pass of real states with varying B and C gets code of its own, free of
// branches and with constant bounds.
template <class Value>
__device__ __forceinline__ void choose_form(const ScanParams& p, const Pass<Value>& pass, const auto& run) {
  if constexpr (std::same_as<Value, float>) {
    if (!p.has_constant && pass.states == pass.kStates) return run.template operator()<false>();
  }
  run.template operator()<true>();
}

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

}  // namespace sf::cuda::scan

// Defines kernels NAME_f32, NAME_f16 and NAME_bf16, which run Block<their element type>.
#define SF_SCAN_KERNEL(name, Block, Params)                                                                         \
  extern "C" __global__ void __launch_bounds__(sf::cuda::scan::kThreads, sf::cuda::scan::Block::Shared::kResidents) \
      name(const __grid_constant__ sf::cuda::scan::Params p) {                                                      \
    extern __shared__ uint4 shared_memory[];                                                                        \
    sf::cuda::scan::Block(p, shared_memory).run();                                                                  \
  }
#define SF_SCAN_KERNELS(name, Block, Params)                   \
  SF_SCAN_KERNEL(name##_f32, Block<float>, Params)             \
  SF_SCAN_KERNEL(name##_f16, Block<sf::cuda::Float16>, Params) \
  SF_SCAN_KERNEL(name##_bf16, Block<sf::cuda::BFloat16>, Params)
