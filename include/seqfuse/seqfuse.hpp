// The whole C++ interface. Each sf_NAME of the C interface is the Operator seqfuse::NAME:
//
//     seqfuse::attention_forward.run_on_cpu({.q = q, .k = k, .v = v, .out = out, .causal = true});
#ifndef SEQFUSE_SEQFUSE_HPP_
#define SEQFUSE_SEQFUSE_HPP_

#include <seqfuse/seqfuse.h>

#include <seqfuse/core.hpp>

namespace seqfuse {

#define SEQFUSE_OPERATOR(name) \
  inline constexpr Operator<sf_##name##_args, sf_##name##_plan, sf_##name> name {}

SEQFUSE_OPERATOR(attention_forward);
SEQFUSE_OPERATOR(attention_backward);
SEQFUSE_OPERATOR(cache_append);
SEQFUSE_OPERATOR(causal_conv1d_forward);
SEQFUSE_OPERATOR(causal_conv1d_backward);
SEQFUSE_OPERATOR(causal_conv1d_update);
SEQFUSE_OPERATOR(delta_rule_forward);
SEQFUSE_OPERATOR(delta_rule_backward);
SEQFUSE_OPERATOR(delta_rule_step);
SEQFUSE_OPERATOR(norm_forward);
SEQFUSE_OPERATOR(norm_backward);
SEQFUSE_OPERATOR(rotary);
SEQFUSE_OPERATOR(selective_scan_forward);
SEQFUSE_OPERATOR(selective_scan_backward);
SEQFUSE_OPERATOR(selective_state_update);
SEQFUSE_OPERATOR(ssd_forward);
SEQFUSE_OPERATOR(ssd_backward);

#undef SEQFUSE_OPERATOR

}  // namespace seqfuse

#endif  // SEQFUSE_SEQFUSE_HPP_
