// A block's part of the problem, and what it keeps for each of its channels from one chunk to the next.
#pragma once

#include "cuda/ptx/flags.cuh"
#include "cuda/selective_scan/recurrence.cuh"
#include "cuda/selective_scan/rows.cuh"

namespace sf::cuda::scan {

// `strip` counts (piece, sequence, group), the pieces in the order in which the pass needs them. Boundaries are
// clamped, so that no value of theirs leads outside the tensors.
template <Direction kTowards, int kCheckpointSteps>
__device__ __forceinline__ Task find_task(const ScanParams& p, uint32_t strip, uint32_t share) {
  const uint32_t turn = strip / p.piece_strips;
  Task task{.first_token = 0,
            .steps = p.length,
            .sequence = strip % p.piece_strips / p.groups,
            .piece = kTowards == Direction::kLater ? turn : p.pieces - 1 - turn,
            .group = strip % p.groups,
            .share = share};
  const int64_t in_group = int64_t{share} * p.share_channels;
  task.first_channel = task.group * p.group_channels + in_group;
  task.channels = min(p.group_channels - in_group, int64_t{p.share_channels});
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
__device__ __forceinline__ void open_task(const Params& p, Shared& shared, uint32_t strip, uint32_t share) {
  constexpr unsigned kViews = sizeof p.views / sizeof(TokenView);
  if (ptx::uniform(Lane().warp) == 0) {
    const unsigned index = min(threadIdx.x, kViews - 1);
    Task task = find_task<kTowards, Shared::kCheckpointSteps>(p, strip, share);
    const TokenView& view = p.views[index];
    const int64_t offset =
        task.batch * view.batch + task.group * view.group + share * view.share + token_of(p, task, 0) * view.token;
    Window window{
        .data = view.data + offset, .row = view.row, .step = p.reverse ? -view.token : view.token, .end = view.end};
    window.access = view.present ? fastest_access<T>(window, task.steps) : Access::kAbsent;

    const auto views_with = [](bool holds) { return __ballot_sync(kWholeWarp, threadIdx.x < kViews && holds); };
    bool by_rows = window.access == Access::kStepVectors || (Shared::kTuned && window.access == Access::kSteps);
    // A whole gradient passes through its input's tile, which can then not be filled ahead.
    if ((views_with(view.present && !by_rows) >> kGradients >> index & 1) != 0) by_rows = false;
    task.by_rows = views_with(by_rows);
    task.whole = views_with(view.present && !by_rows);
    task.is_shifted = views_with(by_rows && window.access == Access::kSteps) != 0;
    if (threadIdx.x < kViews) shared.windows[index] = window;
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

// Rows of floats in shared memory that belong to one channel, and so to one warp. A complex value takes two rows.
struct Column {
  float* data;

  __device__ __forceinline__ float& operator[](int row) const { return data[row * kWarpChannels]; }
  __device__ __forceinline__ Column from(int row) const { return {&(*this)[row]}; }

  template <class Value>
  __device__ __forceinline__ Value read(int n) const {
    return read_value<Value>(&(*this)[n * kPartsOf<Value>], kWarpChannels);
  }

  template <class Value>
  __device__ __forceinline__ void write(int n, Value value) const {
    write_value(value, &(*this)[n * kPartsOf<Value>], kWarpChannels);
  }
};

// A lane's channel in one of the block's tiles. The channel's lanes take turns at its states.
template <class Value>
class Channel {
 public:
  static constexpr int kParts = kPartsOf<Value>;

  // `rows` is where those of all the block's channels begin, `height` of them for each.
  __device__ __forceinline__ Channel(const Task& task, int first_of_tile, float* rows, int height) {
    const unsigned thread = ptx::fresh_thread_index();
    const int first_of_warp = first_of_tile + thread / 32 * kWarpChannels, in_warp = thread % kWarpChannels;
    column = {rows + first_of_warp * height + in_warp};
    index = task.first_channel + (first_of_warp + in_warp);
    exists = first_of_warp + in_warp < task.channels;
    segment = thread % 32 / kWarpChannels;
  }

  // Starts copying `count` of its states from `source` (null for zeros).
  __device__ __forceinline__ void request(Column to, const StateView& source, int64_t sequence, int first,
                                          int count) const {
    const float* from = source.at(sequence, index, first + segment);
#pragma unroll 1
    for (int n = segment; n < count; n += kSegments, from += kSegments * source.state) {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        ptx::copy_async<4>(&to[n * kParts + i], from + i, exists && source.data != nullptr);
      }
    }
  }

  __device__ __forceinline__ void store(Column from, const StateView& target, int64_t sequence, int count) const {
    if (target.data == nullptr || !exists) return;
    float* to = target.at(sequence, index, segment);
#pragma unroll 1
    for (int n = segment; n < count; n += kSegments, to += kSegments * target.state) {
      write_value(from.read<Value>(n), to);
    }
  }

  // Starts copying its D and delta_bias, and clears the sums of their gradients.
  __device__ __forceinline__ void request_scalars(const ScanParams& p) const {
    const StateView& source = segment == 0 ? p.D : p.delta_bias;
    if (segment >= kStateRows - kDRow) return;
    ptx::copy_async<4>(&column[kDRow + segment], source.at(0, index, 0),
                       segment < kDSumRow - kDRow && exists && source.data != nullptr);
  }

  __device__ __forceinline__ Column states() const { return column.from(kStateRows); }

  Column column;
  int64_t index;
  bool exists;
  int segment;
};

// Takes the channel's states across the pieces that come before this block's, going that way.
template <Direction kTowards>
__device__ __forceinline__ void cross_pieces(const Channel<float>& channel, const ScanParams& p, const Task& task) {
  constexpr bool kLater = kTowards == Direction::kLater;
  const uint32_t pieces = kLater ? task.piece : p.pieces - 1 - task.piece;
  if (pieces == 0 || !channel.exists) return;
  ptx::wait_for_copies();
#pragma unroll 1
  for (int n = channel.segment; n < p.state; n += kSegments) {
    const float A = *p.A.at(0, channel.index, n);
    const int64_t first = piece_index(p, task, kLater ? 0 : p.pieces - 1);
    const float* added = p.summaries.at(first, channel.index, n);
    const float* duration = p.durations.at(first, channel.index, 0);
    float& value = channel.states()[n];
#pragma unroll 2
    for (uint32_t i = 0; i < pieces; ++i) {
      value = fmaf(decay(__ldg(duration), A), value, __ldg(added));
      added += kLater ? p.summaries.sequence : -p.summaries.sequence;
      duration += kLater ? p.durations.sequence : -p.durations.sequence;
    }
  }
}

__device__ __forceinline__ uint32_t* handed_flag(const ScanParams& p, const Task& task, uint32_t piece) {
  return p.handed + (piece_index(p, task, piece) * p.groups + task.group) * p.shares + task.share;
}

// Starts filling the block's states with what enters its piece, given what enters the sequence. channel_of(first) gives
// this lane's Channel in the tile that begins there, and also(channel) runs after each.
template <Direction kTowards>
__device__ __forceinline__ void enter_piece(const auto& channel_of, const StateView& given, const ScanParams& p,
                                            const Task& task, const auto& also) {
  constexpr bool kLater = kTowards == Direction::kLater;
  const bool is_handed = p.handed != nullptr && task.piece != (kLater ? 0 : p.pieces - 1);
  const uint32_t before = kLater ? task.piece - 1 : task.piece + 1;
  if (is_handed) {
    while (ptx::load_acquire(handed_flag(p, task, before)) == 0) __nanosleep(200);
  }
  __syncthreads();  // the compiler takes nothing less as proof that each warp is together again
#pragma unroll 1
  for (int first = 0; first < task.channels; first += kTileChannels) {
    const auto channel = channel_of(first);
    channel.request_scalars(p);
    channel.request(channel.states(), is_handed ? p.summaries : given,
                    is_handed ? piece_index(p, task, before) : task.sequence, 0, p.state);
    if constexpr (channel.kParts == 1) {
      if (p.handed == nullptr) cross_pieces<kTowards>(channel, p, task);
    }
    also(channel);
  }
}

// Passes on what leaves the piece: to `result` at the sequence's end, else to the next piece if that waits for it.
template <Direction kTowards>
__device__ __forceinline__ void leave_piece(const auto& channel_of, const StateView& result, const ScanParams& p,
                                            const Task& task) {
  const bool is_last = task.piece == (kTowards == Direction::kLater ? p.pieces - 1 : 0);
  if (!is_last && p.handed == nullptr) return;
  __syncwarp();
#pragma unroll 1
  for (int first = 0; first < task.channels; first += kTileChannels) {
    const auto channel = channel_of(first);
    channel.store(channel.states(), is_last ? result : p.summaries,
                  is_last ? task.sequence : piece_index(p, task, task.piece), p.state);
  }
  if (is_last) return;
  __syncthreads();
  if (threadIdx.x == 0) ptx::store_release(handed_flag(p, task, task.piece), 1);
}

}  // namespace sf::cuda::scan
