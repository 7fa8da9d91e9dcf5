"""The gated delta rule as a loop over tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.ops.gated_delta_rule import BetaActivation
from seqfuse.reference._recurrence import run, used_tokens, with_spare_tokens


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_activation: BetaActivation = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
) -> Any:
    """What seqfuse.gated_delta_rule and seqfuse.gated_delta_rule_step compute, in float32 or a wider dtype of v's."""
    wide, used = torch.promote_types(v.dtype, torch.float32), used_tokens(v, cu_seqlens)
    heads, key_size = q.shape[2:]

    def tokens(tensor: Tensor) -> Tensor:
        return tensor[:, :used].to(wide)

    def by_value_head(x: Tensor) -> Tensor:
        if normalize_qk:
            x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(v.shape[2] // max(heads, 1), dim=2)

    queries, keys, values = by_value_head(tokens(q)), by_value_head(tokens(k)), tokens(v)
    log_decay = values.new_zeros(values.shape[:3]) if g is None else tokens(g)
    if A_log is not None:
        log_decay = -A_log.to(wide).exp() * functional.softplus(log_decay if dt_bias is None else log_decay + dt_bias)
    log_decay = log_decay[..., None, None]
    if gk is not None:
        log_decay = log_decay + tokens(gk)[..., :, None]
    if gv is not None:
        log_decay = log_decay + tokens(gv)[..., None, :]
    strength = values.new_ones(values.shape[:3]) if beta is None else tokens(beta)
    if beta_activation is not None:
        strength = strength.sigmoid() * (2 if beta_activation == "double_sigmoid" else 1)

    if initial_state is None:
        state = values.new_zeros(
            len(v) if cu_seqlens is None else len(cu_seqlens) - 1, v.shape[2], key_size, v.shape[3]
        )
    else:
        state = (initial_state.mT if state_v_first else initial_state).to(wide)
    rows = (each.unsqueeze(3) for each in (values, queries, keys, strength[..., None]))
    out, state = run(_step, (*rows, log_decay.exp()), state, cu_seqlens)
    out = with_spare_tokens(out.squeeze(3) * (key_size**-0.5 if scale is None else scale), v)
    return (out, state.mT if state_v_first else state) if return_final_state else out


def _step(state: Tensor, v: Tensor, q: Tensor, k: Tensor, beta: Tensor, decay: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors are rows."""
    state = decay * state
    state = state + k.mT @ (beta * (v - k @ state))
    return q @ state, state
