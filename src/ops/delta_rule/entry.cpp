#include <seqfuse/delta_rule.h>

#include "cpu/delta_rule/plan.hpp"
#include "cuda/delta_rule/plan.hpp"
#include "ops/delta_rule/problem.hpp"
#include "ops/entry.hpp"

sf_status sf_delta_rule_forward_plan(const sf_delta_rule_forward_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::DeltaRuleForward>(args, context, plan);
}

sf_status sf_delta_rule_forward(const sf_delta_rule_forward_args* args, const sf_context* context) {
  return sf::run_call<sf::DeltaRuleForward>(args, context);
}

sf_status sf_delta_rule_backward_plan(const sf_delta_rule_backward_args* args, const sf_context* context,
                                      sf_plan* plan) {
  return sf::plan_call<sf::DeltaRuleBackward>(args, context, plan);
}

sf_status sf_delta_rule_backward(const sf_delta_rule_backward_args* args, const sf_context* context) {
  return sf::run_call<sf::DeltaRuleBackward>(args, context);
}

sf_status sf_delta_rule_step_plan(const sf_delta_rule_step_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::DeltaRuleStep>(args, context, plan);
}

sf_status sf_delta_rule_step(const sf_delta_rule_step_args* args, const sf_context* context) {
  return sf::run_call<sf::DeltaRuleStep>(args, context);
}
