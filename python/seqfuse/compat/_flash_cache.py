"""What the flash_attn_with_kvcache of FlashAttention 2 and 3 share."""

from typing import Any

from seqfuse.compat._flash import expect_axes
from seqfuse.frameworks import Array, Arrays


def hides_keys(window: Any) -> bool:
    return window is not None and (max(window) if isinstance(window, (tuple, list)) else window) >= 0


def slots(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array,
    lengths: Any,
    rows: Array,
    pages: Array,
    cu_seqlens_q: Array = None,
) -> Arrays:
    """Returns (k_cache, v_cache, cache_lengths, cache_rows, page_table) as attention_with_cache takes them."""
    try:
        items, sequences = k_cache.shape[0], q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    except (AttributeError, IndexError):  # the operators will say what is wrong
        return k_cache, v_cache, lengths, rows, pages
    if rows is not None and pages is not None:
        rows, pages = None, pages[rows]
    elif rows is None and pages is None and items > sequences:
        k_cache, v_cache = k_cache[:sequences], v_cache[:sequences]
    if isinstance(lengths, int):
        import torch

        expect_axes(k_cache, "k_cache", "batch or pages", "rows", "kv_heads", "head_size")
        capacity, new = k_cache.shape[1] * (1 if pages is None else pages.shape[-1]), 0 if k is None else k.shape[1]
        if not 0 <= lengths <= capacity - new:
            raise ValueError(f"cache_seqlens: got {lengths}, expected room for {new} more in a capacity of {capacity}")
        lengths = torch.full((sequences,), lengths, dtype=torch.int32, device=k_cache.device)
    return k_cache, v_cache, lengths, rows, pages
