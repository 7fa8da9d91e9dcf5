"""FlashAttention 3's decoding functions. Argument names and order are that package's."""

import math
from collections.abc import Sequence
from typing import Any

from seqfuse.compat._flash import as_batch, expect_axes, refuse_fp8
from seqfuse.compat._flash_cache import hides_keys, slots
from seqfuse.frameworks import Array, Arrays
from seqfuse.ops.attention import attention
from seqfuse.ops.cache import begin_step


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array = None,
    v: Array = None,
    qv: Array = None,
    rotary_cos: Array = None,
    rotary_sin: Array = None,
    cache_seqlens: Array | int = None,
    cache_batch_idx: Array = None,
    cache_leftpad: Array = None,
    page_table: Array = None,
    cu_seqlens_q: Array = None,
    cu_seqlens_k_new: Array = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Array = None,
    q_descale: Array = None,
    k_descale: Array = None,
    v_descale: Array = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | int = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Array = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v, if given, and attends. Returns out, or (out, lse, out_accum, lse_accum).

    The last two are the original's scratch memory, and are empty. max_seqlen_q, scheduler_metadata, pack_gqa and
    sm_margin only steer its schedule, so they change nothing.
    """
    refuse_fp8(q, qv, q_descale, k_descale, v_descale)
    window = None if window_size == (-1, -1) else window_size
    k_cache, v_cache, lengths, rows, pages = slots(
        q, k_cache, v_cache, k if cu_seqlens_k_new is None else None, cache_seqlens, cache_batch_idx, page_table,
        cu_seqlens_q,
    )  # fmt: skip
    if cu_seqlens_k_new is not None:
        k, v = as_batch(k, "k", cu_seqlens_k_new), as_batch(v, "v", cu_seqlens_k_new)
    q, lengths = begin_step(
        as_batch(q, "q", cu_seqlens_q), k_cache, v_cache, k, v, lengths, cu_seqlens_q, cu_seqlens_k_new, rows, pages,
        rotary_cos, rotary_sin, None if rotary_cos is None else rotary_seqlens, rotary_interleaved,
        causal or attention_chunk > 0 or hides_keys(window),
    )  # fmt: skip
    results = attention(
        q,
        k_cache,
        v_cache,
        key_lengths=lengths,
        key_starts=cache_leftpad,
        cu_seqlens_q=cu_seqlens_q,
        cache_rows=rows,
        page_table=pages,
        scale=softmax_scale,
        causal=causal,
        window=window,
        chunk=attention_chunk,
        softcap=softcap,
        splits=max(num_splits, 0),
        return_lse=return_softmax_lse,
    )
    if not return_softmax_lse:
        return results if cu_seqlens_q is None else results.squeeze(0)
    out, lse = results if cu_seqlens_q is None else (results[0].squeeze(0), results[1].squeeze(0))
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(out_partial: Array, lse_partial: Array, out: Array = None, out_dtype: Any = None) -> Arrays:
    """Joins attention over separate keys: (splits, batch, queries, heads, size) and its lse, which lacks the last axis.

    Returns (out, lse). A part whose lse is -inf saw no key, and its output may hold anything.
    """
    expect_axes(out_partial, "out_partial", "splits", "batch", "queries", "heads", "head_size")
    expect_axes(lse_partial, "lse_partial", *out_partial.shape[:4])
    lse = lse_partial.logsumexp(0)
    unseen = (lse_partial == -math.inf)[..., None]
    joined = (out_partial * (lse_partial - lse).exp()[..., None]).masked_fill(unseen, 0).sum(0)
    if out is None:
        return joined.to(out_dtype or out_partial.dtype), lse
    expect_axes(out, "out", *joined.shape)
    return out.copy_(joined), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Array,
    qkv_dtype: Any = None,
    headdim_v: int | None = None,
    cu_seqlens_q: Array = None,
    cu_seqlens_k_new: Array = None,
    cache_leftpad: Array = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] | int = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Array:
    """An opaque hint for flash_attn_with_kvcache. seqfuse's kernels schedule themselves, so it holds nothing."""
    return cache_seqlens.new_zeros(batch_size + 1)
