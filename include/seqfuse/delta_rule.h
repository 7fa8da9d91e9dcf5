/* The gated delta rule. For each sequence and value head, with a state S of key_size x value_size, token by token:
 *
 *     S   = exp(g) S
 *     S   = S + k (beta (v - S'k))'
 *     out = scale S'q
 *
 * It is stable while g <= 0 and beta |k|^2 lies in [0, 2]. Three steps may be fused in before it:
 *
 *     normalize_qk      q and k each become x / sqrt(sum(x^2) + 1e-6)
 *     A_log             g becomes -exp(A_log) softplus(g + dt_bias)
 *     beta_activation   beta becomes sigmoid(beta), or twice that
 *
 * q, k, v and out share one dtype: float32, float16 or bfloat16. g, beta, A_log and dt_bias may each have any of the
 * three. The key size is 1 to 256 and the value size 1 to 512. Each key head serves consecutive value heads. States are
 * float32 (sequences, value_heads, key_size, value_size), with the last two axes exchanged under state_v_first. No
 * output may overlap another tensor.
 *
 * With cu_seqlens, batch is 1 and sequence i is tokens cu_seqlens[i] to cu_seqlens[i + 1] - 1; it may be empty. Tokens
 * past the last sequence are ignored, and their outputs and gradients are zero. Without it each batch item is one
 * sequence.
 */
#ifndef SEQFUSE_DELTA_RULE_H_
#define SEQFUSE_DELTA_RULE_H_

#include <seqfuse/core.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum sf_beta_activation {
  SF_BETA_IDENTITY = 0,
  SF_BETA_SIGMOID = 1,
  SF_BETA_DOUBLE_SIGMOID = 2 /* lets a step's eigenvalue be negative */
} sf_beta_activation;

/* The chunked form, for training and prefill. */
typedef struct sf_delta_rule_forward_args {
  size_t struct_size;
  const DLTensor* q;             /* (batch, length, heads, key_size) */
  const DLTensor* k;             /* like q */
  const DLTensor* v;             /* (batch, length, value_heads, value_size); value_heads is a multiple of heads */
  const DLTensor* g;             /* optional, else no decay; (batch, length, value_heads) */
  const DLTensor* beta;          /* optional, else ones; (batch, length, value_heads) */
  const DLTensor* A_log;         /* optional, needs g; (value_heads) */
  const DLTensor* dt_bias;       /* optional, needs A_log; (value_heads) */
  const DLTensor* initial_state; /* optional, else zeros */
  const DLTensor* cu_seqlens;    /* optional; int32 or int64 (sequences + 1), from 0, never falling, up to length */
  const DLTensor* out;           /* written; like v */
  const DLTensor* final_state;   /* written, optional */
  const DLTensor* checkpoints;   /* written, optional; float32 (the plan's checkpoint_elements), dense and aligned to
                                    16 bytes. Its contents are opaque. The backward pass needs it. */
  int64_t has_scale;             /* zero: scale is 1 / sqrt(key_size) */
  double scale;                  /* finite */
  int64_t normalize_qk;          /* nonzero: see above */
  int64_t beta_activation;       /* an sf_beta_activation; needs beta */
  int64_t state_v_first;         /* nonzero: states are (sequences, value_heads, value_size, key_size) */
} sf_delta_rule_forward_args;

/* Gradients are written, not added to, and have the same bits on every run. Each has the shape and dtype of its input,
 * and strides of its own. */
typedef struct sf_delta_rule_backward_args {
  size_t struct_size;
  const DLTensor* q; /* q to checkpoints and the options are those of the forward call */
  const DLTensor* k;
  const DLTensor* v;
  const DLTensor* g;
  const DLTensor* beta;
  const DLTensor* A_log;
  const DLTensor* dt_bias;
  const DLTensor* initial_state;
  const DLTensor* cu_seqlens;
  const DLTensor* checkpoints;
  const DLTensor* dout;           /* like v */
  const DLTensor* dfinal_state;   /* optional, else zeros */
  const DLTensor* dq;             /* written */
  const DLTensor* dk;             /* written */
  const DLTensor* dv;             /* written */
  const DLTensor* dg;             /* written; this and the next three are given exactly when their inputs are */
  const DLTensor* dbeta;          /* written */
  const DLTensor* dA_log;         /* written */
  const DLTensor* ddt_bias;       /* written */
  const DLTensor* dinitial_state; /* written, optional */
  int64_t has_scale;
  double scale;
  int64_t normalize_qk;
  int64_t beta_activation;
  int64_t state_v_first;
} sf_delta_rule_backward_args;

/* The recurrent form, for decoding: one read and one write of each state, for a few tokens at a time. To update in
 * place, give the same tensor as initial_state and final_state. */
typedef struct sf_delta_rule_step_args {
  size_t struct_size;
  const DLTensor* q; /* q to final_state and the options are as in the chunked form */
  const DLTensor* k;
  const DLTensor* v;
  const DLTensor* g;
  const DLTensor* beta;
  const DLTensor* A_log;
  const DLTensor* dt_bias;
  const DLTensor* initial_state;
  const DLTensor* cu_seqlens;
  const DLTensor* out;
  const DLTensor* final_state;
  const DLTensor* state_indices; /* optional, needs initial_state; int32 or int64 (sequences). Both states then have any
                                    number of slots along axis 0, and sequence i reads and writes slot state_indices[i].
                                    No slot is named twice. A sequence with a negative one outputs zeros. */
  const DLTensor* gk;            /* optional; (batch, length, value_heads, key_size): a log decay for each row of S */
  const DLTensor* gv;            /* optional; (batch, length, value_heads, value_size): one for each column */
  int64_t has_scale;
  double scale;
  int64_t normalize_qk;
  int64_t beta_activation;
  int64_t state_v_first;
} sf_delta_rule_step_args;

SF_API sf_status sf_delta_rule_forward_plan(const sf_delta_rule_forward_args* args, const sf_context* context,
                                            sf_plan* plan);
SF_API sf_status sf_delta_rule_forward(const sf_delta_rule_forward_args* args, const sf_context* context);

SF_API sf_status sf_delta_rule_backward_plan(const sf_delta_rule_backward_args* args, const sf_context* context,
                                             sf_plan* plan);
SF_API sf_status sf_delta_rule_backward(const sf_delta_rule_backward_args* args, const sf_context* context);

SF_API sf_status sf_delta_rule_step_plan(const sf_delta_rule_step_args* args, const sf_context* context, sf_plan* plan);
SF_API sf_status sf_delta_rule_step(const sf_delta_rule_step_args* args, const sf_context* context);

#ifdef __cplusplus
}
#endif

#endif /* SEQFUSE_DELTA_RULE_H_ */
