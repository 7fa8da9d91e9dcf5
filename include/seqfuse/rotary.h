/* Rotary position embedding, by itself and on the way into a cache of keys and values.
 *
 * cos and sin are (positions, pairs), in any float dtype. In each head of a token at position p, pair m is elements
 * (m, m + pairs), or (2m, 2m + 1) if interleaved, and (a, b) becomes
 *
 *     (a cos[p, m] - b sin[p, m],  a sin[p, m] + b cos[p, m])
 *
 * in float32 arithmetic. Elements from 2 * pairs on are copied. Tokens are float32, float16 or bfloat16, with heads of
 * 1 to 512 elements and any strides. Index tensors are int32 or int64. With cu_seqlens the batch is 1, and sequence i
 * is tokens cu_seqlens[i] to cu_seqlens[i + 1] - 1.
 *
 * Wrong indices are refused on the CPU, and on a GPU with the `check` setting. Otherwise a token whose position is
 * outside the tables is not turned, and one that has no place in the cache is left out.
 */
#ifndef SEQFUSE_ROTARY_H_
#define SEQFUSE_ROTARY_H_

#include <seqfuse/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Token t of a sequence stands at offset + offsets[sequence] + t. Tokens past the last sequence become zeros. */
typedef struct sf_rotary_args {
  size_t struct_size;
  const DLTensor* x; /* (batch, length, heads, head_size) */
  const DLTensor* cos;
  const DLTensor* sin;
  const DLTensor* offsets;    /* optional; (sequences) */
  const DLTensor* cu_seqlens; /* optional; (sequences + 1) */
  const DLTensor* out;        /* written; like x. It is the very same view as x, or apart from it. */
  int64_t offset;
  int64_t interleaved;
  int64_t inverse; /* nonzero: sin is negated, which makes this the backward pass */
} sf_rotary_args;

/* Token t of a sequence goes to row cache_lengths[sequence] + t of its slot, which is as in attention.h. The call can
 * also make the q and key_lengths of the attention call that follows. */
typedef struct sf_cache_append_args {
  size_t struct_size;
  const DLTensor* k;             /* (batch, length, kv_heads, head_size) */
  const DLTensor* v;             /* (batch, length, kv_heads, value_size) */
  const DLTensor* k_cache;       /* written in part; (items, rows, kv_heads, head_size), in k's dtype */
  const DLTensor* v_cache;       /* written in part; (items, rows, kv_heads, value_size) */
  const DLTensor* cache_lengths; /* (sequences): the rows in use before the call */

  /* The rest is optional. */
  const DLTensor* cu_seqlens;  /* (sequences + 1), for k and v */
  const DLTensor* cache_rows;  /* (sequences): the item that is each sequence's slot */
  const DLTensor* page_table;  /* (sequences, pages): the items that make up each slot; not with cache_rows */
  const DLTensor* new_lengths; /* written; int32 (sequences): the rows in use after the call. Not cache_lengths. */

  const DLTensor* cos; /* with sin: k and q are turned, token t at position offsets[sequence] + t */
  const DLTensor* sin;
  const DLTensor* offsets;      /* (sequences); by default cache_lengths */
  const DLTensor* q;            /* (batch, queries, heads, head_size) */
  const DLTensor* cu_seqlens_q; /* (sequences + 1), for q */
  const DLTensor* q_out;        /* written; like q */
  int64_t interleaved;
  int64_t queries_stay; /* nonzero: every query is turned as its sequence's first is */
} sf_cache_append_args;

SF_API sf_status sf_rotary_plan(const sf_rotary_args* args, const sf_context* context, sf_plan* plan);
SF_API sf_status sf_rotary(const sf_rotary_args* args, const sf_context* context);

SF_API sf_status sf_cache_append_plan(const sf_cache_append_args* args, const sf_context* context, sf_plan* plan);
SF_API sf_status sf_cache_append(const sf_cache_append_args* args, const sf_context* context);

#ifdef __cplusplus
}
#endif

#endif /* SEQFUSE_ROTARY_H_ */
