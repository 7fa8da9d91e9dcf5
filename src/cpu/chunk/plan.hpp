// How a ChunkScan is cut into tasks.
//
// The columns of a state are independent. A *strip* is one block of one value head's columns, and a task takes a run
// of one key head's strips through one sequence, so that they share the work on q and k.
#pragma once

#include <cstdint>

#include "core/plan.hpp"
#include "cpu/chunk/scan.hpp"
#include "cpu/device.hpp"
#include "cpu/matrix.hpp"

namespace sf::cpu {

inline constexpr int64_t kChunk = 32;      // tokens in a step
inline constexpr int64_t kSpanChunks = 4;  // steps between checkpoints
inline constexpr int64_t kSpan = kSpanChunks * kChunk;
inline constexpr int64_t kGateTokens = 64;  // tokens in a task of the passes over the gates

// A plan that starts by computing g and beta, each as (value_heads, tokens).
struct GatedPlan : Plan {
  int threads = 1;
  Scratch<float> g, beta;

  // Sets the threads for `tasks` tasks and reserves the gates.
  void prepare(const ChunkScan& p, const Device& device, int64_t tasks);
};

struct ChunkPlan : GatedPlan {
  Blocks columns;  // of a value head
  Blocks runs;     // of a key head's strips

  // One thread's scratch. `keys` to `updates` hold a chunk, or in the backward pass each chunk of a span.
  ScratchLayout layout;
  Scratch<float> scratch;
  ScratchLayout::Part keys, norms, gram, factors, weights, residuals, updates;
  ScratchLayout::Part recalled, z, skip;
  ScratchLayout::Part carried;  // what each strip of a run hands from chunk to chunk: S forward, dS backward

  int64_t tasks(const ChunkScan& p) const { return p.sequences * p.heads() * runs.count(); }

  float* scratch_of(int worker, const Resources& resources) const {
    return resources[scratch] + worker * layout.floats();
  }
};

struct ChunkBackwardPlan : ChunkPlan {
  ScratchLayout::Part states, dkeys, dgram;  // for each chunk of a span
  ScratchLayout::Part drows, dcolumns, dproducts, dstep_keys;

  // Terms of the gradients that tasks have in common, added up in a fixed order at the end.
  Scratch<float> dg_shares, dbeta_shares;     // (column block, value_heads, tokens)
  Scratch<float> drate_shares, dbias_shares;  // (block of kGateTokens, value_heads)
  Scratch<float> dkey_shares;                 // with several runs: (q or k, heads, run, tokens, key_pitch)
  Scratch<float> dskip_shares;                // (sequences, value_heads, value_pitch)
  int64_t key_pitch = 0;
  int64_t value_pitch = 0;
};

// A sequence of n tokens has (n - 1) / kSpan checkpoints, so a batch item has at most this many however it is packed.
inline int64_t checkpoints_per_item(const ChunkScan& p) { return p.length > 0 ? (p.length - 1) / kSpan : 0; }

// `name` is the kernel's, less its ISA.
ChunkPlan plan_chunks(const ChunkForward& p, const Device& device, const char* name);
ChunkBackwardPlan plan_chunks(const ChunkBackward& p, const Device& device, const char* name);

SF_DECLARE_PER_ISA(void chunk_forward(const ChunkForward& p, const ChunkPlan& plan, const Resources& resources);)
SF_DECLARE_PER_ISA(void chunk_backward(const ChunkBackward& p, const ChunkBackwardPlan& plan,
                                       const Resources& resources);)

}  // namespace sf::cpu
