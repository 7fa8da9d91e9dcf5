#pragma once

#include "core/error.hpp"
#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "ops/ssd/problem.hpp"

namespace sf::cuda {

inline Plan plan(const Ssd&, const Device&) { unsupported("x", "SSD has no cuda kernel in this build"); }
inline void launch(const Ssd&, const Plan&, const Device&, const Resources&) {}

}  // namespace sf::cuda
