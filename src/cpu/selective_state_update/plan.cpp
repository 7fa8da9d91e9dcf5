#include "cpu/selective_state_update/plan.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "cpu/matrix.hpp"
#include "cpu/threads.hpp"

namespace sf::cpu {

Plan plan(const StateUpdate& p, const Device& device) {
  return {.kernel = concat("sf_selective_state_update_", short_name(p.state.dtype), "_", isa_name(device.isa))};
}

void launch(const StateUpdate& p, const Plan& /*chosen*/, const Device& device, const Resources& /*resources*/) {
  constexpr int64_t kTaskElements = 16384;  // of the state: a few microseconds of work
  const int64_t channels = p.u.elements();
  const int64_t per_task = round_up(ceil_div(kTaskElements, p.state_size), kLineFloats);
  parallel_for(device.threads, ceil_div(channels, per_task), [&](int64_t task, int /*worker*/) {
    SF_FOR_ISA(device.isa, update_states)(p, task * per_task, std::min((task + 1) * per_task, channels));
  });
}

}  // namespace sf::cpu
