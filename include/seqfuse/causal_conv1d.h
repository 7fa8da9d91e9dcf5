/* The depthwise causal convolution that precedes a recurrent layer. For each sequence and channel:
 *
 *     out[t] = activation(bias + sum over w of weight[w] x[t - (width - 1) + w])
 *
 * Tokens before the start of a sequence come from its initial state, or are zero. A state is the last width - 1 raw
 * inputs, oldest first. The width is 2 to 8.
 *
 * x, out, the states and their gradients share one dtype: float32, float16 or bfloat16. weight, bias and their
 * gradients may each have any of the three. Shapes always put the channels before the length; channel-last memory is a
 * matter of strides. On a GPU, if out or dx has stride 1 along the length then so must x, dout and seq_idx; otherwise
 * any strides work. No output may overlap another tensor.
 *
 * With cu_seqlens, batch is 1 and sequence i is tokens cu_seqlens[i] to cu_seqlens[i + 1] - 1; it may be empty. Tokens
 * past the last sequence are ignored, and their outputs and gradients are zero. Without it each batch item is one
 * sequence.
 *
 * With seq_idx, a token sees only tokens of its own id. One with a negative id is ignored, and its output and gradient
 * are zero. seq_idx excludes cu_seqlens and states.
 */
#ifndef SEQFUSE_CAUSAL_CONV1D_H_
#define SEQFUSE_CAUSAL_CONV1D_H_

#include <seqfuse/core.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum sf_conv_activation {
  SF_CONV_IDENTITY = 0,
  SF_CONV_SILU = 1 /* z / (1 + exp(-z)) */
} sf_conv_activation;

typedef struct sf_causal_conv1d_forward_args {
  size_t struct_size;
  const DLTensor* x;             /* (batch, channels, length) */
  const DLTensor* weight;        /* (channels, width) */
  const DLTensor* bias;          /* optional; (channels) */
  const DLTensor* initial_state; /* optional, else zeros; (sequences, channels, width - 1) */
  const DLTensor* cu_seqlens;    /* optional; int32 or int64 (sequences + 1), from 0, never falling, up to length */
  const DLTensor* seq_idx;       /* optional; int32 (batch, length) */
  const DLTensor* out;           /* written; like x */
  const DLTensor* final_state;   /* written, optional; like initial_state */
  int64_t activation;            /* an sf_conv_activation */
} sf_causal_conv1d_forward_args;

/* Gradients are written, not added to, and have the same bits on every run. */
typedef struct sf_causal_conv1d_backward_args {
  size_t struct_size;
  const DLTensor* x; /* x to seq_idx and activation are those of the forward call */
  const DLTensor* weight;
  const DLTensor* bias;
  const DLTensor* initial_state;
  const DLTensor* cu_seqlens;
  const DLTensor* seq_idx;
  const DLTensor* dout;           /* like x */
  const DLTensor* dfinal_state;   /* optional, else zeros */
  const DLTensor* dx;             /* written; like x */
  const DLTensor* dweight;        /* written; (channels, width) */
  const DLTensor* dbias;          /* written, optional; (channels) */
  const DLTensor* dinitial_state; /* written, optional */
  int64_t activation;
} sf_causal_conv1d_backward_args;

/* Continues from a state and moves it on, in place, by the tokens of x. It is meant for a few tokens at a time. */
typedef struct sf_causal_conv1d_update_args {
  size_t struct_size;
  const DLTensor* x;             /* (batch, channels) or (batch, channels, length) */
  const DLTensor* state;         /* updated; (slots, channels, columns) with at least width - 1 columns. They shift
                                    left, so that the newest token is in the last one. */
  const DLTensor* weight;        /* (channels, width) */
  const DLTensor* bias;          /* optional; (channels) */
  const DLTensor* state_indices; /* optional; int32 or int64 (batch): the slot of each item, none of them twice. An item
                                    with a negative one outputs zeros. Without it slots is batch. */
  const DLTensor* cache_seqlens; /* optional; int32 or int64 (batch), not negative: the tokens that each item has seen.
                                    The state is then a ring that keeps token t in column t % columns. */
  const DLTensor* out;           /* written; like x */
  int64_t activation;
} sf_causal_conv1d_update_args;

SF_API sf_status sf_causal_conv1d_forward_plan(const sf_causal_conv1d_forward_args* args, const sf_context* context,
                                               sf_plan* plan);
SF_API sf_status sf_causal_conv1d_forward(const sf_causal_conv1d_forward_args* args, const sf_context* context);

SF_API sf_status sf_causal_conv1d_backward_plan(const sf_causal_conv1d_backward_args* args, const sf_context* context,
                                                sf_plan* plan);
SF_API sf_status sf_causal_conv1d_backward(const sf_causal_conv1d_backward_args* args, const sf_context* context);

SF_API sf_status sf_causal_conv1d_update_plan(const sf_causal_conv1d_update_args* args, const sf_context* context,
                                              sf_plan* plan);
SF_API sf_status sf_causal_conv1d_update(const sf_causal_conv1d_update_args* args, const sf_context* context);

#ifdef __cplusplus
}
#endif

#endif /* SEQFUSE_CAUSAL_CONV1D_H_ */
