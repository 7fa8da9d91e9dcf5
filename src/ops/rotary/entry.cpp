#include <seqfuse/rotary.h>

#include "cpu/rotary/plan.hpp"
#include "cuda/rotary/plan.hpp"
#include "ops/entry.hpp"
#include "ops/rotary/problem.hpp"

sf_status sf_rotary_plan(const sf_rotary_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::Rotary>(args, context, plan);
}

sf_status sf_rotary(const sf_rotary_args* args, const sf_context* context) {
  return sf::run_call<sf::Rotary>(args, context);
}

sf_status sf_cache_append_plan(const sf_cache_append_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::CacheAppend>(args, context, plan);
}

sf_status sf_cache_append(const sf_cache_append_args* args, const sf_context* context) {
  return sf::run_call<sf::CacheAppend>(args, context);
}
