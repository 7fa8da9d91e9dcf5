// One task's view of the tensors and of its thread's scratch, and the parts of a chunk step that both passes run.
//
// Values have a row for each token. Queries and keys have a column for each, which is the form that their products
// need on the right. A short chunk is padded with tokens that leave the state alone.
#pragma once

#include <cstdint>

#include "cpu/chunk/plan.hpp"
#include "cpu/prefetcher.hpp"
#include "cpu/simd/gemm.hpp"
#include "cpu/simd/tile.hpp"

namespace sf::cpu::SF_ISA {

struct Strip {
  int64_t head = 0;
  int64_t block = 0;
  Range columns;
  Matrix carried;

  int64_t width() const { return columns.size(); }
};

// A chunk's tokens within their batch item, and its matrices.
struct Chunk {
  Range tokens;

  // Shared by a run's strips.
  Matrix keys;   // [Q' K']
  float* norms;  // what normalising multiplied each of those columns by
  Matrix gram;   // Q K' over K K'; only the lower triangles count

  // Of the present strip.
  float* gamma;  // the decay from the chunk's start through each token
  float* beta;
  Matrix decay;      // G: from after token j through token i, and zero for j > i
  Matrix scores;     // P = Q K' * G
  Matrix lower;      // L = -beta K K' * G; only the strict lower triangle counts
  Matrix residuals;  // R = V - gamma K S, or V if the scan does not correct
  Matrix updates;    // N = beta R + L N

  const float* remaining() const { return decay[kChunk - 1]; }  // e: from after each token to the chunk's end
  float total_decay() const { return gamma[kChunk - 1]; }
};

class ChunkTask {
 public:
  ChunkTask(const ChunkScan& scan, const ChunkPlan& plan, const Resources& resources, int64_t index, int worker);

 protected:
  int64_t chunks() const { return ceil_div(sequence_.tokens.size(), kChunk); }
  Range tokens_of(int64_t chunk) const;  // empty outside the sequence
  Chunk chunk_at(int64_t index, int64_t slot) const;
  Strip strip_at(int64_t index) const;

  // Where the gates of a strip's head and a chunk start in an array of (value_heads, tokens).
  int64_t gate_offset(const Strip& strip, const Chunk& chunk) const {
    return strip.head * scan_.tokens() + sequence_.item * scan_.length + chunk.tokens.begin;
  }

  Strided rows_of(const Tensor& tensor, Range tokens, int64_t head, int64_t column = 0) const {
    return strided(tensor, 1, 3, sequence_.item, tokens.begin, head, column);
  }

  Region key_region(const Tensor& tensor, Range tokens) const;
  Region value_region(const Tensor& tensor, Range tokens, const Strip& strip) const;

  void load_values(const Tensor& tensor, const Chunk& chunk, const Strip& strip, Matrix target, float factor = 1) const;
  void store_values(Matrix source, const Chunk& chunk, const Strip& strip, const Tensor& tensor,
                    float factor = 1) const;

  // A tensor that was left out reads as zeros, and is not written.
  void load_state(const Tensor& tensor, const Strip& strip, Matrix target) const;
  void store_state(Matrix source, const Strip& strip, const Tensor& tensor) const;

  // The state before a span other than the sequence's first.
  Strided checkpoint(int64_t span, const Strip& strip) const;

  // Fills the part of `chunk` that strips share.
  void load_keys(const Chunk& chunk) const;

  // Fills the rest, from the state before the chunk. With `query`, leaves Q S at the top of recalled_.
  void solve(const Chunk& chunk, const Strip& strip, Matrix state, bool query);

  // After solve(): turns Q S into gamma Q S + P N + skip V.
  void finish_outputs(const Chunk& chunk, const Strip& strip) const;

  // After solve(): moves the state to the chunk's end.
  void advance(const Chunk& chunk, const Strip& strip, Matrix state);

  const float* load_skip(const Strip& strip) const;

  const ChunkScan& scan_;
  const ChunkPlan& shared_plan_;
  const Resources& resources_;
  float* scratch_;
  int64_t sequence_index_, head_, run_;
  Sequence sequence_;
  Range strips_;
  Matrix recalled_, z_;
  Prefetcher prefetcher_;  // advanced by the products with a state

 private:
  Region region(const Tensor& tensor, Range tokens, int64_t head, Range columns) const;
  void load_gates(const Chunk& chunk, const Strip& strip) const;
};

// Solves x = x + lower x in place, for a strictly lower triangle of kChunk x kChunk; the rest of it is not read.
// Substitution is the recurrence's own order of work, so it is stable wherever the recurrence is.
void substitute(LeftFactor lower, Matrix x, int64_t columns);

// The lower triangle of a product of kChunk x kChunk. What lies above it is either the product's own or zero.
void multiply_lower_half(LeftFactor a, Matrix b, Matrix c, int64_t depth);

// c += a b, for `a` of kChunk x kChunk that is zero above its diagonal, or below it.
void add_lower_product(LeftFactor a, Matrix b, Matrix c, int64_t columns);
void add_upper_product(LeftFactor a, Matrix b, Matrix c, int64_t columns);

// Zeros some tokens of a tensor of (batch, length, heads) or (batch, length, heads, size), unless it was left out.
void zero_tokens(const Tensor& tensor, const Sequence& sequence);

}  // namespace sf::cpu::SF_ISA
