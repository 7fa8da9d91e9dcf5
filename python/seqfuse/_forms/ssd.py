"""Mamba-2's scan: include/seqfuse/ssd.h."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse._forms.chunks import CHUNK, Decays, for_each_head, join, split
from seqfuse._forms.spans import Fields, Recurrence, Tensors, span_for, zero_states


def forward(call: Fields) -> None:
    _recurrence_of(call).forward(call.out, call.final_state)


def backward(call: Fields) -> None:
    dtokens, dweights = (call.dx, call.ddt, call.dB, call.dC, call.dz, None), (call.dA, call.dD, call.ddt_bias)
    _recurrence_of(call).backward(call.dout, call.dfinal_state, dtokens, dweights, call.dinitial_state)


def _recurrence_of(call: Fields) -> Recurrence:
    (batch, length, heads, head_size), state_size = call.x.shape, call.B.shape[3]
    initial = call.initial_state
    if initial is None:
        initial = zero_states(call.x, batch, call.cu_seqlens, heads, head_size, state_size)
    restarts = None if call.seq_idx is None else call.seq_idx != call.seq_idx.roll(1, 1)
    tokens, weights = (call.x, call.dt, call.B, call.C, call.z, restarts), (call.A, call.D, call.dt_bias)
    span = span_for(batch * heads * max(CHUNK, head_size, state_size, head_size * state_size // CHUNK), CHUNK)
    recurrence = Recurrence(partial(_span, call), tokens, weights, initial, call.cu_seqlens, span)
    if restarts is not None and length:
        restarts[:, [first for first in recurrence.ends if first < length]] = False
    return recurrence


def _span(
    call: Fields, state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Any, restarts: Any, *weights: Any
) -> Tensors:
    (A, D, dt_bias), heads = weights, x.shape[2]
    t = dt if dt_bias is None else dt + dt_bias
    t = functional.softplus(t) if call.dt_softplus else t
    t = t.clamp(call.dt_min, call.dt_max) if call.dt_clamp else t
    decays = Decays.of(split(t * A if restarts is None else (t * A).masked_fill(restarts[..., None], -torch.inf)))

    drive, B, C = split(t[..., None] * x), split(B), split(C)
    writes = (decays.to_end * drive).mT @ for_each_head(B, heads)
    states = []
    for decay, written in zip(decays.whole.unbind(1), writes.unbind(1), strict=True):
        states.append(state)
        state = decay * state + written
    recalled = decays.from_start * (for_each_head(C, heads) @ torch.stack(states, 1).mT)
    out = join(recalled + (for_each_head(C @ B.mT, heads) * decays.between) @ drive, x.shape[1])

    if D is not None:
        out = out + (D if D.ndim == 2 else D[:, None]) * x
    return out if z is None else out * functional.silu(z), state
