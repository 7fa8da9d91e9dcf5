"""The causal convolution as a sum of shifted copies, one sequence at a time."""

import itertools
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad, silu


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    return_final_state: bool = False,
) -> Any:
    """What seqfuse.causal_conv1d computes. The arithmetic is in the dtype that x and the filter promote to."""
    if initial_state is None:
        sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        initial_state = x.new_zeros(sequences, x.shape[1], weight.shape[1] - 1)
    if cu_seqlens is None:
        out, final_state = _convolve(x, weight, bias, activation, initial_state, seq_idx)
    else:
        boundaries = cu_seqlens.tolist()
        pieces = [
            _convolve(x[:, :, begin:end], weight, bias, activation, initial_state[i : i + 1], None)
            for i, (begin, end) in enumerate(itertools.pairwise(boundaries))
        ]
        out = pad(torch.cat([x[:, :, :0], *(piece[0] for piece in pieces)], dim=2), (0, x.shape[2] - boundaries[-1]))
        final_state = torch.cat([initial_state[:0], *(piece[1] for piece in pieces)])
    return (out, final_state) if return_final_state else out


def causal_conv1d_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = None,
    state_indices: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """What seqfuse.causal_conv1d_update computes, and does to `state`."""
    tokens = x if x.ndim == 3 else x[:, :, None]
    out = torch.zeros_like(tokens)
    for item, slot in enumerate(range(len(x)) if state_indices is None else state_indices.tolist()):
        if slot < 0:
            continue
        # Turning a ring back by the tokens it has seen puts its oldest column first.
        seen = 0 if cache_seqlens is None else int(cache_seqlens[item])
        before = state[slot].roll(-seen, dims=1)
        history = before[None, :, 1 - weight.shape[1] :]
        out[item] = _convolve(tokens[item : item + 1], weight, bias, activation, history, None)[0][0]
        after = torch.cat([before, tokens[item]], dim=1)[:, tokens.shape[2] :]
        state[slot] = after if cache_seqlens is None else after.roll(seen + tokens.shape[2], dims=1)
    return out if x.ndim == 3 else out[:, :, 0]


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, state: Tensor, seq_idx: Tensor | None
) -> tuple[Tensor, Tensor]:
    length, width = x.shape[2], weight.shape[1]
    extended = torch.cat([state, x], dim=2)
    taps = [extended[:, :, w : w + length] for w in range(width)]
    if seq_idx is not None:
        ids = seq_idx[:, None]
        earlier = pad(ids, (width - 1, 0), value=-1)
        taps = [tap.where((earlier[:, :, w : w + length] == ids) & (ids >= 0), 0) for w, tap in enumerate(taps)]
    out = (torch.stack(taps, dim=3) * weight[:, None]).sum(dim=3)
    if bias is not None:
        out = out + bias[:, None]
    if activation is not None:
        out = silu(out)
    if seq_idx is not None:
        out = out.where(seq_idx[:, None] >= 0, 0)
    return out.to(x.dtype), extended[:, :, length:]
