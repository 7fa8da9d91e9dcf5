"""seqfuse.selective_state_update under mamba_ssm's names. Errors call x `u`, and dt `delta`."""

import torch
from torch import Tensor

from seqfuse.ops.selective_state_update import selective_state_update as update
from seqfuse.reference.selective_state_update import selective_state_update as reference


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """A may also be float16 or bfloat16."""
    if isinstance(A, Tensor) and A.dtype in (torch.float16, torch.bfloat16):
        A = _widened(A)
    out: Tensor = update(
        state,
        x,
        dt,
        A,
        B,
        C,
        D=D,
        z=z,
        delta_bias=dt_bias,
        delta_softplus=dt_softplus,
        state_indices=state_batch_indices,
    )
    return out


def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """The same in plain PyTorch, in float32 throughout."""
    return reference(
        state,
        x,
        dt.float(),
        A.float(),
        B,
        C,
        D=D,
        z=None if z is None else z.float(),
        delta_bias=dt_bias,
        delta_softplus=dt_softplus,
        state_indices=state_batch_indices,
    )


def _widened(A: Tensor) -> Tensor:
    """In float32, with its stride-0 axes still so."""
    distinct = A[tuple(slice(1 if stride == 0 else None) for stride in A.stride())]
    return distinct.float().expand_as(A)
