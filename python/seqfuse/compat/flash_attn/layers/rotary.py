"""FlashAttention's rotary embedding. Argument names and order are that package's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqfuse.compat._flash import as_batch, expect_axes, stacked_heads
from seqfuse.ops.rotary import rotary
from seqfuse.reference.rotary import turn


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """In plain PyTorch. cos and sin have a row for each token: (length, pairs) or (batch, length, pairs)."""
    return turn(x, cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Any:
    """x is (batch, length, heads, head_size), or with cu_seqlens (total, heads, head_size)."""
    options: dict[str, Any] = {"interleaved": interleaved, "offsets": seqlen_offsets, "cu_seqlens": cu_seqlens}
    if inplace:
        return _in_place(x, lambda whole: [(as_batch(whole, "x", cu_seqlens), cos, sin)], options)
    out = rotary(as_batch(x, "x", cu_seqlens), cos, sin, **options)
    return out if cu_seqlens is None else out.squeeze(0)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Any:
    """Turns q and k in place. qkv is (batch, length, 3, heads, size), or with num_heads_q has its heads on one axis."""
    heads, kv_heads = stacked_heads(qkv, num_heads_q)
    key_tables = (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)

    def parts(whole: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        if whole.ndim == 5 and whole.stride(2) != heads * whole.stride(3):
            return [(whole[:, :, 0], cos, sin), (whole[:, :, 1], *key_tables)]
        stack = whole.flatten(2, -2)
        if cos_k is None and sin_k is None:
            return [(stack[:, :, : heads + kv_heads], cos, sin)]
        return [(stack[:, :, :heads], cos, sin), (stack[:, :, heads : heads + kv_heads], *key_tables)]

    return _in_place(qkv, parts, {"interleaved": interleaved, "offsets": seqlen_offsets})


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Any:
    """Turns k in place. kv is (batch, length, 2, heads, head_size)."""
    expect_axes(kv, "kv", "batch", "length", 2, "heads", "head_size")
    options = {"interleaved": interleaved, "offsets": seqlen_offsets}
    return _in_place(kv, lambda whole: [(whole[:, :, 0], cos, sin)], options)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` elements of each head. With scale_base it is xPos, which scales q up and k down."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else (self._exponents(device) + 0.4) / 1.4
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _exponents(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._exponents(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        fits = old is not None and seqlen <= self._seq_len_cached and (old.device, old.dtype) == (device, dtype)
        if fits and not (self.training and old.is_inference()):
            return
        # Positions and frequencies stay in float32, even in a module that has been cast to 16 bits.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies.to(positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / gain).to(dtype), (sin / gain).to(dtype)
            cos, sin = cos * gain, sin * gain
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Turns qkv in place and returns it. With kv, the first argument is q alone, and the result is (q, kv)."""
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif not isinstance(seqlen_offset, Tensor):
            self._update_cos_sin_cache(qkv.shape[1] + seqlen_offset, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("max_seqlen: got None, expected the tables' length when seqlen_offset is a tensor")
        tables, key_tables = (self._cos_cached, self._sin_cached), (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, *key_tables, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(
            kv, *(tables if self.scale is None else key_tables), self.interleaved, seqlen_offset
        )


# From a tensor, the views of it that are turned, each with its tables.
Parts = Callable[[Tensor], list[tuple[Tensor, Tensor, Tensor]]]


def _in_place(whole: Tensor, parts: Parts, options: dict[str, Any]) -> Any:
    def turn_parts(tensor: Tensor, inverse: bool) -> Tensor:
        for view, cos, sin in parts(tensor):
            rotary(view, cos, sin, inverse=inverse, in_place=True, **options)
        return tensor

    if not (whole.requires_grad and torch.is_grad_enabled()):
        return turn_parts(whole, False)
    function: Any = _InPlace
    return function.apply(whole, turn_parts)


class _InPlace(torch.autograd.Function):
    """As in the original, the argument may be a leaf, and only the result carries the rotation's gradient."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, turn_parts: Callable[[Tensor, bool], Tensor]) -> Tensor:
        ctx.turn_parts = turn_parts
        return turn_parts(whole.detach(), False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.turn_parts(gradient.clone(memory_format=torch.contiguous_format), True), None
