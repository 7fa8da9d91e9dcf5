"""Mamba-2's scan as a loop over tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.reference._recurrence import run, used_tokens, with_spare_tokens


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    """What seqfuse.ssd computes, in float32 or a wider dtype of x's."""
    wide, used = torch.promote_types(x.dtype, torch.float32), used_tokens(x, cu_seqlens)
    heads, groups = x.shape[2], B.shape[2]

    def tokens(tensor: Tensor) -> Tensor:
        return tensor[:, :used].to(wide)

    t = tokens(dt) if dt_bias is None else tokens(dt) + dt_bias
    if dt_softplus:
        t = functional.softplus(t)
    if dt_limit is not None:
        t = t.clamp(*dt_limit)
    decay = torch.exp(t * A)
    if seq_idx is not None:
        changes = seq_idx[:, :used] != seq_idx[:, :used].roll(1, dims=1)
        firsts = [0] if cu_seqlens is None else cu_seqlens.tolist()
        changes[:, [first for first in firsts if first < used]] = False
        decay = decay.masked_fill(changes[..., None], 0)

    inputs = tokens(x)
    if initial_state is None:
        sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        initial_state = inputs.new_zeros(sequences, heads, x.shape[3], B.shape[3])
    writes, reads = (tokens(each).repeat_interleave(heads // max(groups, 1), dim=2) for each in (B, C))
    columns = (each[..., None] for each in (t[..., None] * inputs, writes, reads, decay[..., None]))
    y, state = run(_step, tuple(columns), initial_state.to(wide), cu_seqlens)
    y = y.squeeze(4)
    if D is not None:
        y = y + (D if D.ndim == 2 else D[:, None]) * inputs
    if z is not None:
        y = y * functional.silu(tokens(z))
    out = with_spare_tokens(y, x)
    return (out, state) if return_final_state else out


def _step(state: Tensor, x: Tensor, B: Tensor, C: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors are columns."""
    state = decay * state + x @ B.mT
    return state @ C, state
