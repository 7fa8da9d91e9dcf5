#pragma once

#include "core/error.hpp"
#include "core/plan.hpp"
#include "cpu/device.hpp"
#include "ops/selective_scan/problem.hpp"

namespace sf::cpu {

inline Plan plan(const SelectiveScan&, const Device&) {
  unsupported("u", "selective scan has no cpu kernel in this build");
}
inline void launch(const SelectiveScan&, const Plan&, const Device&, const Resources&) {}

}  // namespace sf::cpu
