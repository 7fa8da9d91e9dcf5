#include <seqfuse/selective_scan.h>

#include "cpu/selective_scan/plan.hpp"
#include "cuda/selective_scan/plan.hpp"
#include "ops/entry.hpp"
#include "ops/selective_scan/problem.hpp"

sf_status sf_selective_scan_forward_plan(const sf_selective_scan_forward_args* args, const sf_context* context,
                                         sf_plan* plan) {
  return sf::plan_call<sf::SelectiveScanForward>(args, context, plan);
}

sf_status sf_selective_scan_forward(const sf_selective_scan_forward_args* args, const sf_context* context) {
  return sf::run_call<sf::SelectiveScanForward>(args, context);
}

sf_status sf_selective_scan_backward_plan(const sf_selective_scan_backward_args* args, const sf_context* context,
                                          sf_plan* plan) {
  return sf::plan_call<sf::SelectiveScanBackward>(args, context, plan);
}

sf_status sf_selective_scan_backward(const sf_selective_scan_backward_args* args, const sf_context* context) {
  return sf::run_call<sf::SelectiveScanBackward>(args, context);
}
