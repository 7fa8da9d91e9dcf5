"""The gated delta rule: include/seqfuse/delta_rule.h."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse._forms.chunks import CHUNK, Decays, for_each_head, join, split
from seqfuse._forms.spans import Fields, Recurrence, Slots, Tensors, span_for, viewed, zero_states
from seqfuse.ops.gated_delta_rule import DOUBLE_SIGMOID

_FEW_TOKENS = 4  # up to here a loop over them takes fewer operators than a chunk


def forward(call: Fields) -> None:
    recurrence_of(call, call.initial_state).forward(call.out, *keys_first(call, call.final_state))


def backward(call: Fields) -> None:
    dfinal, dinitial = keys_first(call, call.dfinal_state, call.dinitial_state)
    dtokens = call.dv, call.dq, call.dk, call.dg, call.dbeta, None, None
    recurrence_of(call, call.initial_state).backward(call.dout, dfinal, dtokens, (call.dA_log, call.ddt_bias), dinitial)


def step(call: Fields) -> None:
    if call.state_indices is None:
        forward(call)
        return
    slots = Slots(call.final_state, call.state_indices)
    states = slots.read()
    recurrence = recurrence_of(call, states)
    recurrence.forward(call.out, *keys_first(call, states))
    slots.write(states)
    slots.clear_padding(call.out, None if call.cu_seqlens is None else recurrence.ends)


def keys_first(call: Fields, *states: Any) -> list[Any]:
    return viewed(lambda state: state.mT if call.state_v_first else state, *states)


def scale_of(call: Fields) -> float:
    return float(call.scale if call.has_scale else call.q.shape[3] ** -0.5)


def recurrence_of(call: Fields, initial: Any) -> Recurrence:
    (batch, _, heads, value_size), key_size = call.v.shape, call.k.shape[3]
    (initial,) = keys_first(call, initial)
    if initial is None:
        initial = zero_states(call.v, batch, call.cu_seqlens, heads, key_size, value_size)
    tokens = call.v, call.q, call.k, call.g, call.beta, getattr(call, "gk", None), getattr(call, "gv", None)
    span = span_for(batch * heads * max(CHUNK, key_size, value_size, key_size * value_size // CHUNK), CHUNK)
    return Recurrence(partial(_span, call), tokens, (call.A_log, call.dt_bias), initial, call.cu_seqlens, span)


def normalized(call: Fields, x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) if call.normalize_qk else x


def gates(call: Fields, v: Tensor, g: Any, beta: Any, A_log: Any, dt_bias: Any) -> tuple[Tensor, Tensor]:
    """The log decay and beta, after the steps that are fused in before the recurrence."""
    g = v.new_zeros(v.shape[:3], dtype=torch.float32) if g is None else g
    if A_log is not None:
        g = -A_log.exp() * functional.softplus(g if dt_bias is None else g + dt_bias)
    beta = torch.ones_like(g) if beta is None else beta
    if call.beta_activation:
        beta = beta.sigmoid() * (2 if call.beta_activation == DOUBLE_SIGMOID else 1)
    return g, beta


def _span(
    call: Fields, state: Tensor, v: Tensor, q: Tensor, k: Tensor, g: Any, beta: Any, gk: Any, gv: Any, *weights: Any
) -> Tensors:
    q, k = (for_each_head(normalized(call, each), v.shape[2]) for each in (q, k))
    g, beta = gates(call, v, g, beta, *weights)
    if gk is None and gv is None and v.shape[1] > _FEW_TOKENS:
        out, state = _by_chunk(state, *map(split, (q, k, v, g, beta[..., None])))
        return join(out, v.shape[1]) * scale_of(call), state

    rows = []
    for t in range(v.shape[1]):
        logs = g[:, t, :, None, None]
        logs = logs if gk is None else logs + gk[:, t, :, :, None]
        state = state * (logs if gv is None else logs + gv[:, t, :, None]).exp()
        key = k[:, t, :, None]
        state = state + key.mT * (beta[:, t, :, None, None] * (v[:, t, :, None] - key @ state))
        rows.append((q[:, t, :, None] @ state).squeeze(2))
    return torch.stack(rows, 1) * scale_of(call), state


def _by_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Token i writes k_i u_i' to the state. From a state S, a chunk's u solve (I + L) u = beta (v - decay k S), where
    L holds what each token reads of the earlier ones' writes."""
    decays = Decays.of(g)
    inverse = _inverse_of_unit_lower(beta * (k @ k.mT) * decays.between)
    fresh, recalled = inverse @ (beta * v), inverse @ (beta * decays.from_start * k)
    states, writes = [], []
    for u, w, keys, decay in zip(
        *(x.unbind(1) for x in (fresh, recalled, decays.to_end * k, decays.whole)), strict=True
    ):
        states.append(state)
        writes.append(u - w @ state)
        state = decay * state + keys.mT @ writes[-1]
    out = (decays.from_start * q) @ torch.stack(states, 1) + ((q @ k.mT) * decays.between) @ torch.stack(writes, 1)
    return out, state


def _inverse_of_unit_lower(matrix: Tensor) -> Tensor:
    """(I + the part of `matrix` below its diagonal)^-1, by products alone, since some devices have no triangular solve.
    Each round joins the inverses of two diagonal blocks, which unlike a power series is as stable as substitution."""
    steps = torch.arange(matrix.shape[-1], device=matrix.device)

    def corners(size: int) -> Tensor:
        blocks = steps // size
        return torch.where((blocks[:, None] == blocks + 1) & (blocks % 2 == 0), matrix, 0)

    inverse, size = (steps[:, None] == steps).to(matrix.dtype) - corners(1), 2
    while size < len(steps):
        inverse = inverse - inverse @ corners(size) @ inverse
        size *= 2
    return inverse
