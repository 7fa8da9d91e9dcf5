"""Mamba's scan and its decode step: include/seqfuse/selective_scan.h and selective_state_update.h."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse._forms.chunks import for_each_head
from seqfuse._forms.spans import Fields, Recurrence, Slots, Tensors, span_for, viewed, widened, zero_states

_LEAST_SPAN = 16  # so that the backward pass never keeps a state for each token


def forward(call: Fields) -> None:
    _recurrence_of(call).forward(call.out.mT, call.final_state)


def backward(call: Fields) -> None:
    varying, constant = _couplings(call, call.dB, call.dC)
    du, ddelta, dz, out = viewed(lambda each: each.mT, call.du, call.ddelta, call.dz, call.out)
    dtokens, dweights = (du, ddelta, dz, *varying), (call.dA, call.dD, call.ddelta_bias, *constant)
    _recurrence_of(call).backward(call.dout.mT, call.dfinal_state, dtokens, dweights, call.dinitial_state, out)


def update(call: Fields) -> None:
    slots = Slots(call.state, call.state_indices)
    u, delta, B, C, D, z, bias = map(widened, (call.u, call.delta, call.B, call.C, call.D, call.z, call.delta_bias))
    B, C = (for_each_head(x[:, None] if x.ndim == 3 else x[:, None, None], u.shape[1])[:, 0] for x in (B, C))
    B, C = (x[:, :, None] if u.ndim == 3 else x for x in (B, C))
    t = _step_size(call, delta, bias)
    states = torch.exp(t[..., None] * call.A) * slots.read() + (t * u)[..., None] * B
    call.out.copy_(_gated((states * C).sum(-1), u, D, z))
    slots.write(states)
    slots.clear_padding(call.out)


def _recurrence_of(call: Fields) -> Recurrence:
    batch, initial = len(call.u), call.initial_state
    if initial is None:
        initial = zero_states(call.A, batch, call.cu_seqlens, *call.A.shape)
    varying, constant = _couplings(call, call.B, call.C)
    tokens = *viewed(lambda each: each.mT, call.u, call.delta, call.z), *varying
    weights, span = (call.A, call.D, call.delta_bias, *constant), span_for(batch * call.A.numel(), _LEAST_SPAN)
    return Recurrence(partial(_span, call), tokens, weights, initial, call.cu_seqlens, span, bool(call.reverse))


def _couplings(call: Fields, *tensors: Tensor) -> tuple[Tensors, Tensors]:
    """B and C, or their gradients, as views (batch, length, groups, state, parts) if they vary, and else as weights."""

    def by_token(x: Tensor) -> Tensor:
        parts = 2 if call.A.is_complex() else 1
        return torch.unflatten(x if x.ndim == 4 else x[:, None], 3, (call.u.shape[2], parts)).movedim(3, 1)

    return [by_token(x) if x.ndim > 2 else None for x in tensors], [None if x.ndim > 2 else x for x in tensors]


def _span(call: Fields, state: Tensor, *inputs: Any) -> Tensors:
    u, delta, z, B, C = viewed(lambda each: each.flip(1) if call.reverse else each, *inputs[:5])
    A, D, bias, constant_B, constant_C = inputs[5:]
    t = _step_size(call, delta, bias)
    decays, drives = torch.exp(t[..., None] * A), _times((t * u)[..., None], B, constant_B)
    first = drives[:, :1] + decays[:, :1] * state[:, None]
    states = _scan(decays, torch.cat([first, drives[:, 1:]], 1))
    y = _times(states, C, constant_C).sum(3)
    out = _gated(2 * y.real if A.is_complex() else y, u, D, z)
    return out.flip(1) if call.reverse else out, states[:, -1]


def _step_size(call: Fields, delta: Tensor, bias: Any) -> Tensor:
    t = delta if bias is None else delta + bias
    return functional.softplus(t) if call.delta_softplus else t


def _gated(y: Tensor, u: Tensor, D: Any, z: Any) -> Tensor:
    y = y if D is None else y + D * u
    return y if z is None else y * functional.silu(z)


def _times(values: Tensor, varying: Any, constant: Any) -> Any:
    """(batch, length, channels, state or 1) times B or C."""
    if varying is None:
        return values * constant
    coupling = torch.complex(*varying.unbind(4)) if varying.shape[4] == 2 else varying[..., 0]
    return (values.unflatten(2, (coupling.shape[2], -1)) * coupling[:, :, :, None]).flatten(2, 3)


def _scan(a: Tensor, b: Tensor) -> Tensor:
    """h[t] = a[t] h[t - 1] + b[t] along axis 1, from zero: a scan of pairs of tokens gives every other h."""
    length = a.shape[1]
    if length == 1:
        return b
    if length % 2:
        h = _scan(a[:, :-1], b[:, :-1])
        return torch.cat([h, a[:, -1:] * h[:, -1:] + b[:, -1:]], 1)
    (a_even, a_odd), (b_even, b_odd) = (each.unflatten(1, (-1, 2)).unbind(2) for each in (a, b))
    odd = _scan(a_odd * a_even, a_odd * b_even + b_odd)
    even = torch.cat([b_even[:, :1], a_even[:, 1:] * odd[:, :-1] + b_even[:, 1:]], 1)
    return torch.stack([even, odd], 2).flatten(1, 2)
