// What the host and the selective scan's kernels agree on: tile sizes, parameters and shared memory.
// docs/kernels/selective-scan-cuda.md has the schedule.
#pragma once

#include <cstdint>

#include "core/integer.hpp"
#include "cuda/common/operand.hpp"

namespace sf::cuda::scan {

// A block walks one sequence, or one piece of it, chunk by chunk, and in each chunk takes its tiles of kTileChannels
// channels one after another. Eight lanes share a channel, and each takes one segment of the chunk's steps. A step is a
// token, counted in the scan's direction.
inline constexpr int kWarps = 4;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kSegments = 8;
inline constexpr int kWarpChannels = 32 / kSegments;
inline constexpr int kTileChannels = kWarps * kWarpChannels;
inline constexpr int kMostTiles = 8;  // of a block
inline constexpr int kLongChunk = 128;
inline constexpr int kShortChunk = 64;

// The backward pass's chunk, and so the distance between checkpoints. Long ones spend less on the scan across lanes,
// but only real 16-bit scans have the registers and shared memory for them.
SF_HOST_DEVICE constexpr int checkpoint_steps(int element_bytes, int parts) {
  return element_bytes * parts == 2 ? kLongChunk : kShortChunk;
}

// A pass over a chunk covers this many floats of each channel's state. Each warp loads half a pass of B or of C.
inline constexpr int kPassFloats = 16;
inline constexpr int kHalfPass = kPassFloats / 2;

// A tensor with a time axis, as rows (channels or states) by tokens. Strides are in bytes.
struct TokenView {
  char* data;
  const char* end;  // of the tensor's memory
  int64_t batch, group, share, row, token;
  bool present;
};

// Floats by sequence, channel and state; an axis that the tensor lacks has stride 0. An imaginary part follows its
// real part.
struct StateView {
  float* data;  // null if left out
  int64_t sequence, channel, state;

  SF_HOST_DEVICE float* at(int64_t s, int64_t c, int64_t n) const {
    return data + s * sequence + c * channel + n * state;
  }
};

// The order of a kernel's TokenViews. Where one warp moves a whole tile, warp w takes the w-th of each four.
enum View : uint8_t {
  kU,
  kDelta,
  kZ,
  kOutOrDout,
  kCouplings,  // B's halves, then C's: the first and last eight states of a pass, or real and imaginary parts
  kForwardViews = kCouplings + kWarps,
  kGradients = kForwardViews,  // du, ddelta, dz and out
  kBackwardViews = kGradients + kWarps,
};

struct ScanParams {
  StateView A, D, delta_bias, initial_state;
  StateView constant_B, constant_C;  // null for one that varies
  StateView checkpoints;             // `sequence` is the stride between slots
  StateView summaries, durations;    // by (sequence, piece): what a piece adds, and the sum of its dt
  uint32_t* handed;  // by (sequence, piece, group, share) if pieces run in turn, else null; zero at launch
  const int32_t* cu_seqlens;
  int64_t length;
  int64_t group_channels;
  int64_t row_checkpoints;  // slots for each batch item
  uint32_t sequences;       // with cu_seqlens, the blocks of one more sequence zero the spare tokens
  uint32_t pieces;          // of each sequence
  uint32_t groups;
  uint32_t piece_strips;  // sequences times groups, that one more included
  uint32_t shares;        // blocks that a group's channels are dealt out to
  int share_channels;
  int state;
  bool has_constant;  // B or C
  bool delta_softplus;
  bool reverse;
};

struct ForwardParams : ScanParams {
  TokenView views[kForwardViews];
  StateView final_state;
};

// For the backward pass, u is dout. In both, the last two couplings are the halves of the one that is needed.
struct SummaryParams : ScanParams {
  TokenView views[kForwardViews];
  bool for_backward;
};

// Gradients that are sums over all tokens. Blocks leave them by (sequence, piece), and the reduce kernel adds those.
enum Total : uint8_t { kTotalA, kTotalB, kTotalC, kTotalD, kTotalBias, kTotals };

// The gradients of a varying B and C are sums over a group's channels. A chain of `links` blocks adds to one buffer,
// each link after the one before it, and the reduce kernel adds the chains.
struct Relay {
  // Tokens lie side by side in runs of this many float4, each of which is four floats of the state.
  static constexpr int kRunTokens = 8;
  static constexpr int kQuads = kPassFloats / 4;
  static constexpr int kQuadFloats = 4 * kRunTokens;
  static constexpr int kRunFloats = 2 * kQuads * kQuadFloats;

  float* sums;  // (batch, groups, chains, passes, runs, B or C, kQuads, kRunTokens, 4); null if neither varies
  int64_t pass_floats;
  int64_t chain_floats;
  uint32_t chains;
  uint32_t links;

