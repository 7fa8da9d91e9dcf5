// The arguments and workspace of the chunk kernels, which serve the delta rule and SSD alike. SSD is the delta rule
// without its solve, with q = C, k = B, v = x, beta = t and g = t A. docs/kernels/chunk-cuda.md has the maths.
#pragma once

#include <cstdint>

#include "core/integer.hpp"
#include "cuda/common/operand.hpp"

namespace sf::cuda::matrix_scan {

// The tokens of a chunk, and the width of the panels that key and value sizes are cut into: all tiles are square.
inline constexpr int kChunk = 64;
inline constexpr int kTileBytes = kChunk * kChunk * 2;

inline constexpr float kNormEpsilon = 1e-6F;

// A 16-bit tile in the workspace, as [group of 8 columns][row][pair]. A warp writes 128 bytes of it at a time straight
// from its registers, and any 16 bytes are a piece of one row.
struct alignas(16) StoredTile {
  uint32_t pairs[kChunk / 8][kChunk][4];
};

// What a sweep needs of each token. With the decays gamma from the chunk's start and e to its end:
struct alignas(16) Weights {
  float query_in[kChunk];  // gamma * query_norm
  float key_in[kChunk];    // gamma * key_norm * beta
  float key_out[kChunk];   // e * key_norm
  float beta[kChunk];
};

// The per-token numbers of one chunk and value head. q and k are never rescaled: their norms ride on these.
struct alignas(16) Scalars {
  Weights weights;
  float log2_decay[kChunk];  // summed from the chunk's start, without the tokens that reset the state
  float query_norm[kChunk];  // scale / |q|, or scale
  float key_norm[kChunk];    // 1 / |k|, or 1
  int8_t reset[kChunk];      // the latest token up to this one that starts from a zero state, or -1
  float decay;               // of the whole chunk
};

// What one panel of keys adds to the gradients of a chunk's log decays.
struct GateTerms {
  float from_here[kChunk];   // to the log decay of this token and all before it
  float after_here[kChunk];  // to that of all tokens after this one
  float everywhere[kChunk];  // to that of all tokens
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
  SF_HOST_DEVICE int beta_parts() const { return round_up(key_panels(), 2); }
  SF_HOST_DEVICE int value_panels() const { return ceil_div(value_size, kChunk); }
};

// Arrays over [slot][value head], unless they say otherwise.
struct Workspace {
  Scalars* scalars;
  StoredTile* scores;   // P
  StoredTile* inverse;  // T; unused by SSD

  // The backward pass alone, each also over [value panel]:
  StoredTile* states;           // S^T at the chunk's start, over [key panel]
  StoredTile* state_gradients;  // its gradient at the chunk's end, likewise
  StoredTile* writes;           // N^T
  StoredTile* write_gradients;  // Z
  // and not:
  GateTerms* gate_terms;  // over [key panel]
  float* beta_terms;      // over [warpgroup of each pass][token]
  float* rate_terms;      // over [rate, bias]
  float* skip_terms;      // [sequence][value head][value, in whole panels]

  // A forward pass that splits time. A segment turns S^T into S^T M + S0^T; over [sequence][value head][segment]:
  float* segment_states;     // S0^T: [value panel][key panel][accumulator value][thread]
  StoredTile* segment_maps;  // M: [key panel][key panel]
};

inline constexpr int kGroupThreads = 128;
inline constexpr int kLoaderThreads = 64;
inline constexpr int kSweepThreads = kGroupThreads + kLoaderThreads;
inline constexpr int kGradientThreads = 2 * kGroupThreads;
inline constexpr int kPreparedHeads = 4;  // value heads that share one block's products of q and k
inline constexpr int kRowThreads = 128;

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
  int32_t segments;  // per sequence
  int32_t stages;    // of the kernel's loads
};

// Shared memory. The kernels assert that their structs agree.
constexpr int prepare_bytes(int key_panels) { return 2 * key_panels * kTileBytes + 13 * 1024; }
constexpr int sweep_stage_bytes(int key_panels, bool has_third_tile) {
  return (2 * key_panels + 2 + (has_third_tile ? 1 : 0)) * kTileBytes + static_cast<int>(sizeof(Weights));
}
inline constexpr int kGradientFixedBytes = 4 * kTileBytes + 1024;
inline constexpr int kGradientStageBytes = 8 * kTileBytes + 2048;

// Zeroes the tokens past the last packed sequence.
struct ClearParams {
  static constexpr int kMostTensors = 6;

  Sequences sequences;
  Operand<4> tensors[kMostTensors];
  int32_t heads[kMostTensors];  // 0 for one that is absent
  int32_t sizes[kMostTensors];
};

}  // namespace sf::cuda::matrix_scan
