#pragma once

#include "core/plan.hpp"
#include "cpu/device.hpp"
#include "ops/rotary/problem.hpp"

namespace sf::cpu {

Plan plan(const TokenMoves& p, const Device& device);
void launch(const TokenMoves& p, const Plan& chosen, const Device& device, const Resources& resources);

// Moves tokens `first` to `last` - 1, counted through the batch.
SF_DECLARE_PER_ISA(void move_tokens(const TokenMoves& p, const TokenMove& move, int64_t first, int64_t last);)

}  // namespace sf::cpu
