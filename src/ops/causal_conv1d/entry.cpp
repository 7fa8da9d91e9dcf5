#include <seqfuse/causal_conv1d.h>

#include "cpu/causal_conv1d/plan.hpp"
#include "cuda/causal_conv1d/plan.hpp"
#include "ops/causal_conv1d/problem.hpp"
#include "ops/entry.hpp"

sf_status sf_causal_conv1d_forward_plan(const sf_causal_conv1d_forward_args* args, const sf_context* context,
                                        sf_plan* plan) {
  return sf::plan_call<sf::ConvForward>(args, context, plan);
}

sf_status sf_causal_conv1d_forward(const sf_causal_conv1d_forward_args* args, const sf_context* context) {
  return sf::run_call<sf::ConvForward>(args, context);
}

sf_status sf_causal_conv1d_backward_plan(const sf_causal_conv1d_backward_args* args, const sf_context* context,
                                         sf_plan* plan) {
  return sf::plan_call<sf::ConvBackward>(args, context, plan);
}

sf_status sf_causal_conv1d_backward(const sf_causal_conv1d_backward_args* args, const sf_context* context) {
  return sf::run_call<sf::ConvBackward>(args, context);
}

sf_status sf_causal_conv1d_update_plan(const sf_causal_conv1d_update_args* args, const sf_context* context,
                                       sf_plan* plan) {
  return sf::plan_call<sf::ConvUpdate>(args, context, plan);
}

sf_status sf_causal_conv1d_update(const sf_causal_conv1d_update_args* args, const sf_context* context) {
  return sf::run_call<sf::ConvUpdate>(args, context);
}