  // From the start of a pass to a token's first quad.
  static SF_HOST_DEVICE int64_t offset(uint64_t token, unsigned coupling) {
    return static_cast<int64_t>(token / kRunTokens * kRunFloats + (coupling * kRunFloats / 2 + token % kRunTokens * 4));
  }
};

// The backward grid holds bands of this many chains, link after link, so that a link starts well before the next.
inline constexpr uint32_t kChainsAbreast = 32;

struct BackwardParams : ScanParams {
  TokenView views[kBackwardViews];
  StateView dfinal_state, dinitial_state;
  StateView totals[kTotals];
  Relay relay;
  uint32_t* progress;  // for each block, the passes that it has added to its chain; zero at launch
};

inline constexpr int kReduceThreads = 256;

struct ReduceParams {
  StateView totals[kTotals];
  StateView gradients[kTotals];
  Operand<4> dB, dC;     // (batch, groups, state, length); null for one that is constant
  int64_t imaginary[2];  // of dB and dC
  Relay relay;
  const int32_t* last_boundary;  // of cu_seqlens, if given
  int64_t batch, groups, channels, length;
  int64_t pieces;                      // of all the sequences
  uint32_t first_blocks[kTotals + 1];  // of each total; the relay's come last
  int state;
  int parts;
};

// A block's part of the problem: one share of a group's channels, for one piece of a sequence.
struct Task {
  int64_t first_token, steps;
  int64_t first_channel;
  int64_t first_slot;  // of the piece's checkpoints, not counting one at its very start
  uint32_t sequence, piece, batch, group, share;
  int channels;
  uint32_t by_rows, whole;  // a bit for each view that is there: it is dense along time, or it is not
  bool is_shifted;          // one of the former is unaligned or reversed
};

// How a warp can walk a tile of a tensor; the first that applies is the fastest.
enum class Access : uint8_t { kStepVectors, kSteps, kRowVectors, kAny, kAbsent };

// A TokenView from one block's first row and first step, in the scan's direction.
struct alignas(16) Window {
  char* data;
  int64_t row, step;
  const char* end;
  Access access;
};

// Rows by steps in shared memory. Every 128 bytes of a row are followed by 16 of padding, and the pitch is an odd
// multiple of 16, which keeps the segments' vectors in different banks.
template <int kElementBytes, int kRowCount, int kStepCount>
struct Tile {
  static constexpr int kBytes = kElementBytes;
  static constexpr int kRows = kRowCount;
  static constexpr int kSteps = kStepCount;
  static constexpr int kPitch = (kSteps * kBytes / 128 * 9 | 1) * 16;

  // Offsets add up as long as the steps that are added share no bit.
  static SF_HOST_DEVICE constexpr unsigned offset(unsigned row, unsigned step) {
    return row * kPitch + step * kBytes + step * kBytes / 128 * 16;
  }

  alignas(16) char bytes[kRows * kPitch];
};

// What a block keeps for each of its channels, as rows of floats. The tables of states come last.
enum Row : uint8_t { kRateRows = 0, kDRow = kPassFloats, kBiasRow, kDSumRow, kBiasSumRow, kStateRows };

SF_HOST_DEVICE constexpr int channel_rows(int state, int parts, int tables) {
  return kStateRows + tables * state * parts;
}

template <int kBytes, int kParts>
struct ForwardShared {
  static constexpr bool kTuned = kParts == 1;  // complex scans are compiled with fewer ways through memory

  // Complex values take twice the registers and twice the room.
  static constexpr int kSteps = kParts == 1 ? kLongChunk : kShortChunk;
  static constexpr int kCheckpointSteps = checkpoint_steps(kBytes, kParts);
  static constexpr int kStateTables = kSteps / kCheckpointSteps;  // at a chunk's checkpoints, the one at its end first
  static constexpr int kResidents = 3;                            // blocks that a multiprocessor's registers must hold

  Task task;
  Window windows[kForwardViews];
  Tile<kBytes, kTileChannels, kSteps> tokens[kWarps];
  Tile<4, kHalfPass, kSteps> couplings[kWarps];
  // Followed by the channels' rows.
};

// Of the serial forward kernel. The padding keeps the vectors of neighbouring rows in different banks.
struct alignas(16) SerialShared {
  static constexpr int kChannels = 2 * kTileChannels;
  static constexpr int kSteps = 32;
  static constexpr int kResidents = 4;
  using Steps = float[kSteps + 4];

  Steps couplings[2][2 * kPassFloats];  // B and C, for this round and the next
  Steps dt[kChannels], inputs[kChannels];
};

// Each lane's share of a Total, for the states of one pass. A channel's lanes lie side by side.
using LaneSums = float[kPassFloats][kThreads + kWarpChannels];

template <int kBytes, int kParts>
struct BackwardShared {
  static constexpr bool kTuned = kParts == 1;
  static constexpr int kSteps = checkpoint_steps(kBytes, kParts);
  static constexpr int kCheckpointSteps = kSteps;
  static constexpr int kResidents = kSteps == kShortChunk && kParts == 1 ? 3 : 2;
  static constexpr int kStateTables = 1;  // the gradient of the state, between chunks

  Task task;
  float* chain_sums;
  const uint32_t* link_before;  // its progress; null if there is none
  Window windows[kBackwardViews];
  // A whole gradient replaces its input, and shifted rows go through one more tile.
  Tile<kBytes, kTileChannels, kSteps> tokens[kWarps + (kTuned ? 1 : 0)];
  Tile<4, kHalfPass, kSteps> couplings[kWarps];
  float starts[kWarps][kPassFloats][kWarpChannels];
  alignas(16) float coupling_sums[kPassFloats][2][kSteps + 16];  // dB and dC of this block's channels
  LaneSums dA;
  // Followed by extra_sums() LaneSums, then by the channels' rows.

  // A constant B or C has no use for its tiles, so its LaneSums lie there if they fit.
  static constexpr bool kSumsFitTiles = sizeof couplings / 2 >= sizeof(LaneSums);
  static SF_HOST_DEVICE constexpr int extra_sums(bool has_constant) { return has_constant && !kSumsFitTiles ? 2 : 0; }
};

}  // namespace sf::cuda::scan
