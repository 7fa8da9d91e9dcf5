#include <seqfuse/delta_rule.h>

#include "entry.hpp"

namespace sf::python {
namespace {

using Forward = sf_delta_rule_forward_args;
const Entry forward("delta_rule_forward", sf_delta_rule_forward_plan, sf_delta_rule_forward,
                    {input("q", &Forward::q), input("k", &Forward::k), input("v", &Forward::v), input("g", &Forward::g),
                     input("beta", &Forward::beta), input("A_log", &Forward::A_log),
                     input("dt_bias", &Forward::dt_bias), input("initial_state", &Forward::initial_state),
                     input("cu_seqlens", &Forward::cu_seqlens), output("out", &Forward::out),
                     output("final_state", &Forward::final_state), checkpoints(&Forward::checkpoints),
                     value("has_scale", &Forward::has_scale), value("scale", &Forward::scale),
                     value("normalize_qk", &Forward::normalize_qk), value("beta_activation", &Forward::beta_activation),
                     value("state_v_first", &Forward::state_v_first)});

using Backward = sf_delta_rule_backward_args;
const Entry backward("delta_rule_backward", sf_delta_rule_backward_plan, sf_delta_rule_backward,
                     {input("q", &Backward::q),
                      input("k", &Backward::k),
                      input("v", &Backward::v),
                      input("g", &Backward::g),
                      input("beta", &Backward::beta),
                      input("A_log", &Backward::A_log),
                      input("dt_bias", &Backward::dt_bias),
                      input("initial_state", &Backward::initial_state),
                      input("cu_seqlens", &Backward::cu_seqlens),
                      input("checkpoints", &Backward::checkpoints),
                      input("dout", &Backward::dout),
                      input("dfinal_state", &Backward::dfinal_state),
                      output("dq", &Backward::dq),
                      output("dk", &Backward::dk),
                      output("dv", &Backward::dv),
                      output("dg", &Backward::dg),
                      output("dbeta", &Backward::dbeta),
                      output("dA_log", &Backward::dA_log),
                      output("ddt_bias", &Backward::ddt_bias),
                      output("dinitial_state", &Backward::dinitial_state),
                      value("has_scale", &Backward::has_scale),
                      value("scale", &Backward::scale),
                      value("normalize_qk", &Backward::normalize_qk),
                      value("beta_activation", &Backward::beta_activation),
                      value("state_v_first", &Backward::state_v_first)});

using Step = sf_delta_rule_step_args;
const Entry step("delta_rule_step", sf_delta_rule_step_plan, sf_delta_rule_step,
                 {input("q", &Step::q), input("k", &Step::k), input("v", &Step::v), input("g", &Step::g),
                  input("beta", &Step::beta), input("A_log", &Step::A_log), input("dt_bias", &Step::dt_bias),
                  input("initial_state", &Step::initial_state), input("cu_seqlens", &Step::cu_seqlens),
                  output("out", &Step::out), output("final_state", &Step::final_state),
                  input("state_indices", &Step::state_indices), input("gk", &Step::gk), input("gv", &Step::gv),
                  value("has_scale", &Step::has_scale), value("scale", &Step::scale),
                  value("normalize_qk", &Step::normalize_qk), value("beta_activation", &Step::beta_activation),
                  value("state_v_first", &Step::state_v_first)});

}  // namespace
}  // namespace sf::python
