/* One token of the selective scan, for decoding. For each batch item and channel, the state vector h changes in place:
 *
 *     t   = delta + delta_bias, through softplus if asked
 *     h   = exp(t A) h + t B u
 *     out = (sum(C h) + D u) silu(z)
 *
 * Below, "channels" is one axis (Mamba-1) or the two axes heads, head_size (Mamba-2); the rank of u decides. A value
 * that a head's channels share is given with stride 0. A is float32 and out has the dtype of u. Every other tensor of
 * floats is float32, float16 or bfloat16, each on its own; the arithmetic is float32. All strides are free.
 */
#ifndef SEQFUSE_SELECTIVE_STATE_UPDATE_H_
#define SEQFUSE_SELECTIVE_STATE_UPDATE_H_

#include <seqfuse/core.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sf_selective_state_update_args {
  size_t struct_size;
  const DLTensor* state;         /* read and written; (slots, channels, state) */
  const DLTensor* u;             /* (batch, channels) */
  const DLTensor* delta;         /* (batch, channels) */
  const DLTensor* A;             /* (channels, state) */
  const DLTensor* B;             /* (batch, state), or (batch, groups, state) with each group serving consecutive
                                    channels, or consecutive heads */
  const DLTensor* C;             /* the shape of B */
  const DLTensor* D;             /* optional; (channels) */
  const DLTensor* z;             /* optional; (batch, channels) */
  const DLTensor* delta_bias;    /* optional; (channels) */
  const DLTensor* state_indices; /* optional, else slots = batch; int32 or int64 (batch): each item's own slot. A
                                    negative one is padding: its output is zero and no state changes. A GPU treats
                                    one past the last slot as padding too, unless the `check` setting refuses it. */
  const DLTensor* out;           /* written; like u */
  int64_t delta_softplus;        /* nonzero: t goes through softplus */
} sf_selective_state_update_args;

SF_API sf_status sf_selective_state_update_plan(const sf_selective_state_update_args* args, const sf_context* context,
                                                sf_plan* plan);
SF_API sf_status sf_selective_state_update(const sf_selective_state_update_args* args, const sf_context* context);

#ifdef __cplusplus
}
#endif

#endif /* SEQFUSE_SELECTIVE_STATE_UPDATE_H_ */
