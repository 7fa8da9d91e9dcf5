/* Exact attention, softmax(scale * q k^T) v, in memory linear in the lengths.
 *
 * Shapes below are for SF_LAYOUT_BSHD. Query head h reads key and value head h / (heads / kv_heads). q, k, v, out and
 * their gradients share one dtype: bfloat16, float16 or float32. head_size and value_size are at most 512.
 *
 * Sequences. Each sequence has a slot in q and a slot in k and v: a batch item, or with cu_seqlens a run of rows of
 * the only batch item. It uses the whole slot unless query_lengths, key_starts or key_lengths say less. Rows that no
 * sequence uses may hold anything, NaN included; their outputs and gradients are zero, and their lse is -inf. Index
 * tensors are int32 or int64.
 *
 * Scores. Count a sequence's n queries i and m keys j from its first used row. Query i stands at p = i + m - n, or at
 * p = i with top_left. Its score for key j is built in this order:
 *
 *     s = scale * q_i . k_j;    s = softcap * tanh(s / softcap);    s = s + bias - slope * |p - j|
 *
 * The softmax runs over the keys that causal, the window, chunk and mask all leave, and over the head's sink, which is
 * a score without a value. Dropout comes last. A query that sees no key gets zeros.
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

/* Every tensor from lse on is optional. */
typedef struct sf_attention_forward_args {
  size_t struct_size;
  const DLTensor* q;   /* (batch, queries, heads, head_size) */
  const DLTensor* k;   /* (batch, keys, kv_heads, head_size) */
  const DLTensor* v;   /* (batch, keys, kv_heads, value_size) */
  const DLTensor* out; /* written; (batch, queries, heads, value_size) */
  const DLTensor* lse; /* written; float32 (batch, heads, queries): the natural log of each softmax denominator, -inf
                          for an empty one. The backward pass needs it. */
  int64_t layout;      /* an sf_attention_layout */
  int64_t causal;      /* nonzero: only keys j <= p */
  int64_t has_scale;   /* zero: scale is 1 / sqrt(head_size) */
  double scale;        /* finite and not negative */

  const DLTensor* cu_seqlens_q;  /* (sequences + 1): the slots' boundaries in q, whose batch is then 1 */
  const DLTensor* cu_seqlens_k;  /* (sequences + 1): the same for k and v */
  const DLTensor* query_lengths; /* (sequences): the queries end at this row of their slot */
  const DLTensor* key_lengths;   /* (sequences): the keys end at this row of their slot, left padding counted in */
  const DLTensor* key_starts;    /* (sequences): the keys start at this row of their slot */

  int64_t top_left;   /* nonzero: p = i, as in PyTorch */
  int64_t has_window; /* nonzero: only keys p - window_left <= j <= p + window_right; a negative side is unbounded */
  int64_t window_left;
  int64_t window_right;
  int64_t chunk; /* nonzero: only keys with floor(j / chunk) = floor(p / chunk) */

  double softcap;               /* zero: none */
  const DLTensor* alibi_slopes; /* float32 (heads) or (sequences, heads) */
  const DLTensor* sinks;        /* float32 (heads) */
  /* Both are (batch, heads, queries, keys), where any size may be 1 and is then broadcast. They are indexed by q's
   * batch item and the rows of q and k (or of the slot that the pages make up), not by i and j. */
  const DLTensor* mask; /* bool: true where the key is seen */
  const DLTensor* bias; /* q's dtype or float32; -inf hides a key */

  double dropout;               /* in [0, 1): the share of probabilities set to zero; the rest grow to make up */
  const DLTensor* dropout_seed; /* int64 (1), needed with dropout. A seed drops the same scores on every device. */

  /* A cache: at most one of these two and cu_seqlens_k is given. */
  const DLTensor* cache_rows; /* (sequences): the batch item of k and v that is each sequence's slot */
  const DLTensor* page_table; /* (sequences, pages): k and v are (any, page_size, ...), and a slot is these items of
                                 them end to end. Entries for pages that hold no used key are not read. */
  int64_t splits;             /* with few queries, the parts that each sequence's keys are shared out in; 0 chooses */
  int64_t batch_invariant;    /* nonzero: a sequence's bits do not depend on the other sequences or on their number */
} sf_attention_forward_args;

/* Fields that the forward call has too are those of that call. */
typedef struct sf_attention_backward_args {
  size_t struct_size;
  const DLTensor* q;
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

  const DLTensor* cu_seqlens_q;
  const DLTensor* cu_seqlens_k;
  const DLTensor* query_lengths;
  const DLTensor* key_lengths;
  const DLTensor* key_starts;
  int64_t top_left;
  int64_t has_window;
  int64_t window_left;
  int64_t window_right;
  int64_t chunk;
  double softcap;
  const DLTensor* alibi_slopes;
  const DLTensor* sinks;
  const DLTensor* mask;
  const DLTensor* bias;
  double dropout;
  const DLTensor* dropout_seed;

  const DLTensor* dlse;   /* optional; like lse: the gradient that reaches it. Not read where lse is -inf. */
  const DLTensor* dsinks; /* written, optional; like sinks */
  const DLTensor* dbias;  /* written, optional; like bias, so summed over its broadcast axes */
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
