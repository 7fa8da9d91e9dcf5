/* Exact attention, softmax(scale * q k^T) v, in memory linear in the lengths.
 *
 * Shapes below are for SF_LAYOUT_BSHD. Query head h reads key and value head h / (heads / kv_heads). All tensors but
 * lse share one dtype: bfloat16 or float16, or float32 on the CPU. head_size is at most 256.
 */
#ifndef SEQFUSE_ATTENTION_H_
#define SEQFUSE_ATTENTION_H_

#include <seqfuse/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The order of the axes of q, k, v, out and their gradients. Their strides are free either way. */
typedef enum sf_attention_layout {
  SF_LAYOUT_BSHD = 0, /* (batch, length, heads, head_size) */
  SF_LAYOUT_BHSD = 1  /* (batch, heads, length, head_size) */
} sf_attention_layout;

typedef struct sf_attention_forward_args {
  size_t struct_size;
  const DLTensor* q;   /* (batch, queries, heads, head_size) */
  const DLTensor* k;   /* (batch, keys, kv_heads, head_size) */
  const DLTensor* v;   /* like k */
  const DLTensor* out; /* written; like q. A query that sees no key gets zeros. */
  const DLTensor* lse; /* written, optional; float32 (batch, heads, queries): the natural log of each softmax
                          denominator, -inf for a query that sees no key. The backward pass needs it. */
  int64_t layout;      /* an sf_attention_layout */
  int64_t causal;      /* nonzero: query i sees key j when j <= i + keys - queries */
  int64_t has_scale;   /* zero: scale is 1 / sqrt(head_size) */
  double scale;        /* finite and not negative */
} sf_attention_forward_args;

typedef struct sf_attention_backward_args {
  size_t struct_size;
  const DLTensor* q; /* q to lse and layout to scale are those of the forward call */
  const DLTensor* k;
  const DLTensor* v;
  const DLTensor* out;
  const DLTensor* lse;
  const DLTensor* dout; /* like out */
  const DLTensor* dq;   /* written; like q */
  const DLTensor* dk;   /* written; like k */
  const DLTensor* dv;   /* written; like v */
  int64_t layout;
  int64_t causal;
  int64_t has_scale;
  double scale;
  int64_t deterministic; /* nonzero: the same bits on every run, which the CPU gives anyway */
} sf_attention_backward_args;

SF_API sf_status sf_attention_forward_plan(const sf_attention_forward_args* args, const sf_context* context,
                                           sf_plan* plan);
SF_API sf_status sf_attention_forward(const sf_attention_forward_args* args, const sf_context* context);

SF_API sf_status sf_attention_backward_plan(const sf_attention_backward_args* args, const sf_context* context,
                                            sf_plan* plan);
SF_API sf_status sf_attention_backward(const sf_attention_backward_args* args, const sf_context* context);

#ifdef __cplusplus
}
#endif

#endif /* SEQFUSE_ATTENTION_H_ */
