#pragma once

#include "core/plan.hpp"
#include "cuda/driver/device.hpp"
#include "ops/selective_state_update/problem.hpp"

namespace sf::cuda {

struct StateUpdatePlan : Plan {
  int team_size = 0;  // lanes that share a channel's state
  int64_t tiles_per_head = 0;
  int64_t tiles = 0;
  int64_t items_ahead = 0;  // how far a warp prefetches; the whole batch for not at all
};

StateUpdatePlan plan(const StateUpdate& p, const Device& device);
void launch(const StateUpdate& p, const StateUpdatePlan& chosen, const Device& device, const Resources& resources);

}  // namespace sf::cuda
