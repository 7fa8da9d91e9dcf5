"""RMS norm and layer norm, one step at a time."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.ops.norm import GateActivation


def _norm(
    centred: bool,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    group_size: int | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: GateActivation = "silu",
    gate_first: bool = False,
    return_sum: bool = False,
    float32_sum: bool = False,
) -> Any:
    """What seqfuse.rms_norm and seqfuse.layer_norm compute. The statistics are in float32 at least, and every other
    step is in the dtype that its operands promote to."""
    wide = torch.promote_types(x.dtype, torch.float32)
    total = x.to(wide) if float32_sum else x
    if residual is not None:
        total = total + residual
    factor = None if gate is None else functional.silu(gate) if gate_activation == "silu" else gate.sigmoid()

    values = total * factor if factor is not None and gate_first else total
    groups = values.to(wide).unflatten(-1, (-1, group_size or x.shape[-1]))
    if centred:
        groups = groups - groups.mean(-1, keepdim=True)
    out = (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + eps)).flatten(-2).to(x.dtype)
    if weight is not None:
        out = out * weight
    if bias is not None:
        out = out + bias
    if factor is not None and not gate_first:
        out = out * factor
    return (out.to(x.dtype), total) if return_sum else out.to(x.dtype)


rms_norm = functools.partial(_norm, False)
layer_norm = functools.partial(_norm, True)
