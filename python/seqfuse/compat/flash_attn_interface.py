"""FlashAttention 3's module. Argument names and order are that package's."""

from collections.abc import Sequence
from typing import Any

from seqfuse.compat._flash import is_causal
from seqfuse.compat._options import not_built
from seqfuse.frameworks import Array
from seqfuse.ops.attention import attention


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
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Returns out, or with return_attn_probs (out, lse). lse is -inf where no key is seen."""
    for name, tensor in (("qv", qv), ("q_descale", q_descale), ("k_descale", k_descale), ("v_descale", v_descale)):
        if tensor is not None:
            raise not_built(name, tensor, None)
    if attention_chunk != 0:
        raise not_built("attention_chunk", attention_chunk, 0)
    if softcap != 0:
        raise not_built("softcap", softcap, 0.0)
    if num_splits > 1:
        raise not_built("num_splits", num_splits, "1, or 0 for the library's choice")
    if pack_gqa:
        raise not_built("pack_gqa", pack_gqa, "None or False")
    if sm_margin != 0:
        raise not_built("sm_margin", sm_margin, 0)
    causal = is_causal(causal, window_size)
    return attention(
        q, k, v, causal=causal, scale=softmax_scale, deterministic=deterministic, return_lse=return_attn_probs
    )
