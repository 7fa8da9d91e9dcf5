#include <seqfuse/ssd.h>

#include "cpu/ssd/plan.hpp"
#include "cuda/ssd/plan.hpp"
#include "ops/entry.hpp"
#include "ops/ssd/problem.hpp"

sf_status sf_ssd_forward_plan(const sf_ssd_forward_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::SsdForward>(args, context, plan);
}

sf_status sf_ssd_forward(const sf_ssd_forward_args* args, const sf_context* context) {
  return sf::run_call<sf::SsdForward>(args, context);
}

sf_status sf_ssd_backward_plan(const sf_ssd_backward_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::SsdBackward>(args, context, plan);
}

sf_status sf_ssd_backward(const sf_ssd_backward_args* args, const sf_context* context) {
  return sf::run_call<sf::SsdBackward>(args, context);
}
