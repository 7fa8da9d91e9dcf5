"""The gated norms under mamba_ssm's names."""

import torch
from torch import Tensor

from seqfuse.nn.norm import Device, NormParameters
from seqfuse.ops.norm import layer_norm, rms_norm


def layernorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """norm(x) * silu(z), or norm(x * silu(z)). If x and z differ in dtype it runs in float32, and returns x's dtype."""
    if (
        isinstance(x, Tensor)
        and isinstance(z, Tensor)
        and x.dtype != z.dtype
        and torch.float64 not in (x.dtype, z.dtype)
    ):
        return layernorm_fn(x.float(), weight, bias, z.float(), eps, group_size, norm_before_gate, is_rms_norm).to(
            x.dtype
        )
    norm = rms_norm if is_rms_norm else layer_norm
    out: Tensor = norm(x, weight, bias, eps=eps, group_size=group_size, gate=z, gate_first=not norm_before_gate)
    return out


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, True)


class RMSNorm(NormParameters):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, weight=True, bias=False, device=device, dtype=dtype)
        self.group_size = group_size
        self.norm_before_gate = norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)
