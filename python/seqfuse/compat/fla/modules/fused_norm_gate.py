"""The gated RMS norm under fla's names."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.nn.norm import Device, NormParameters
from seqfuse.ops.norm import rms_norm


class FusedRMSNormGated(NormParameters):
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if activation not in ("swish", "silu", "sigmoid"):
            raise ValueError(f'activation: got {activation!r}, expected "swish", "silu" or "sigmoid"')
        super().__init__(hidden_size, eps, weight=elementwise_affine, bias=False, device=device, dtype=dtype)
        self.hidden_size, self.elementwise_affine, self.activation = hidden_size, elementwise_affine, activation

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        """norm(x + residual) * activation(g); with prenorm, (that, the sum). g is taken in x's dtype."""
        return rms_norm(
            x,
            self.weight,
            eps=self.eps,
            residual=residual,
            gate=g.to(x.dtype),
            gate_activation="sigmoid" if self.activation == "sigmoid" else "silu",
            return_sum=prenorm,
            float32_sum=residual_in_fp32,
        )
