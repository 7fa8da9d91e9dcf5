"""Rotary position embedding in plain PyTorch."""

import torch
from torch import Tensor

from seqfuse.reference.attention import Rows


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    inverse: bool = False,
) -> Tensor:
    """What seqfuse.rotary computes, in the dtype that x and the tables promote to."""
    rows = None if cu_seqlens is None else Rows.of(x, cu_seqlens, None, None)
    tokens = x if rows is None else rows.gather(x)
    steps = torch.arange(tokens.shape[1], device=x.device)
    positions = steps + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    if rows is not None:
        positions = positions * rows.used
    turned = turn(tokens, cos[positions], -sin[positions] if inverse else sin[positions], interleaved).to(x.dtype)
    return turned if rows is None else rows.scatter(turned, 1, x.shape[1], 0)


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is (..., length, heads, head_size), and the tables have a row for each token: (..., length, pairs)."""
    pairs = cos.shape[-1]
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    axis = -1 if interleaved else -2
    a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned, x[..., 2 * pairs :]], -1)
