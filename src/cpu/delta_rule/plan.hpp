// The gated delta rule on the CPU: the chunked form is a ChunkScan, and the recurrent form has a kernel of its own.
#pragma once

#include "cpu/chunk/plan.hpp"
#include "ops/delta_rule/problem.hpp"

namespace sf::cpu {

// A task takes a few states, one after another, through their sequences.
struct DeltaStepPlan : GatedPlan {
  // Whether tasks work on the caller's states themselves: either axis is dense, and the same one in both.
  bool direct = false;
  bool values_first = false;  // rows of the state, as tasks see it, run along the keys

  Blocks states;  // of (sequences, value_heads)
  ScratchLayout layout;
  Scratch<float> scratch;  // one layout for each thread
  ScratchLayout::Part keys, values, state;
};

ChunkScan as_chunk_scan(const DeltaRule& p);

ChunkPlan plan(const DeltaRuleForward& p, const Device& device);
void launch(const DeltaRuleForward& p, const ChunkPlan& plan, const Device& device, const Resources& resources);

ChunkBackwardPlan plan(const DeltaRuleBackward& p, const Device& device);
void launch(const DeltaRuleBackward& p, const ChunkBackwardPlan& plan, const Device& device,
            const Resources& resources);

DeltaStepPlan plan(const DeltaRuleStep& p, const Device& device);
void launch(const DeltaRuleStep& p, const DeltaStepPlan& plan, const Device& device, const Resources& resources);

SF_DECLARE_PER_ISA(void delta_step(const DeltaRuleStep& p, const DeltaStepPlan& plan, const Resources& resources);)

}  // namespace sf::cpu
