// The one recurrence that the CPU's chunk kernels run, for the delta rule and for SSD alike. With a state S of
// key_size x value_size for each sequence and value head, token by token:
//
//     S   = exp(g) S
//     S   = S + k (beta (v - S'k))'          without `corrects`, S + k (beta v)'
//     out = (scale S'q + skip v) silu(z)
//
// docs/kernels/chunk-cpu.md has the maths of a chunk and the schedule.
#pragma once

#include <cstdint>
#include <limits>

#include "cpu/blocks.hpp"
#include "ops/matrix_scan.hpp"

namespace sf::cpu {

// Where g and beta come from. Any tensor may be left out.
//
//     t    = step + bias, through softplus if asked, then clamped
//     g    = rate t
//     beta = t if step_is_beta, else the tensor, through beta_gain * sigmoid if asked
struct Gates {
  Tensor step, beta;  // (batch, length, value_heads)
  Tensor bias, rate;  // (value_heads)
  bool softplus = false;
  float least = -std::numeric_limits<float>::infinity();
  float most = std::numeric_limits<float>::infinity();
  bool rate_is_log = false;  // the tensor holds log(-rate)
  bool step_is_beta = false;
  bool beta_sigmoid = false;
  float beta_gain = 1;
};

struct ChunkScan : MatrixScan {
  Tensor q, k;                        // (batch, length, heads, key_size)
  Tensor v, z;                        // (batch, length, value_heads, value_size); z is optional
  Tensor skip;                        // optional; (value_heads, value_size)
  Tensor seq_idx;                     // optional; g is minus infinity where it changes
  Tensor initial_state, checkpoints;  // optional; states are (sequences, value_heads, key_size, value_size)
  Gates gates;
  float scale = 1;
  bool normalize_qk = false;
  bool corrects = false;

  int64_t heads() const { return q.shape[2]; }
  int64_t value_heads() const { return v.shape[2]; }
  int64_t group() const { return heads() > 0 ? value_heads() / heads() : 1; }
  int64_t key_size() const { return q.shape[3]; }
  int64_t value_size() const { return v.shape[3]; }
  int64_t tokens() const { return batch * length; }
};

struct ChunkForward : ChunkScan {
  Tensor out, final_state;
};

struct ChunkBackward : ChunkScan {
  Tensor dout, dfinal_state;
  Tensor dq, dk, dv, dz, dinitial_state, dstep, dbeta, dbias, drate;
  Tensor dskip;
  bool skip_per_head = false;  // dskip takes the sum over a head
};

// Where a sequence lies: its batch item, and its tokens within that.
struct Sequence {
  int64_t item = 0;
  Range tokens;
};

inline Sequence sequence_at(const MatrixScan& p, int64_t index) {
  if (!p.cu_seqlens) return {index, {0, p.length}};
  const int64_t stride = p.cu_seqlens.strides[0];
  return {0, {index_at(p.cu_seqlens, index * stride), index_at(p.cu_seqlens, (index + 1) * stride)}};
}

// The tokens that belong to a sequence, over all batch items. Only a packed batch has others, at its end.
inline int64_t used_tokens(const MatrixScan& p) {
  return p.cu_seqlens ? index_at(p.cu_seqlens, p.sequences * p.cu_seqlens.strides[0]) : p.batch * p.length;
}

inline Sequence spare_tokens(const MatrixScan& p) { return {0, {p.cu_seqlens ? used_tokens(p) : p.length, p.length}}; }

}  // namespace sf::cpu
