// How attention is cut into tasks on the CPU. docs/kernels/attention-cpu.md describes the schedule.
//
// A *unit* is one key head of one sequence. Its *rows* are the queries of every head that reads it, query by query, so
// that grouped heads share each block of keys. An *item* is a sequence, or all of them if they are packed. Whatever
// sets the order of a sum is chosen from shapes and lengths alone, which is why any number of threads gives the same
// bits.
#pragma once

#include <cstdint>

#include "core/plan.hpp"
#include "cpu/blocks.hpp"
#include "cpu/device.hpp"
#include "cpu/matrix.hpp"
#include "cpu/matrix_unit.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cpu {

// The order of the tasks. The key heads of all items go in waves of about one for each thread, so that their data stays
// in the caches, and all of a wave take a step before any takes the next, so that the longest steps can go first.
struct Waves {
  struct Task {
    int64_t wave, slot, head, step;  // head is item * kv_heads + the key head
  };

  Blocks heads;
  int64_t steps = 0;

  int64_t tasks() const { return heads.length * steps; }

  Task operator[](int64_t index) const {
    const int64_t wave = index / (heads.size * steps);
    const Range members = heads[wave];
    const int64_t place = index - members.begin * steps;
    const int64_t slot = place % members.size();
    return {.wave = wave, .slot = slot, .head = members.begin + slot, .step = place / members.size()};
  }
};

struct ThreadScratch {
  ScratchLayout layout;
  Scratch<float> memory;  // one layout for each thread

  float* of(int worker, const Resources& resources) const { return resources[memory] + worker * layout.floats(); }
};

// The rows of an input that are packed for a matrix unit at a time.
inline constexpr int64_t kStagedRows = Packed::kDepth;

// What both forward kernels keep of their rows.
struct RowsPlan {
  ThreadScratch scratch;
  ScratchLayout::Part q, scores, out, statistics;
  Scratch<int64_t> numbering;

  // With several splits: rows of the unnormalised output, each ending in its maximum and sum.
  int64_t splits = 1;
  Scratch<float> partials;
  int64_t partial_pitch = 0;
};

// A task takes one block of a unit's rows through one split of the key blocks, which it copies.
struct TiledPlan : RowsPlan {
  static constexpr int64_t kMostStripRows = 48;

  const MatrixUnit* matrix_unit = nullptr;
  Blocks heads, rows, keys;
  int64_t strip_rows = 0;      // whose scores exist at one time
  bool prefetch_keys = false;  // ask for a whole block before copying it, so that its cache misses overlap
  ScratchLayout::Part k_transposed, v;

  // With a matrix unit, in place of q and those two.
  ScratchLayout::Part stage;
  struct {
    PackedPart q, k_transposed, v, weights;
  } packed;
};

// A task takes all rows of some units of a sequence through one split of its keys.
struct StreamPlan : RowsPlan {
  static constexpr int64_t kBlockKeys = 64;
  static constexpr int64_t kSplitStep = 32;  // a split is a whole number of these

  Blocks kv_heads;
  int64_t rows = 0;              // the most that a unit may have
  int64_t least_split_keys = 0;  // a short sequence takes fewer than `splits`
  ScratchLayout::Part copy;      // of a block of k or v whose rows are not dense
  Scratch<int64_t> finished;     // (sequence, block of key heads): the splits that are done
};

// Each sequence goes to one kernel, by its own number of rows.
struct AttentionForwardPlan : Plan {
  int threads = 1;
  bool tiles = false, streams = false;  // whether any sequence may go to each
  TiledPlan tiled;
  StreamPlan stream;
};

// What the backward pass needs to know of a whole row.
struct RowTerms {
  float lse;
  float mean_gradient;  // dout . out - dlse
  float factor = 1;     // makes a faint row's weights add up to one
};

// A task takes one block of a unit's keys through one split of the row blocks.
struct AttentionBackwardPlan : Plan {
  int threads = 1;
  const MatrixUnit* matrix_unit = nullptr;  // for the sequences that are not streamed
  Blocks heads, rows, keys;
  int64_t splits = 1;
  ThreadScratch scratch;
  ScratchLayout::Part k, k_transposed, v_transposed, dk, dv, q, dout, weights, dscores, cap_slopes, keeps;
  Scratch<int64_t> row_numbering, key_numbering;

  // With a matrix unit.
  ScratchLayout::Part dk_transposed, dv_transposed;
  struct {
    PackedPart k, k_transposed, v_transposed, q, q_transposed, dout, dout_transposed, scores_left, scores_right;
  } packed;

  int64_t item_rows = 0;
  int64_t pitch = 0;            // of dq_sums and partials
  int64_t slots = 0;            // those of two waves
  Scratch<RowTerms> row_terms;  // like lse
  Scratch<float> sink_terms;    // like lse: each row's share of dsinks
  Scratch<float> dq_sums;       // (slot, row of an item)
  Scratch<int64_t> finished;    // (slot): the tasks that are done with it
  Scratch<int64_t> turns;       // (item, key head, row block): the key block that may add to dq_sums next
  Scratch<float> partials;      // with several splits: (item, key head, split, dk or dv, key)
  Scratch<double> dbias_sums;   // (thread, row of a block, key of a block)
};

AttentionForwardPlan plan(const AttentionForward& problem, const Device& device);
AttentionBackwardPlan plan(const AttentionBackward& problem, const Device& device);

void launch(const AttentionForward& problem, const AttentionForwardPlan& plan, const Device& device,
            const Resources& resources);
void launch(const AttentionBackward& problem, const AttentionBackwardPlan& plan, const Device& device,
            const Resources& resources);

struct AttentionCall;

SF_DECLARE_PER_ISA(void attention_tiled(const AttentionCall&, const TiledPlan&, int threads, const Resources&);)
SF_DECLARE_PER_ISA(void attention_stream(const AttentionCall&, const StreamPlan&, int threads, const Resources&);)
SF_DECLARE_PER_ISA(void attention_backward(const AttentionBackward&, const AttentionBackwardPlan&, const Resources&);)

// For after attention_backward, whose row terms it reads.
SF_DECLARE_PER_ISA(void attention_dbias(const AttentionBackward&, const AttentionBackwardPlan&, const Resources&);)

}  // namespace sf::cpu
