#include <seqfuse/selective_state_update.h>

#include "cpu/selective_state_update/plan.hpp"
#include "cuda/selective_state_update/plan.hpp"
#include "ops/entry.hpp"
#include "ops/selective_state_update/problem.hpp"

sf_status sf_selective_state_update_plan(const sf_selective_state_update_args* args, const sf_context* context,
                                         sf_plan* plan) {
  return sf::plan_call<sf::StateUpdate>(args, context, plan);
}

sf_status sf_selective_state_update(const sf_selective_state_update_args* args, const sf_context* context) {
  return sf::run_call<sf::StateUpdate>(args, context);
}
