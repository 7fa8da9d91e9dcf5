"""The norms of a residual stream under mamba_ssm's names."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.compat._options import not_built
from seqfuse.nn.norm import Device, NormParameters
from seqfuse.ops.norm import layer_norm, rms_norm


def layer_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """norm(x + residual); with prenorm, (that, the sum)."""
    for name, tensor in (("x1", x1), ("weight1", weight1), ("bias1", bias1), ("rowscale", rowscale)):
        if tensor is not None:
            raise not_built(name, tensor, None)
    if dropout_p != 0:
        raise not_built("dropout_p", dropout_p, 0.0)
    if return_dropout_mask:
        raise not_built("return_dropout_mask", return_dropout_mask, False)
    norm = rms_norm if is_rms_norm else layer_norm
    return norm(x, weight, bias, eps=eps, residual=residual, return_sum=prenorm, float32_sum=residual_in_fp32)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    shared = x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32
    return layer_norm_fn(*shared, is_rms_norm=True, return_dropout_mask=return_dropout_mask)


class RMSNorm(NormParameters):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if dropout_p != 0:
            raise not_built("dropout_p", dropout_p, 0.0)
        super().__init__(hidden_size, eps, weight=True, bias=False, device=device, dtype=dtype)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32
        )
