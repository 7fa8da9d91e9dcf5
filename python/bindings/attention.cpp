#include <seqfuse/attention.h>

#include "entry.hpp"

namespace sf::python {
namespace {

using Forward = sf_attention_forward_args;
const Entry forward("attention_forward", sf_attention_forward_plan, sf_attention_forward,
                    {input("q", &Forward::q), input("k", &Forward::k), input("v", &Forward::v),
                     output("out", &Forward::out), output("lse", &Forward::lse), value("layout", &Forward::layout),
                     value("causal", &Forward::causal), value("has_scale", &Forward::has_scale),
                     value("scale", &Forward::scale)});

using Backward = sf_attention_backward_args;
const Entry backward("attention_backward", sf_attention_backward_plan, sf_attention_backward,
                     {input("q", &Backward::q), input("k", &Backward::k), input("v", &Backward::v),
                      input("out", &Backward::out), input("lse", &Backward::lse), input("dout", &Backward::dout),
                      output("dq", &Backward::dq), output("dk", &Backward::dk), output("dv", &Backward::dv),
                      value("layout", &Backward::layout), value("causal", &Backward::causal),
                      value("has_scale", &Backward::has_scale), value("scale", &Backward::scale),
                      value("deterministic", &Backward::deterministic)});

}  // namespace
}  // namespace sf::python
