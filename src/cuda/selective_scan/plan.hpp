#pragma once

#include "core/error.hpp"
#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "ops/selective_scan/problem.hpp"

namespace sf::cuda {

inline Plan plan(const SelectiveScan&, const Device&) {
  unsupported("u", "selective scan has no cuda kernel in this build");
}
inline void launch(const SelectiveScan&, const Plan&, const Device&, const Resources&) {}

}  // namespace sf::cuda
