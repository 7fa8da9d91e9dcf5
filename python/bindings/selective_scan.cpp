#include <seqfuse/selective_scan.h>

#include "entry.hpp"

namespace sf::python {
namespace {

using Forward = sf_selective_scan_forward_args;
const Entry forward("selective_scan_forward", sf_selective_scan_forward_plan, sf_selective_scan_forward,
                    {input("u", &Forward::u), input("delta", &Forward::delta), input("A", &Forward::A),
                     input("B", &Forward::B), input("C", &Forward::C), input("D", &Forward::D), input("z", &Forward::z),
                     input("delta_bias", &Forward::delta_bias), input("initial_state", &Forward::initial_state),
                     input("cu_seqlens", &Forward::cu_seqlens), output("out", &Forward::out),
                     output("final_state", &Forward::final_state), checkpoints(&Forward::checkpoints),
                     value("delta_softplus", &Forward::delta_softplus), value("reverse", &Forward::reverse)});

using Backward = sf_selective_scan_backward_args;
const Entry backward("selective_scan_backward", sf_selective_scan_backward_plan, sf_selective_scan_backward,
                     {input("u", &Backward::u),
                      input("delta", &Backward::delta),
                      input("A", &Backward::A),
                      input("B", &Backward::B),
                      input("C", &Backward::C),
                      input("D", &Backward::D),
                      input("z", &Backward::z),
                      input("delta_bias", &Backward::delta_bias),
                      input("initial_state", &Backward::initial_state),
                      input("cu_seqlens", &Backward::cu_seqlens),
                      input("checkpoints", &Backward::checkpoints),
                      input("dout", &Backward::dout),
                      input("dfinal_state", &Backward::dfinal_state),
                      output("du", &Backward::du),
                      output("ddelta", &Backward::ddelta),
                      output("dA", &Backward::dA),
                      output("dB", &Backward::dB),
                      output("dC", &Backward::dC),
                      output("dD", &Backward::dD),
                      output("dz", &Backward::dz),
                      output("ddelta_bias", &Backward::ddelta_bias),
                      output("dinitial_state", &Backward::dinitial_state),
                      output("out", &Backward::out),
                      value("delta_softplus", &Backward::delta_softplus),
                      value("reverse", &Backward::reverse)});

}  // namespace
}  // namespace sf::python
