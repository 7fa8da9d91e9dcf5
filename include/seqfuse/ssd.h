/* The state space duality (SSD) layer of Mamba-2. For each sequence and head, with a state h of head_size x state_size,
 * token by token:
 *
 *     t   = dt + dt_bias, through softplus if asked, then clamped if asked
 *     h   = exp(t A) h + t x B'
 *     out = (h C + D x) silu(z)
 *
 * x, B, C, z and out share one dtype: float32, float16 or bfloat16. dt, A, D and dt_bias may each have any of the
 * three. The head size is 1 to 512 and the state size 1 to 256. Each group serves consecutive heads. No output may
 * overlap another tensor.
 *
 * With cu_seqlens, batch is 1 and sequence i is tokens cu_seqlens[i] to cu_seqlens[i + 1] - 1; it may be empty. Tokens
 * past the last sequence are ignored, and their outputs and gradients are zero. Without it each batch item is one
 * sequence.
 *
 * With seq_idx, a token whose id differs from that of the token before it in its sequence starts from a zero state.
 */
#ifndef SEQFUSE_SSD_H_
#define SEQFUSE_SSD_H_

#include <seqfuse/core.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sf_ssd_forward_args {
  size_t struct_size;
  const DLTensor* x;             /* (batch, length, heads, head_size) */
  const DLTensor* dt;            /* (batch, length, heads) */
  const DLTensor* A;             /* (heads) */
  const DLTensor* B;             /* (batch, length, groups, state_size) */
  const DLTensor* C;             /* like B */
  const DLTensor* D;             /* optional; (heads) or (heads, head_size) */
  const DLTensor* z;             /* optional; like x */
  const DLTensor* dt_bias;       /* optional; (heads) */
  const DLTensor* initial_state; /* optional, else zeros; float32 (sequences, heads, head_size, state_size) */
  const DLTensor* cu_seqlens;    /* optional; int32 or int64 (sequences + 1), from 0, never falling, up to length */
  const DLTensor* seq_idx;       /* optional; int32 (batch, length) */
  const DLTensor* out;           /* written; like x */
  const DLTensor* final_state;   /* written, optional; like initial_state */
  const DLTensor* checkpoints;   /* written, optional; float32 (the plan's checkpoint_elements), dense and aligned to
                                    16 bytes. Its contents are opaque. The backward pass needs it. */
  int64_t dt_softplus;           /* nonzero: t goes through softplus */
  int64_t dt_clamp;              /* nonzero: t is clamped to [dt_min, dt_max], either of which may be infinite */
  double dt_min;
  double dt_max;
} sf_ssd_forward_args;

/* Gradients are written, not added to, and have the same bits on every run. Each has the shape and dtype of its input,
 * and strides of its own. A t outside [dt_min, dt_max] passes no gradient to dt or dt_bias. */
typedef struct sf_ssd_backward_args {
  size_t struct_size;
  const DLTensor* x; /* x to checkpoints and the options are those of the forward call */
  const DLTensor* dt;
  const DLTensor* A;
  const DLTensor* B;
  const DLTensor* C;
  const DLTensor* D;
  const DLTensor* z;
  const DLTensor* dt_bias;
  const DLTensor* initial_state;
  const DLTensor* cu_seqlens;
  const DLTensor* seq_idx;
  const DLTensor* checkpoints;
  const DLTensor* dout;           /* like x */
  const DLTensor* dfinal_state;   /* optional, else zeros */
  const DLTensor* dx;             /* written */
  const DLTensor* ddt;            /* written */
  const DLTensor* dA;             /* written */
  const DLTensor* dB;             /* written */
  const DLTensor* dC;             /* written */
  const DLTensor* dD;             /* written; this and the next two are given exactly when their inputs are */
  const DLTensor* dz;             /* written */
  const DLTensor* ddt_bias;       /* written */
  const DLTensor* dinitial_state; /* written, optional */
  int64_t dt_softplus;
  int64_t dt_clamp;
  double dt_min;
  double dt_max;
} sf_ssd_backward_args;

SF_API sf_status sf_ssd_forward_plan(const sf_ssd_forward_args* args, const sf_context* context, sf_plan* plan);
SF_API sf_status sf_ssd_forward(const sf_ssd_forward_args* args, const sf_context* context);

SF_API sf_status sf_ssd_backward_plan(const sf_ssd_backward_args* args, const sf_context* context, sf_plan* plan);
SF_API sf_status sf_ssd_backward(const sf_ssd_backward_args* args, const sf_context* context);

#ifdef __cplusplus
}
#endif

#endif /* SEQFUSE_SSD_H_ */
