#pragma once

#include "core/error.hpp"
#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cuda::attention::decode {

struct ForwardPlan : Plan {};
inline ForwardPlan plan(const AttentionForward&, const Device&) {
  unsupported("q", "got a call for the decode kernels, which this build lacks");
}
inline void launch(const AttentionForward&, const ForwardPlan&, const Device&, const Resources&) {}

inline bool takes(const AttentionForward&, const Device&) { return false; }

}  // namespace sf::cuda::attention::decode
