#include <seqfuse/norm.h>

#include "entry.hpp"

namespace sf::python {
namespace {

using Forward = sf_norm_forward_args;
const Entry forward("norm_forward", sf_norm_forward_plan, sf_norm_forward,
                    {input("x", &Forward::x), input("weight", &Forward::weight), input("bias", &Forward::bias),
                     input("residual", &Forward::residual), input("gate", &Forward::gate), output("out", &Forward::out),
                     output("sum", &Forward::sum), value("kind", &Forward::kind),
                     value("group_size", &Forward::group_size), value("gate_activation", &Forward::gate_activation),
                     value("gate_first", &Forward::gate_first), value("eps", &Forward::eps)});

using Backward = sf_norm_backward_args;
const Entry backward("norm_backward", sf_norm_backward_plan, sf_norm_backward,
                     {input("sum", &Backward::sum), input("weight", &Backward::weight), input("bias", &Backward::bias),
                      input("gate", &Backward::gate), input("dout", &Backward::dout), input("dsum", &Backward::dsum),
                      output("dx", &Backward::dx), output("dweight", &Backward::dweight),
                      output("dbias", &Backward::dbias), output("dresidual", &Backward::dresidual),
                      output("dgate", &Backward::dgate), value("kind", &Backward::kind),
                      value("group_size", &Backward::group_size), value("gate_activation", &Backward::gate_activation),
                      value("gate_first", &Backward::gate_first), value("eps", &Backward::eps)});

}  // namespace
}  // namespace sf::python
