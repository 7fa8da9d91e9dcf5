#pragma once

#include "core/error.hpp"
#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cuda::attention::plain {

struct ForwardPlan : Plan {};
inline ForwardPlan plan(const AttentionForward&, const Device&) {
  unsupported("q", "got a call for the plain kernels, which this build lacks");
}
inline void launch(const AttentionForward&, const ForwardPlan&, const Device&, const Resources&) {}

struct BackwardPlan : Plan {};
inline BackwardPlan plan(const AttentionBackward&, const Device&) {
  unsupported("q", "got a call for the plain kernels, which this build lacks");
}
inline void launch(const AttentionBackward&, const BackwardPlan&, const Device&, const Resources&) {}

}  // namespace sf::cuda::attention::plain
