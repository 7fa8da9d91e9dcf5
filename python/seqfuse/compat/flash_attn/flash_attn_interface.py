"""FlashAttention 2's functions. Argument names and order are that package's."""

import math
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
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Returns out, or with return_attn_probs (out, lse, an empty dropout mask). lse is +inf where no key is seen."""
    if dropout_p != 0:
        raise not_built("dropout_p", dropout_p, 0.0)
    if softcap != 0:
        raise not_built("softcap", softcap, 0.0)
    if alibi_slopes is not None:
        raise not_built("alibi_slopes", alibi_slopes, None)
    causal = is_causal(causal, window_size)
    results = attention(
        q, k, v, causal=causal, scale=softmax_scale, deterministic=deterministic, return_lse=return_attn_probs
    )
    if not return_attn_probs:
        return results
    out, lse = results
    return out, lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0)
