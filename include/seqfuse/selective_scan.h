/* The selective scan of Mamba. For each sequence and channel, with a state vector h, token by token:
 *
 *     t   = delta + delta_bias, through softplus if asked
 *     h   = exp(t A) h + t B u
 *     out = (sum(C h) + D u) silu(z)
 *
 * u, delta, z and out share one dtype: float32, float16 or bfloat16. Shapes always put the channels before the length;
 * channel-last memory is a matter of strides. The state size is 1 to 256.
 *
 * B and C each take one of three forms. If both vary, they have the same number of groups.
 *
 *     (channels, state)                constant; the dtype of A
 *     (batch, state, length)           varying; the dtype of u
 *     (batch, groups, state, length)   varying; the dtype of u; each group serves consecutive channels
 *
 * With a complex64 A the states are complex64, a varying B or C interleaves real and imaginary parts along a last
 * axis of 2 * length, and out takes 2 Re(sum(C h)). A complex gradient is d/dRe + i d/dIm, as in PyTorch.
 *
 * With cu_seqlens, batch is 1 and sequence i is tokens cu_seqlens[i] to cu_seqlens[i + 1] - 1; it may be empty. Tokens
 * past the last sequence are ignored, and their outputs and gradients are zero. Without it each batch item is one
 * sequence.
 */
#ifndef SEQFUSE_SELECTIVE_SCAN_H_
#define SEQFUSE_SELECTIVE_SCAN_H_

#include <seqfuse/core.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sf_selective_scan_forward_args {
  size_t struct_size;
  const DLTensor* u;             /* (batch, channels, length) */
  const DLTensor* delta;         /* like u */
  const DLTensor* A;             /* float32 or complex64 (channels, state) */
  const DLTensor* B;             /* see above */
  const DLTensor* C;             /* see above */
  const DLTensor* D;             /* optional; float32 (channels) */
  const DLTensor* z;             /* optional; like u */
  const DLTensor* delta_bias;    /* optional; float32 (channels) */
  const DLTensor* initial_state; /* optional, else zeros; (sequences, channels, state) in the dtype of A */
  const DLTensor* cu_seqlens;    /* optional; int32 (sequences + 1), from 0, never falling, up to length */
  const DLTensor* out;           /* written; like u */
  const DLTensor* final_state;   /* written, optional; like initial_state */
  const DLTensor* checkpoints;   /* written, optional; float32 (the plan's checkpoint_elements), dense and aligned to
                                    16 bytes. Its contents are opaque. The backward pass needs it. */
  int64_t delta_softplus;        /* nonzero: t goes through softplus */
  int64_t reverse;               /* nonzero: each sequence runs from its last token to its first */
} sf_selective_scan_forward_args;

/* Gradients are written, not added to. Each has the shape and dtype of its input, and strides of its own. */
typedef struct sf_selective_scan_backward_args {
  size_t struct_size;
  const DLTensor* u; /* u to checkpoints, delta_softplus and reverse are those of the forward call */
  const DLTensor* delta;
  const DLTensor* A;
  const DLTensor* B;
  const DLTensor* C;
  const DLTensor* D;
  const DLTensor* z;
  const DLTensor* delta_bias;
  const DLTensor* initial_state;
  const DLTensor* cu_seqlens;
  const DLTensor* checkpoints;
  const DLTensor* dout;           /* like u */
  const DLTensor* dfinal_state;   /* optional, else zeros */
  const DLTensor* du;             /* written */
  const DLTensor* ddelta;         /* written */
  const DLTensor* dA;             /* written */
  const DLTensor* dB;             /* written */
  const DLTensor* dC;             /* written */
  const DLTensor* dD;             /* written; given exactly when D is */
  const DLTensor* dz;             /* written; given exactly when z is */
  const DLTensor* ddelta_bias;    /* written; given exactly when delta_bias is */
  const DLTensor* dinitial_state; /* written, optional */
  const DLTensor* out;            /* written, optional: the forward result again, for a caller that did not keep it */
  int64_t delta_softplus;
  int64_t reverse;
} sf_selective_scan_backward_args;

SF_API sf_status sf_selective_scan_forward_plan(const sf_selective_scan_forward_args* args, const sf_context* context,
                                                sf_plan* plan);
SF_API sf_status sf_selective_scan_forward(const sf_selective_scan_forward_args* args, const sf_context* context);

SF_API sf_status sf_selective_scan_backward_plan(const sf_selective_scan_backward_args* args, const sf_context* context,
                                                 sf_plan* plan);
SF_API sf_status sf_selective_scan_backward(const sf_selective_scan_backward_args* args, const sf_context* context);

#ifdef __cplusplus
}
#endif

#endif /* SEQFUSE_SELECTIVE_SCAN_H_ */
