"""A residual block that adds and normalises on entry, so that the two can be one kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.triton.layer_norm import RMSNorm, layer_norm_fn


class Block(nn.Module):
    """Add, norm and mixer; then, unless mlp_cls is nn.Identity, add, norm and MLP. Each `_cls` is called with dim."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], Any],
        mlp_cls: Callable[[int], Any],
        norm_cls: Callable[[int], Any] = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm = norm_cls(dim)
        if fused_add_norm and not isinstance(self.norm, nn.LayerNorm | RMSNorm):
            kind = f"{type(self.norm).__module__}.{type(self.norm).__name__}"
            raise TypeError(f"norm_cls: got {kind}, expected nn.LayerNorm or mamba_ssm's RMSNorm with fused_add_norm")
        self.mixer = mixer_cls(dim)
        self.mlp = None
        if mlp_cls is not nn.Identity:
            self.norm2 = norm_cls(dim)
            self.mlp = mlp_cls(dim)

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None = None, inference_params: Any = None, **mixer_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Returns (the block's output, the residual stream), which the next block adds."""
        options = self.fused_add_norm, self.residual_in_fp32
        hidden_states, residual = add_and_norm(self.norm, hidden_states, residual, *options)
        hidden_states = self.mixer(hidden_states, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return hidden_states, residual
        hidden_states, residual = add_and_norm(self.norm2, hidden_states, residual, *options)
        return self.mlp(hidden_states), residual

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)


def add_and_norm(norm: Any, x: Tensor, residual: Tensor | None, fused: bool, in_fp32: bool) -> tuple[Tensor, Tensor]:
    """Returns (norm(x + residual), x + residual)."""
    if fused:
        out, total = layer_norm_fn(
            x,
            norm.weight,
            norm.bias,
            residual,
            eps=norm.eps,
            prenorm=True,
            residual_in_fp32=in_fp32,
            is_rms_norm=isinstance(norm, RMSNorm),
        )
        return out, total
    total = x if residual is None else x + residual
    return norm(total.to(norm.weight.dtype)), total.float() if in_fp32 else total
