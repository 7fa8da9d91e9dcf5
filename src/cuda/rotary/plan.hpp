#pragma once

#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "cuda/rotary/params.hpp"
#include "ops/rotary/problem.hpp"

namespace sf::cuda {
namespace rotary {

struct MovePlan : Plan {
  Params params{};
  int64_t blocks = 0;
};

}  // namespace rotary

rotary::MovePlan plan(const TokenMoves& problem, const Device& device);
void launch(const TokenMoves& problem, const rotary::MovePlan& plan, const Device& device, const Resources& resources);

}  // namespace sf::cuda
