// The arguments and workspace of the chunk kernels, which serve the delta rule and SSD alike. SSD is the delta rule
// without its solve, with q = C, k = B, v = x, beta = t and g = t A. docs/kernels/chunk-cuda.md has the maths.
#pragma once

#include <cstdint>

#include "core/integer.hpp"
#include "cuda/common/operand.hpp"
#include "cuda/driver/tensor_map.hpp"

namespace sf::cuda::matrix_scan {

// The tokens of a chunk, and the width of the panels that key and value sizes are cut into: all tiles are square.
inline constexpr int kChunk = 64;
inline constexpr int kTileBytes = kChunk * kChunk * 2;

inline constexpr float kNormEpsilon = 1e-6F;

inline constexpr int kGroupThreads = 128;
inline constexpr int kGradientThreads = 2 * kGroupThreads;
constexpr int sweep_threads(bool hopper) { return (hopper ? 3 : 2) * kGroupThreads; }
inline constexpr int kRowThreads = 128;
inline constexpr int kRowWarps = kRowThreads / 32;

// A 16-bit tile, as [group of 8 columns][row][pair]. A warp writes 128 bytes of it at a time straight from its
// registers, and the tensor cores read it as it lies.
struct alignas(16) StoredTile {
  uint32_t pairs[kChunk / 8][kChunk][4];
};

// What rounding to 16 bits took from a warpgroup's tile, a byte for each element, in units that each thread chooses.
struct alignas(16) Residuals {
  uint32_t bytes[kChunk / 16][kGroupThreads][2];
  float units[kGroupThreads];
};

// How a chunk's operands are rounded.
enum class Precision : int32_t {
  kPlain,  // to 16 bits
  kSplit,  // to a high and a low part: its keys are so alike that the terms of its sums cancel
  kFull,   // the state too: the chunk reflects more than it forgets, so an error there would last
};

// The per-token numbers of one chunk and value head. q and k are never rescaled: their norms ride on these. gamma is
// the decay from the chunk's start to a token, and e that from there to its end.
struct alignas(16) Scalars {
  float key_in[kChunk];      // gamma * key_norm
  float key_out[kChunk];     // e * key_norm * beta
  float log2_decay[kChunk];  // summed from the chunk's start, without the tokens that reset the state
  float key_norm[kChunk];    // 1 / |k|, or 1
  float beta[kChunk];
  int8_t reset[kChunk];  // the latest token up to this one that starts from a zero state, or -1
  float decay;           // of the whole chunk
  Precision precision;
};

struct alignas(16) TokenNumbers {
  float of[kChunk];
};

// What two panels of keys add to the gradients of a chunk's gates.
struct GateTerms {
  float from_here[kChunk];   // to the log decay of this token and all before it
  float after_here[kChunk];  // to that of all tokens after this one
  float beta[kChunk];
};

struct Sequences {
  const void* bounds;  // cu_seqlens, or null
  int64_t bounds_stride;
  int64_t bounds_are_64_bit;
  int64_t count;
  int64_t length;

  // Each chunk has a slot in the workspace. A packed sequence leaves at most one unused.
  SF_HOST_DEVICE int64_t slots() const {
    return bounds != nullptr && count > 0 ? length / kChunk + count : count * ceil_div(length, kChunk);
  }
};

// How a token's log decay and beta come from the inputs:
//
//     step = clamp(softplus(g + bias), least, most)      log decay = rate * step
struct Gates {
  Operand<3> g, beta, seq_idx;
  Operand<1> rate, bias;
  int32_t softplus;
  int32_t rate_is_log;   // the rate is -exp() of the tensor
  int32_t beta_is_step;  // SSD
  float sigmoid_gain;    // 0: beta is taken as it comes
  float least, most;
};

struct Inputs {
  Operand<4> q, k, v;
  Sequences sequences;
  Gates gates;
  int32_t heads, value_heads, key_size, value_size;
  int32_t normalize;
  float scale;

  SF_HOST_DEVICE int group() const { return value_heads / heads; }
  SF_HOST_DEVICE int key_panels() const { return key_size <= 128 ? ceil_div(key_size, kChunk) : 4; }
  SF_HOST_DEVICE int key_pairs() const { return ceil_div(key_panels(), 2); }
  SF_HOST_DEVICE int value_panels() const { return ceil_div(value_size, kChunk); }
};

// Arrays over [slot][value head], unless they say otherwise. The delta rule alone has those marked *.
struct Workspace {
  Scalars* scalars;
  StoredTile* inverse;  // * T, over [high, low]; the low part only for a chunk that is not plain

