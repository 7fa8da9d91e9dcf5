#include <seqfuse/selective_state_update.h>

#include "entry.hpp"

namespace sf::python {
namespace {

using Args = sf_selective_state_update_args;
const Entry update("selective_state_update", sf_selective_state_update_plan, sf_selective_state_update,
                   {output("state", &Args::state), input("u", &Args::u), input("delta", &Args::delta),
                    input("A", &Args::A), input("B", &Args::B), input("C", &Args::C), input("D", &Args::D),
                    input("z", &Args::z), input("delta_bias", &Args::delta_bias),
                    input("state_indices", &Args::state_indices), output("out", &Args::out),
                    value("delta_softplus", &Args::delta_softplus)});

}  // namespace
}  // namespace sf::python
