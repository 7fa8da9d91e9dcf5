"""FlashAttention 2's decoding function. Argument names and order are that package's."""

import math
from collections.abc import Sequence
from typing import Any

from seqfuse.compat._flash_cache import hides_keys, slots
from seqfuse.frameworks import Array
from seqfuse.ops.attention import attention
from seqfuse.ops.cache import begin_step


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array = None,
    v: Array = None,
    rotary_cos: Array = None,
    rotary_sin: Array = None,
    cache_seqlens: Array | int = None,
    cache_batch_idx: Array = None,
    cache_leftpad: Array = None,
    block_table: Array = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | int = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v, if given, and attends. Returns out, or (out, lse), where lse is +inf if no key is seen."""
    window = None if window_size == (-1, -1) else window_size
    k_cache, v_cache, lengths, rows, pages = slots(q, k_cache, v_cache, k, cache_seqlens, cache_batch_idx, block_table)
    q, lengths = begin_step(
        q, k_cache, v_cache, k, v, lengths, None, None, rows, pages, rotary_cos, rotary_sin, None, rotary_interleaved,
        causal or hides_keys(window),
    )  # fmt: skip
    results = attention(
        q,
        k_cache,
        v_cache,
        key_lengths=lengths,
        key_starts=cache_leftpad,
        cache_rows=rows,
        page_table=pages,
        scale=softmax_scale,
        causal=causal,
        window=window,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        splits=max(num_splits, 0),
        return_lse=return_softmax_lse,
    )
    return (results[0], results[1].masked_fill(results[1] == -math.inf, math.inf)) if return_softmax_lse else results
