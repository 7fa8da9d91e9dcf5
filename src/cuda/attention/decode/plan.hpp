// Attention with few query rows over many keys: how the keys are shared out, and the workspace in which parts meet.
#pragma once

#include "core/plan.hpp"
#include "cuda/attention/decode/params.hpp"
#include "cuda/driver/device.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cuda::attention::decode {

// The ints are those of Params.
struct ForwardPlan : Plan {
  int shares = 0;
  int splits = 0;
  int least_tiles = 1;
  int item_rows = 0;
  int lookahead = 0;
  int head_start = 0;
  int passing_units = 0;
  int merge_lanes = 0;  // 0: the merge kernel does not run

  Scratch<Parts> parts;
  Scratch<Totals> totals;
  Scratch<float> sums;
  int part_stride = 0;
};

// For a call in a 16-bit dtype, with sizes that are multiples of 8 up to 256.
bool takes(const AttentionForward& problem, const Device& device);

ForwardPlan plan(const AttentionForward& problem, const Device& device);
void launch(const AttentionForward& problem, const ForwardPlan& plan, const Device& device, const Resources& resources);

}  // namespace sf::cuda::attention::decode
