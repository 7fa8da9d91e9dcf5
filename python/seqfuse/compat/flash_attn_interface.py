"""FlashAttention 3's module. Argument names and order are that package's.

Each function returns out, or with return_attn_probs (out, lse). lse is -inf where no key is seen. pack_gqa, sm_margin
and the greatest lengths only steer the original's schedule, so they change nothing.
"""

from collections.abc import Sequence
from typing import Any

from seqfuse.compat._flash import as_batch, attend_to_stack, refuse_fp8, stacked_heads
from seqfuse.compat._flash3_cache import flash_attn_combine as flash_attn_combine
from seqfuse.compat._flash3_cache import flash_attn_with_kvcache as flash_attn_with_kvcache
from seqfuse.compat._flash3_cache import get_scheduler_metadata as get_scheduler_metadata
from seqfuse.frameworks import Array
from seqfuse.ops._head_padding import attention_for


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Array = None,
    q_descale: Array = None,
    k_descale: Array = None,
    v_descale: Array = None,
    window_size: Sequence[int] | int = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are (batch, length, heads, size)."""
    refuse_fp8(q, qv, q_descale, k_descale, v_descale)
    return attention_for(q, v)(
        q,
        k,
        v,
        causal=causal,
        scale=softmax_scale,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        window=None if window_size == (-1, -1) else window_size,
        chunk=attention_chunk,
        softcap=softcap,
        splits=num_splits if num_splits > 0 else 0,
    )


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Array = None,
    seqused_k: Array = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Array = None,
    q_descale: Array = None,
    k_descale: Array = None,
    v_descale: Array = None,
    window_size: Sequence[int] | int = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are (total, heads, size), and lse is (heads, total). A side whose cu_seqlens is None is a batch."""
    refuse_fp8(q, qv, q_descale, k_descale, v_descale)
    results = attention_for(q, v)(
        as_batch(q, "q", cu_seqlens_q),
        as_batch(k, "k", cu_seqlens_k),
        as_batch(v, "v", cu_seqlens_k),
        causal=causal,
        scale=softmax_scale,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        window=window_size,
        chunk=attention_chunk,
        softcap=softcap,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        query_lengths=seqused_q,
        key_lengths=seqused_k,
        splits=num_splits if num_splits > 0 else 0,
    )
    if cu_seqlens_q is None:
        return results
    return (results[0].squeeze(0), results[1].squeeze(0)) if return_attn_probs else results.squeeze(0)


def flash_attn_qkvpacked_func(
    qkv: Array,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Array = None,
    k_descale: Array = None,
    v_descale: Array = None,
    window_size: Sequence[int] | int = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, length, 3, heads, size), or with num_heads_q (batch, length, num_heads_q + 2 * kv_heads, size)."""
    refuse_fp8(qkv, None, q_descale, k_descale, v_descale)
    _, kv_heads = stacked_heads(qkv, num_heads_q)
    results = attend_to_stack(
        qkv,
        None,
        kv_heads,
        causal=causal,
        scale=softmax_scale,
        deterministic=deterministic,
        window=window_size,
        chunk=attention_chunk,
        softcap=softcap,
    )
    return results if return_attn_probs else results[0]
