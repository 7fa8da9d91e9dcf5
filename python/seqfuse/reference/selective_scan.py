"""The selective scan as a loop over tokens, with every state in memory."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> Any:
    """What seqfuse.selective_scan computes. The step size and the gate are in u's dtype, and the states in A's."""
    batch, _, length = u.shape
    bounds = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    used = bounds[-1]
    real = A.real.dtype

    t = delta[..., :used]
    if delta_bias is not None:
        t = t + delta_bias.to(t.dtype)[:, None]
    if delta_softplus:
        t = functional.softplus(t)
    t, x = t.to(real), u[..., :used].to(real)

    # These are (batch, channels, length, state).
    decay = torch.exp(t[..., None] * A[:, None])
    drive = (t * x)[..., None] * _by_channel_and_token(B, A, used)
    if initial_state is None:
        initial_state = A.new_zeros(batch * (len(bounds) - 1), *A.shape)
    decays, drives = decay.unbind(2), drive.unbind(2)
    states = list(drives)
    final_states = [initial_state[:0]]
    for index, (begin, end) in enumerate(itertools.pairwise(bounds)):
        h = initial_state[index * batch : (index + 1) * batch]
        for token in reversed(range(begin, end)) if reverse else range(begin, end):
            h = states[token] = torch.addcmul(drives[token], decays[token], h)
        final_states.append(h)

    y = ((torch.stack(states, 2) if states else drive) * _by_channel_and_token(C, A, used)).sum(3)
    if A.is_complex():
        y = 2 * y.real
    if D is not None:
        y = y + D[:, None] * x
    if z is not None:
        y = y * functional.silu(z[..., :used])
    out = functional.pad(y.to(u.dtype), (0, length - used))
    return (out, torch.cat(final_states)) if return_final_state else out


def _by_channel_and_token(coupling: Tensor, A: Tensor, tokens: int) -> Tensor:
    """B or C, in any of its forms, as something that broadcasts to (batch, channels, tokens, state)."""
    if coupling.ndim == 2:
        return coupling[:, None]
    coupling = coupling.to(A.real.dtype)
    if A.is_complex():
        coupling = torch.complex(coupling[..., 0::2], coupling[..., 1::2])
    coupling = coupling[..., :tokens].transpose(-1, -2)
    return coupling[:, None] if coupling.ndim == 3 else coupling.repeat_interleave(len(A) // coupling.shape[1], dim=1)
