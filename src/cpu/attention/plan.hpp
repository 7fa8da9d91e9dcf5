#pragma once

#include "core/error.hpp"
#include "core/plan.hpp"
#include "cpu/device.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cpu {

inline Plan plan(const Attention&, const Device&) { unsupported("q", "attention has no cpu kernel in this build"); }
inline void launch(const Attention&, const Plan&, const Device&, const Resources&) {}

}  // namespace sf::cpu
