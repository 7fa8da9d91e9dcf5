#pragma once

#include "core/error.hpp"
#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "ops/attention/problem.hpp"

namespace sf::cuda {

inline Plan plan(const Attention&, const Device&) { unsupported("q", "attention has no cuda kernel in this build"); }
inline void launch(const Attention&, const Plan&, const Device&, const Resources&) {}

}  // namespace sf::cuda
