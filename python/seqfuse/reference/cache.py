"""Decoding with a cache, in plain PyTorch."""

from typing import Any

from torch import Tensor

from seqfuse.reference.attention import Rows, attention
from seqfuse.reference.rotary import rotary, turn


def cache_append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    cache_lengths: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    cache_rows: Tensor | None = None,
    page_table: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    offsets: Tensor | None = None,
) -> Tensor:
    """What seqfuse.cache_append does."""
    if cos is not None and sin is not None:
        offsets = cache_lengths if offsets is None else offsets
        k = rotary(k, cos, sin, interleaved=interleaved, offsets=offsets, cu_seqlens=cu_seqlens)
    new = Rows.of(k, cu_seqlens, None, None)
    sequences, steps = new.used.nonzero(as_tuple=True)
    items, rows = sequences if cache_rows is None else cache_rows[sequences], cache_lengths[sequences] + steps
    if page_table is not None:
        items, rows = page_table[sequences, rows // k_cache.shape[1]], rows % k_cache.shape[1]
    k_cache[items, rows] = new.gather(k)[new.used]
    v_cache[items, rows] = new.gather(v)[new.used]
    return (cache_lengths + new.used.sum(1)).int()


def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_lengths: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cache_rows: Tensor | None = None,
    page_table: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    offsets: Tensor | None = None,
    advance_queries: bool = True,
    **options: Any,
) -> Any:
    """What seqfuse.attention_with_cache does."""
    slots: dict[str, Any] = {"cache_rows": cache_rows, "page_table": page_table}
    if k is not None and v is not None and cache_lengths is not None:
        offsets = cache_lengths if offsets is None else offsets
        if cos is not None and sin is not None and advance_queries:
            q = rotary(q, cos, sin, interleaved=interleaved, offsets=offsets, cu_seqlens=cu_seqlens_q)
        elif cos is not None and sin is not None:
            rows = Rows.of(q, cu_seqlens_q, None, None)
            positions = offsets[:, None] * rows.used
            turned = turn(rows.gather(q), cos[positions], sin[positions], interleaved)
            q = rows.scatter(turned.to(q.dtype), len(q), q.shape[1], 0)
        cache_lengths = cache_append(
            k_cache, v_cache, k, v, cache_lengths, cu_seqlens=cu_seqlens, cos=cos, sin=sin, interleaved=interleaved,
            offsets=offsets, **slots,
        )  # fmt: skip
    return attention(q, k_cache, v_cache, key_lengths=cache_lengths, cu_seqlens_q=cu_seqlens_q, **slots, **options)
