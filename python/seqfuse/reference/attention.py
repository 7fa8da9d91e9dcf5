"""Attention as the textbook writes it, with every score in memory."""

from typing import Any, Literal

import torch
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    return_lse: bool = False,
) -> Any:
    """What seqfuse.attention computes. Every step, and lse too, is in the inputs' dtype."""
    if layout == "bshd":
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    group = q.shape[1] // k.shape[1]
    if group > 1:
        k, v = (each.repeat_interleave(group, dim=1) for each in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    scores = q @ k.transpose(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)

    # The first `blind` queries see no key. They stay out of the softmax, which would give them NaN.
    blind = max(queries - keys, 0) if causal else 0
    if causal:
        hidden = torch.ones(queries - blind, keys, dtype=torch.bool, device=q.device).triu(1 + keys - queries + blind)
        scores = scores[:, :, blind:].masked_fill(hidden, -torch.inf)
    out = scores.softmax(dim=3) @ v
    if blind:
        out = torch.nn.functional.pad(out, (0, 0, blind, 0))
    if layout == "bshd":
        out = out.transpose(1, 2)
    if not return_lse:
        return out
    return out, torch.nn.functional.pad(scores.logsumexp(dim=3), (blind, 0), value=-torch.inf)
