"""Decoding with a cache of keys and values."""

from typing import Any

from seqfuse import _native
from seqfuse.frameworks import Array, Arrays, Framework, Operator, framework_of
from seqfuse.ops.attention import attention


def cache_append(
    k_cache: Array,
    v_cache: Array,
    k: Array,
    v: Array,
    cache_lengths: Array,
    *,
    cu_seqlens: Array = None,
    cache_rows: Array = None,
    page_table: Array = None,
    cos: Array = None,
    sin: Array = None,
    interleaved: bool = False,
    offsets: Array = None,
) -> Array:
    """Writes each sequence's new keys and values into the caches, after the rows that it already uses.

    Args:
        k_cache, v_cache: (sequences, capacity, kv_heads, size), updated in place. With cache_rows they have any number
            of items, and with page_table they are (pages, page_size, kv_heads, size).
        k, v: (batch, length, kv_heads, size), in the caches' dtype.
        cache_lengths: (sequences), the rows in use. It is not changed.
        cu_seqlens: (sequences + 1), the boundaries of new tokens that are packed in a batch of 1.
        cache_rows, page_table: as in attention.
        cos, sin, interleaved: k is turned on the way, as by rotary.
        offsets: (sequences), the position of each one's first new token; by default cache_lengths.

    Returns:
        int32 (sequences), the rows in use afterwards.
    """
    framework = framework_of(k, "k")
    tensors = (cache_lengths, cu_seqlens, cache_rows, page_table, cos, sin, offsets, None, None)
    return _append(framework, k, v, k_cache, v_cache, tensors, (interleaved, False, False))[0]


def attention_with_cache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array = None,
    v: Array = None,
    *,
    cache_lengths: Array = None,
    cu_seqlens_q: Array = None,
    cu_seqlens: Array = None,
    cache_rows: Array = None,
    page_table: Array = None,
    cos: Array = None,
    sin: Array = None,
    interleaved: bool = False,
    offsets: Array = None,
    advance_queries: bool = True,
    **options: Any,
) -> Any:
    """One step of decoding: cache_append of k and v, if they are given, then attention of q over the caches.

    Args:
        q: (batch, queries, heads, head_size), or with cu_seqlens_q packed in a batch of 1.
        k_cache, v_cache, k, v, cache_lengths, cu_seqlens, cache_rows, page_table: as in cache_append. Without k and v,
            cache_lengths may be left out, and the whole cache is then used.
        cos, sin, interleaved, offsets: as in cache_append, and only with k and v. q is turned too.
        advance_queries: query i is turned at its sequence's offset + i. If false, all are turned at the offset.
        options: those of attention, such as causal, window, key_starts, sinks, splits and return_lse, but not layout.

    Returns:
        What attention returns. With k and v there is no gradient.
    """
    if "layout" in options:
        raise TypeError("layout: got one, expected (batch, length, heads, size) views, which may have any strides")
    q, cache_lengths = begin_step(
        q, k_cache, v_cache, k, v, cache_lengths, cu_seqlens_q, cu_seqlens, cache_rows, page_table, cos, sin, offsets,
        interleaved, advance_queries,
    )  # fmt: skip
    return attention(
        q,
        k_cache,
        v_cache,
        key_lengths=cache_lengths,
        cu_seqlens_q=cu_seqlens_q,
        cache_rows=cache_rows,
        page_table=page_table,
        **options,
    )


def begin_step(
    q: Array, k_cache: Array, v_cache: Array, k: Array, v: Array, lengths: Array, cu_seqlens_q: Array,
    cu_seqlens: Array, rows: Array, pages: Array, cos: Array, sin: Array, offsets: Array, interleaved: bool,
    advance_queries: bool,
) -> Arrays:  # fmt: skip
    """What attention_with_cache does before it attends. Returns that call's (q, key_lengths).

    The adapters call it directly: passing some twenty keywords on would cost them several microseconds.
    """
    if k is None and v is None:
        if cos is sin is offsets is cu_seqlens is None:
            return q, lengths
        raise ValueError("k: got nothing, expected new keys and values with cos, sin, offsets or cu_seqlens")
    framework = framework_of(q, "q")
    q, k, v = framework.autocast(q, k, v)
    if type(k) is not type(q) and k is not None:
        framework.check(k, "k")
    # A q that has been through the append makes a backward pass raise, where it would silently miss k and v.
    with_q = cos is not None or framework.needs_grad(q, k, v)
    tensors = (lengths, cu_seqlens, rows, pages, cos, sin, offsets, q, cu_seqlens_q)
    lengths, turned = _append(framework, k, v, k_cache, v_cache, tensors, (interleaved, not advance_queries, with_q))
    return turned if with_q else q, lengths


def _append(
    framework: Framework, k: Array, v: Array, k_cache: Array, v_cache: Array, tensors: Arrays, options: tuple[bool, ...]
) -> Arrays:
    if k is None or v is None:
        raise ValueError(f"{'k' if k is None else 'v'}: got nothing, expected both k and v")
    if not hasattr(tensors[0], "shape"):
        raise TypeError(f"cache_lengths: got {tensors[0]!r}, expected an array of the rows that each sequence uses")
    framework.will_write(k_cache, "k_cache")
    framework.will_write(v_cache, "v_cache")
    return framework.run(_Append, (k, v, k_cache, v_cache) + tensors, options)


class _Append(Operator):
    name = "cache_append"
    arrays = (
        "Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cache_lengths, Tensor? cu_seqlens, "
        "Tensor? cache_rows, Tensor? page_table, Tensor? cos, Tensor? sin, Tensor? offsets, Tensor? q, "
        "Tensor? cu_seqlens_q"
    )
    options = "bool interleaved, bool queries_stay, bool with_q"
    outputs = 2
    no_gradient = "appending to a cache has no gradient; rotary and attention have"

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: tuple[bool, bool, bool], training: bool) -> Arrays:
        lengths = framework.empty(arrays[0], arrays[4].shape, "int32")
        q = framework.empty_rows_like(arrays[11]) if options[2] else None
        _native.cache_append(framework, arrays, lengths, q, options[:2])
        return lengths, q
