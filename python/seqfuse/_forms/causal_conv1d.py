"""The causal convolution: include/seqfuse/causal_conv1d.h. Its state is the last inputs, tokens first."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse._forms import checks
from seqfuse._forms.spans import Fields, Recurrence, Slots, Tensors, span_for, viewed, zero_states


def forward(call: Fields) -> None:
    recurrence = _recurrence_of(call, call.x, call.initial_state, call.cu_seqlens, call.seq_idx)
    recurrence.forward(*_tokens_first(call.out, call.final_state))


def backward(call: Fields) -> None:
    dout, dfinal, dx, dinitial = _tokens_first(call.dout, call.dfinal_state, call.dx, call.dinitial_state)
    recurrence = _recurrence_of(call, call.x, call.initial_state, call.cu_seqlens, call.seq_idx)
    recurrence.backward(dout, dfinal, (dx, None), (call.dweight, call.dbias), dinitial)


def update(call: Fields) -> None:
    x, out = (each if each.ndim == 3 else each[..., None] for each in (call.x, call.out))
    slots = Slots(call.state, call.state_indices)
    states, seen, length = slots.read(), call.cache_seqlens, x.shape[2]
    if seen is not None:
        for position, value in enumerate(seen.tolist()):
            checks.between("cache_seqlens", value, position, 0, 2**63 - 1)
        states = _turned(states, seen.long())
    _recurrence_of(call, x, states[..., 1 - call.weight.shape[1] :], None, None).forward(out.mT, None)
    states = torch.cat([states[..., length:], x[..., -states.shape[2] :]], 2)
    slots.write(states if seen is None else _turned(states, -seen.long() - length))
    slots.clear_padding(out)


def _turned(ring: Tensor, by: Tensor) -> Tensor:
    columns = (by[:, None] + torch.arange(ring.shape[2], device=ring.device)) % ring.shape[2]
    return ring.gather(2, columns[:, None].expand(ring.shape))


def _tokens_first(*tensors: Any) -> list[Any]:
    return viewed(lambda each: each.mT, *tensors)


def _recurrence_of(call: Fields, x: Tensor, initial: Any, cu_seqlens: Any, ids: Any) -> Recurrence:
    (batch, channels, length), width = x.shape, call.weight.shape[1]
    initial = zero_states(x, batch, cu_seqlens, width - 1, channels) if initial is None else initial.mT
    seen = None  # whether each token sees each of its taps
    if ids is not None:
        earlier = functional.pad(ids, (width - 1, 0), value=-1)
        seen = torch.stack([(earlier[:, w : w + length] == ids) & (ids >= 0) for w in range(width)], 2)
    span = span_for(batch * channels * width)
    return Recurrence(partial(_span, call), (x.mT, seen), (call.weight, call.bias), initial, cu_seqlens, span)


def _span(call: Fields, state: Tensor, x: Tensor, seen: Any, weight: Tensor, bias: Any) -> Tensors:
    extended, length = torch.cat([state, x], 1), x.shape[1]
    taps = torch.stack([extended[:, w : w + length] for w in range(weight.shape[1])], 2)
    out = ((taps if seen is None else taps.where(seen[..., None], 0)) * weight.T).sum(2)
    out = out if bias is None else out + bias
    out = functional.silu(out) if call.activation else out
    return out if seen is None else out.where(seen[:, :, -1:], 0), extended[:, length:]