  // The backward pass alone, each also over [value panel]:
  StoredTile* states;           // S^T at the chunk's start, over [key panel]
  StoredTile* state_gradients;  // its gradient D^T at the chunk's end, likewise
  Residuals* state_residuals;   // of both, over [key panel][S, D]; null unless the call brings an S and a D
  StoredTile* writes;           // * N^T
  Residuals* write_residuals;   // * over [N^T, dV^T], for a chunk that is not plain
  // and not:
  TokenNumbers* query_norms;  // * scale / |q|, or scale
  GateTerms* gate_terms;      // over [pair of key panels]
  float* rate_terms;          // over [rate, bias]
  float* skip_terms;          // [sequence][value head][segment][value, in whole panels]

  // A pass that splits time. A segment turns S into M S + S0, and D into M^T D + D0. Both are over
  // [sequence][value head][segment][direction], where S's way is the first.
  float* segment_states;  // [value][key]: S0 or D0, and after the link kernel the S or D that the segment starts from
  float* segment_maps;    // * M^T or M; SSD's is just the segment's decay
};

// Hopper's copy engine reads the tensors through these.
struct Maps {
  TensorMap q, k, v, dout, dv;
};

// How a pass shares a sequence's chunks between blocks, when one block each would leave the GPU idle.
struct Split {
  static constexpr int kShares = 16;

  int32_t segments = 1;
  int32_t directions = 1;  // 2 in a backward pass

  // 0 for equal segments, which start from linked summaries. Otherwise there are two, and the first has this many of
  // kShares. The second catches up: it takes the state through the first, which is quicker without the outputs.
  int32_t lead = 0;

  SF_HOST_DEVICE bool links() const { return segments > 1 && lead == 0; }

  // Its index in the workspace. A stream is a value head of a sequence.
  SF_HOST_DEVICE int64_t summary(int64_t stream, int segment, int direction) const {
    return (stream * segments + segment) * directions + direction;
  }
};

// What differs between the launches of one pass.
struct Sweep {
  int32_t stages = 1;
  int32_t summarizes = 0;  // it finds each segment's S0, D0 and M, and keeps nothing else
  int32_t prepares = 0;    // each chunk has a stage to itself, and is prepared there and not in the workspace
};

inline constexpr int kLinkKeys = 2 * kChunk;  // at most
inline constexpr int kLinkValues = 8;         // of a block, which has a warp for each

// One struct serves every kernel. States are (sequences, value heads, keys, values).
struct Params {
  Inputs in;
  Workspace work;
  Operand<4> initial_state, final_state, out, z;
  Operand<2> skip;
  Operand<4> dout, dfinal_state, dinitial_state, dq, dk, dv, dz;
  Operand<3> dg, dbeta;
  Operand<1> drate, dbias;
  Operand<2> dskip;
  int32_t skip_per_head;
  int32_t group;  // in.group(), without the division
  Split split;
  Sweep sweep;
  Maps maps;
};

// Shared memory. The kernels assert that their structs agree.
inline constexpr int kStageHeaderBytes = 2048;

// A sweep's stage holds q, k and a panel of values, and then T or, on SSD's way back, x.
constexpr int sweep_stage_bytes(int key_panels, bool solves, bool backward, bool hopper) {
  const int more_tiles = solves ? (hopper ? 2 : 1) : backward ? 1 : 0;
  return kStageHeaderBytes + (2 * key_panels + 1 + more_tiles) * kTileBytes;
}
constexpr int sweep_score_bytes(bool solves, bool hopper) { return (hopper ? 2 : 1) * (solves ? 2 : 1) * kTileBytes; }
constexpr bool can_catch_up(int key_panels, bool hopper) { return hopper && key_panels <= 2; }
constexpr bool can_prepare(int key_panels, bool hopper) { return hopper && key_panels <= 2; }
constexpr int gradient_bytes(bool solves, bool hopper) {
  return (hopper ? (solves ? 222 : 208) : solves ? 99 : 91) * 1024;
}

// Zeroes the tokens past the last packed sequence.
struct ClearParams {
  static constexpr int kMostTensors = 6;

  Sequences sequences;
  Operand<4> tensors[kMostTensors];
  int32_t heads[kMostTensors];  // 0 for one that is absent
  int32_t sizes[kMostTensors];
};

}  // namespace sf::cuda::matrix_scan
