"""FlashAttention 2's functions. Argument names and order are that package's.

Each returns out, or with return_attn_probs (out, lse, S_dmask). lse is +inf where no key is seen, and S_dmask is empty
without dropout. The varlen functions' lse is (heads, total), and their greatest lengths only size S_dmask.
"""

import math
from collections.abc import Sequence
from typing import Any

from seqfuse.compat._flash import as_batch, attend_to_stack, expect_axes
from seqfuse.compat._flash2_cache import flash_attn_with_kvcache as flash_attn_with_kvcache
from seqfuse.frameworks import Array, Arrays
from seqfuse.ops._head_padding import attention_for
from seqfuse.ops.attention import draw_seed, is_tensor


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | int = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are (batch, length, heads, head_size)."""
    options = _options(q, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    results = attention_for(q, v)(q, k, v, return_lse=return_attn_probs, **options)
    return _with_probs(results, q, k, options) if return_attn_probs else results


def flash_attn_kvpacked_func(
    q: Array,
    kv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | int = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (batch, keys, 2, kv_heads, head_size)."""
    expect_axes(kv, "kv", "batch", "keys", 2, "kv_heads", "head_size")
    options = _options(kv, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    results = attend_to_stack(kv, q, kv.shape[3], **options)
    return _with_probs(results, q, kv[:, :, 0], options) if return_attn_probs else results[0]


def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | int = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, length, 3, heads, head_size)."""
    expect_axes(qkv, "qkv", "batch", "length", 3, "heads", "head_size")
    options = _options(qkv, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    results = attend_to_stack(qkv, None, qkv.shape[3], **options)
    return _with_probs(results, qkv[:, :, 0], qkv[:, :, 1], options) if return_attn_probs else results[0]


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | int = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array = None,
) -> Any:
    """q, k and v are (total, heads, head_size). With block_table, k and v are (pages, page_size, kv_heads, head_size),
    cu_seqlens_k only gives the lengths, and there is no gradient."""
    options = _options(q, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    _add_boundaries(options, cu_seqlens_q, cu_seqlens_k)
    q = as_batch(q, "q", cu_seqlens_q)
    if block_table is None:
        k, v = as_batch(k, "k", cu_seqlens_k), as_batch(v, "v", cu_seqlens_k)
    else:
        options.update({"cu_seqlens_k": None, "key_lengths": cu_seqlens_k.diff(), "page_table": block_table})
    results = attention_for(q, v)(q, k, v, return_lse=return_attn_probs, **options)
    return _with_probs(results, q, k, options, max_seqlen_q, max_seqlen_k) if return_attn_probs else results.squeeze(0)


def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | int = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (total, 2, kv_heads, head_size)."""
    expect_axes(kv, "kv", "total", 2, "kv_heads", "head_size")
    options = _options(kv, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    _add_boundaries(options, cu_seqlens_q, cu_seqlens_k)
    q = as_batch(q, "q", cu_seqlens_q)
    results = attend_to_stack(kv[None], q, kv.shape[2], **options)
    if return_attn_probs:
        return _with_probs(results, q, kv[None, :, 0], options, max_seqlen_q, max_seqlen_k)
    return results[0].squeeze(0)


def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | int = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (total, 3, heads, head_size)."""
    expect_axes(qkv, "qkv", "total", 3, "heads", "head_size")
    options = _options(qkv, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    _add_boundaries(options, cu_seqlens, cu_seqlens)
    results = attend_to_stack(qkv[None], None, qkv.shape[2], **options)
    if return_attn_probs:
        return _with_probs(results, qkv[None, :, 0], qkv[None, :, 1], options, max_seqlen, max_seqlen)
    return results[0].squeeze(0)


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The keys that share a running maximum in S_dmask: the original's tile, on an A100 or an H100."""
    if head_dim <= 64:
        return 64 if is_dropout and head_dim > 32 else 128
    return 32 if is_dropout and 96 < head_dim <= 128 else 64


def _options(
    like: Array,
    dropout: float,
    scale: float | None,
    causal: bool,
    window: Sequence[int] | int,
    softcap: float,
    slopes: Array,
    deterministic: bool,
) -> dict[str, Any]:
    """seqfuse.attention's keywords."""
    options: dict[str, Any] = {"causal": causal, "scale": scale, "deterministic": deterministic, "softcap": softcap}
    options["window"] = None if window == (-1, -1) else window
    if slopes is not None:
        options["alibi_slopes"] = slopes.detach() if is_tensor(slopes) else slopes
    if dropout:
        options["dropout"], options["dropout_seed"] = dropout, draw_seed(like)
    return options


def _add_boundaries(options: dict[str, Any], cu_seqlens_q: Array, cu_seqlens_k: Array) -> None:
    for name, boundaries in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        expect_axes(boundaries, name, "sequences + 1")
        options[name] = boundaries


def _with_probs(results: Arrays, q: Array, k: Array, options: dict[str, Any], *greatest_lengths: int) -> Arrays:
    """(out, lse, S_dmask) from attention's (out, lse). Packed sequences come with their two greatest lengths."""
    out, lse = results
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    if "dropout" in options:
        from seqfuse.compat._flash_probs import signed_weights

        block = _get_block_size_n(q.device, q.shape[3], True, options["causal"])
        probs = signed_weights(q, k, block, *greatest_lengths, **options).to(out.dtype)
    else:
        probs = out.new_empty(0)
    return (out.squeeze(0), lse.squeeze(0), probs) if greatest_lengths else (out, lse, probs)
