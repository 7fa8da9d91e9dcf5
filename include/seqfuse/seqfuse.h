/* The whole C interface. */
#ifndef SEQFUSE_SEQFUSE_H_
#define SEQFUSE_SEQFUSE_H_

#include <seqfuse/attention.h>
#include <seqfuse/causal_conv1d.h>
#include <seqfuse/core.h>
#include <seqfuse/delta_rule.h>
#include <seqfuse/norm.h>
#include <seqfuse/rotary.h>
#include <seqfuse/selective_scan.h>
#include <seqfuse/selective_state_update.h>
#include <seqfuse/ssd.h>

#endif /* SEQFUSE_SEQFUSE_H_ */
