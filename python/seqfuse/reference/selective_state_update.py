"""One token of the selective scan."""

import torch
from torch import Tensor
from torch.nn import functional


def selective_state_update(
    state: Tensor,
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
    state_indices: Tensor | None = None,
) -> Tensor:
    """What seqfuse.selective_state_update computes, in place. The step size and the gate are in the dtypes of delta and
    z, and the rest in A's."""
    t = delta if delta_bias is None else delta + delta_bias.to(delta.dtype)
    t = (functional.softplus(t) if delta_softplus else t).to(A.dtype)
    B, C = (_by_channel(each.to(A.dtype), u) for each in (B, C))
    before = state if state_indices is None else state[state_indices.clamp(min=0)]
    after = torch.exp(t[..., None] * A) * before + (t * u)[..., None] * B
    out = (after * C).sum(-1)
    if D is not None:
        out = out + D.to(A.dtype) * u
    if z is not None:
        out = out * functional.silu(z)

    if state_indices is None:
        state.copy_(after)
    else:
        live = state_indices >= 0
        state[state_indices[live]] = after[live].to(state.dtype)
        out[~live] = 0
    return out.to(u.dtype)


def _by_channel(coupling: Tensor, u: Tensor) -> Tensor:
    """B or C as something that broadcasts to u's shape followed by the state's axis."""
    if coupling.ndim == 2:
        coupling = coupling[:, None]
    else:
        coupling = coupling.repeat_interleave(u.shape[1] // coupling.shape[1], dim=1)
    return coupling[:, :, None] if u.ndim == 3 else coupling
