#pragma once

#include "core/error.hpp"
#include "core/plan.hpp"
#include "cpu/device.hpp"
#include "ops/ssd/problem.hpp"

namespace sf::cpu {

inline Plan plan(const Ssd&, const Device&) { unsupported("x", "SSD has no cpu kernel in this build"); }
inline void launch(const Ssd&, const Plan&, const Device&, const Resources&) {}

}  // namespace sf::cpu
