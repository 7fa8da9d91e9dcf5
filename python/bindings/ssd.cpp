#include <seqfuse/ssd.h>

#include "entry.hpp"

namespace sf::python {
namespace {

using Forward = sf_ssd_forward_args;
const Entry forward("ssd_forward", sf_ssd_forward_plan, sf_ssd_forward,
                    {input("x", &Forward::x), input("dt", &Forward::dt), input("A", &Forward::A),
                     input("B", &Forward::B), input("C", &Forward::C), input("D", &Forward::D), input("z", &Forward::z),
                     input("dt_bias", &Forward::dt_bias), input("initial_state", &Forward::initial_state),
                     input("cu_seqlens", &Forward::cu_seqlens), input("seq_idx", &Forward::seq_idx),
                     output("out", &Forward::out), output("final_state", &Forward::final_state),
                     checkpoints(&Forward::checkpoints), value("dt_softplus", &Forward::dt_softplus),
                     value("dt_clamp", &Forward::dt_clamp), value("dt_min", &Forward::dt_min),
                     value("dt_max", &Forward::dt_max)});

using Backward = sf_ssd_backward_args;
const Entry backward("ssd_backward", sf_ssd_backward_plan, sf_ssd_backward,
                     {input("x", &Backward::x),
                      input("dt", &Backward::dt),
                      input("A", &Backward::A),
                      input("B", &Backward::B),
                      input("C", &Backward::C),
                      input("D", &Backward::D),
                      input("z", &Backward::z),
                      input("dt_bias", &Backward::dt_bias),
                      input("initial_state", &Backward::initial_state),
                      input("cu_seqlens", &Backward::cu_seqlens),
                      input("seq_idx", &Backward::seq_idx),
                      input("checkpoints", &Backward::checkpoints),
                      input("dout", &Backward::dout),
                      input("dfinal_state", &Backward::dfinal_state),
                      output("dx", &Backward::dx),
                      output("ddt", &Backward::ddt),
                      output("dA", &Backward::dA),
                      output("dB", &Backward::dB),
                      output("dC", &Backward::dC),
                      output("dD", &Backward::dD),
                      output("dz", &Backward::dz),
                      output("ddt_bias", &Backward::ddt_bias),
                      output("dinitial_state", &Backward::dinitial_state),
                      value("dt_softplus", &Backward::dt_softplus),
                      value("dt_clamp", &Backward::dt_clamp),
                      value("dt_min", &Backward::dt_min),
                      value("dt_max", &Backward::dt_max)});

}  // namespace
}  // namespace sf::python
