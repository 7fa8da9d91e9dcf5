// How attention is cut into tasks on the CPU. docs/kernels/attention-cpu.md describes the schedule.
//
// A *unit* is one key head of one batch item. Its *rows* are the queries of every head that reads it, query by query,
// so that grouped heads share each block of keys. Whatever sets the order of a sum is chosen from the shapes alone,
// which is why any number of threads gives the same bits.
#pragma once

#include <cstdint>

#include "core/plan.hpp"
#include "cpu/blocks.hpp"
#include "cpu/device.hpp"
#include "cpu/matrix.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cpu {

// The order of the tasks. Units go in waves of about one for each thread, so that their data stays in the caches,
// and all units of a wave take a step before any takes the next, so that the longest steps can go first.
struct Waves {
  struct Task {
    int64_t wave, slot, unit, step;
  };

  Blocks units;
  int64_t steps = 0;

  int64_t tasks() const { return units.length * steps; }

  Task operator[](int64_t index) const {
    const int64_t wave = index / (units.size * steps);
    const Range members = units[wave];
    const int64_t place = index - members.begin * steps;
    const int64_t slot = place % members.size();
    return {.wave = wave, .slot = slot, .unit = members.begin + slot, .step = place / members.size()};
  }
};

struct AttentionPlan : Plan {
  int threads = 1;
  Waves waves;
  Blocks rows, keys;
  int64_t score_run = 0;  // channels of a score that are summed at a time, the same in both passes
  ScratchLayout layout;
  Scratch<float> scratch;  // one layout for each thread

  float* scratch_of(int worker, const Resources& resources) const {
    return resources[scratch] + worker * layout.floats();
  }
};

// A task takes one block of rows through one split of the key blocks.
struct AttentionForwardPlan : AttentionPlan {
  static constexpr int64_t kStripRows = 48;  // rows whose scores exist at one time

  Blocks splits;
  bool prefetch_keys = false;  // ask for a whole block before copying it, so that its cache misses overlap
  ScratchLayout::Part q, k_transposed, v, scores, out, statistics;

  // With several splits: (unit, split, row) rows of the unnormalised output, each ending in its maximum and sum.
  Scratch<float> partials;
  int64_t partial_pitch = 0;
};

// What the backward pass needs to know of a whole row.
struct RowTerms {
  float lse;
  float dout_dot_out;
};

// A task takes one block of keys through one split of the row blocks.
struct AttentionBackwardPlan : AttentionPlan {
  Blocks splits;
  ScratchLayout::Part k, k_transposed, v_transposed, dk, dv, q, dout, weights, dscores;

  int64_t pitch = 0;            // of dq_sums and partials
  Scratch<RowTerms> row_terms;  // (unit, row)
  Scratch<float> dq_sums;       // (slot of a wave, row)
  Scratch<int64_t> turns;       // (slot of a wave, row block): who may add to dq_sums next
  Scratch<float> partials;      // with several splits: (unit, split, dk or dv, key)
};

AttentionForwardPlan plan(const AttentionForward& problem, const Device& device);
AttentionBackwardPlan plan(const AttentionBackward& problem, const Device& device);

void launch(const AttentionForward& problem, const AttentionForwardPlan& plan, const Device& device,
            const Resources& resources);
void launch(const AttentionBackward& problem, const AttentionBackwardPlan& plan, const Device& device,
            const Resources& resources);

SF_DECLARE_PER_ISA(void attention_forward(const AttentionForward&, const AttentionForwardPlan&, const Resources&);)
SF_DECLARE_PER_ISA(void attention_backward(const AttentionBackward&, const AttentionBackwardPlan&, const Resources&);)

}  // namespace sf::cpu
