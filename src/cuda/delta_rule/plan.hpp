#pragma once

#include "core/error.hpp"
#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "ops/delta_rule/problem.hpp"

namespace sf::cuda {

inline Plan plan(const DeltaRule&, const Device&) {
  unsupported("q", "the delta rule has no cuda kernel in this build");
}
inline void launch(const DeltaRule&, const Plan&, const Device&, const Resources&) {}

}  // namespace sf::cuda
