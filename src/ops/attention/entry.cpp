#include <seqfuse/attention.h>

#include "cpu/attention/plan.hpp"
#include "cuda/attention/plan.hpp"
#include "ops/attention/problem.hpp"
#include "ops/entry.hpp"

sf_status sf_attention_forward_plan(const sf_attention_forward_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::AttentionForward>(args, context, plan);
}

sf_status sf_attention_forward(const sf_attention_forward_args* args, const sf_context* context) {
  return sf::run_call<sf::AttentionForward>(args, context);
}

sf_status sf_attention_backward_plan(const sf_attention_backward_args* args, const sf_context* context, sf_plan* plan) {
  return sf::plan_call<sf::AttentionBackward>(args, context, plan);
}

sf_status sf_attention_backward(const sf_attention_backward_args* args, const sf_context* context) {
  return sf::run_call<sf::AttentionBackward>(args, context);
}
