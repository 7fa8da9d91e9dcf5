#pragma once

#include "core/plan.hpp"
#include "cpu/device.hpp"
#include "ops/selective_state_update/problem.hpp"

namespace sf::cpu {

Plan plan(const StateUpdate& p, const Device& device);
void launch(const StateUpdate& p, const Plan& chosen, const Device& device, const Resources& resources);

// Updates channels `first` to `last` - 1, counted through the batch, the heads and each head.
SF_DECLARE_PER_ISA(void update_states(const StateUpdate& p, int64_t first, int64_t last);)

}  // namespace sf::cpu
