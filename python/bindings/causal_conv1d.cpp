#include <seqfuse/causal_conv1d.h>

#include "entry.hpp"

namespace sf::python {
namespace {

using Forward = sf_causal_conv1d_forward_args;
const Entry forward("causal_conv1d_forward", sf_causal_conv1d_forward_plan, sf_causal_conv1d_forward,
                    {input("x", &Forward::x), input("weight", &Forward::weight), input("bias", &Forward::bias),
                     input("initial_state", &Forward::initial_state), input("cu_seqlens", &Forward::cu_seqlens),
                     input("seq_idx", &Forward::seq_idx), output("out", &Forward::out),
                     output("final_state", &Forward::final_state), value("activation", &Forward::activation)});

using Backward = sf_causal_conv1d_backward_args;
const Entry backward("causal_conv1d_backward", sf_causal_conv1d_backward_plan, sf_causal_conv1d_backward,
                     {input("x", &Backward::x), input("weight", &Backward::weight), input("bias", &Backward::bias),
                      input("initial_state", &Backward::initial_state), input("cu_seqlens", &Backward::cu_seqlens),
                      input("seq_idx", &Backward::seq_idx), input("dout", &Backward::dout),
                      input("dfinal_state", &Backward::dfinal_state), output("dx", &Backward::dx),
                      output("dweight", &Backward::dweight), output("dbias", &Backward::dbias),
                      output("dinitial_state", &Backward::dinitial_state), value("activation", &Backward::activation)});

using Update = sf_causal_conv1d_update_args;
const Entry update("causal_conv1d_update", sf_causal_conv1d_update_plan, sf_causal_conv1d_update,
                   {input("x", &Update::x), output("state", &Update::state), input("weight", &Update::weight),
                    input("bias", &Update::bias), input("state_indices", &Update::state_indices),
                    input("cache_seqlens", &Update::cache_seqlens), output("out", &Update::out),
                    value("activation", &Update::activation)});

}  // namespace
}  // namespace sf::python
