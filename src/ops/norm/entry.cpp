#include <seqfuse/norm.h>

#include "cpu/norm/plan.hpp"
#include "cuda/norm/plan.hpp"
#include "ops/entry.hpp"
#include "ops/norm/problem.hpp"

sf_status sf_norm_forward_plan(const sf_norm_forward_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::NormForward>(args, context, plan);
}

sf_status sf_norm_forward(const sf_norm_forward_args* args, const sf_context* context) {
  return sf::run_call<sf::NormForward>(args, context);
}

sf_status sf_norm_backward_plan(const sf_norm_backward_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::NormBackward>(args, context, plan);
}

sf_status sf_norm_backward(const sf_norm_backward_args* args, const sf_context* context) {
  return sf::run_call<sf::NormBackward>(args, context);
}
