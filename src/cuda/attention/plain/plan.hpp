// Attention in float32 arithmetic without tensor cores, for any dtype, size and strides.
#pragma once

#include "core/plan.hpp"
#include "cuda/attention/plain/params.hpp"
#include "cuda/driver/device.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cuda::attention::plain {

struct ForwardPlan : Plan {};

struct BackwardPlan : Plan {
  Scratch<RowTerms> terms;
};

ForwardPlan plan(const AttentionForward& p, const Device& device);
void launch(const AttentionForward& p, const ForwardPlan& chosen, const Device& device, const Resources& resources);

BackwardPlan plan(const AttentionBackward& p, const Device& device);
void launch(const AttentionBackward& p, const BackwardPlan& chosen, const Device& device, const Resources& resources);

}  // namespace sf::cuda::attention::plain
