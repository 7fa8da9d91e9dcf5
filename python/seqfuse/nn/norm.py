"""The fused norms as layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from seqfuse.ops.norm import GateActivation, layer_norm, rms_norm

Device = torch.device | str | int | None


class NormParameters(nn.Module):
    """A weight of ones and a bias of zeros, either of which may be left out."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(self, features: int, eps: float, weight: bool, bias: bool, device: Device, dtype: torch.dtype | None):
        super().__init__()
        if features < 1:
            raise ValueError(f"features: got {features}, expected at least 1")
        self.features = features
        self.eps = eps
        for name, wanted in (("weight", weight), ("bias", bias)):
            empty = torch.empty(features, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty) if wanted else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.features}, eps={self.eps}"


class _Norm(NormParameters):
    _function: Callable[..., Any]
    _has_bias_by_default: bool

    def __init__(
        self,
        features: int,
        *,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool | None = None,
        group_size: int | None = None,
        gate_activation: GateActivation = "silu",
        gate_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        has_bias = elementwise_affine and (self._has_bias_by_default if bias is None else bias)
        super().__init__(features, eps, elementwise_affine, has_bias, device, dtype)
        self.group_size = group_size
        self.gate_activation = gate_activation
        self.gate_first = gate_first

    def forward(
        self,
        x: Tensor,
        *,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
        return_sum: bool = False,
        float32_sum: bool = False,
    ) -> Any:
        if self.weight is None and isinstance(x, Tensor) and x.shape[-1:] != (self.features,):
            raise ValueError(f"x: got shape {tuple(x.shape)}, expected (..., features={self.features})")
        return self._function(
            x,
            self.weight,
            self.bias,
            eps=self.eps,
            group_size=self.group_size,
            residual=residual,
            gate=gate,
            gate_activation=self.gate_activation,
            gate_first=self.gate_first,
            return_sum=return_sum,
            float32_sum=float32_sum,
        )


class RMSNorm(_Norm):
    """seqfuse.rms_norm with a weight, and a bias if asked. It loads the state_dict of torch.nn.RMSNorm."""

    _function = staticmethod(rms_norm)
    _has_bias_by_default = False


class LayerNorm(_Norm):
    """seqfuse.layer_norm with a weight, and a bias unless told not to. It loads torch.nn.LayerNorm's state_dict."""

    _function = staticmethod(layer_norm)
    _has_bias_by_default = True
