"""The attention layer of mamba_ssm's hybrid models."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqfuse.nn import _sequences as sequences
from seqfuse.nn._checks import expect_size, expect_tokens
from seqfuse.nn.norm import Device
from seqfuse.ops.attention import attention
from seqfuse.ops.cache import attention_with_cache
from seqfuse.ops.rotary import rotary

from ._cache import caches_of


class MHA(nn.Module):
    """in_proj gives q, k and v, which may pass a causal convolution, and then the two halves of a parallel MLP."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = expect_size("embed_dim", embed_dim), expect_size("num_heads", num_heads)
        self.num_heads_kv = num_heads if num_heads_kv is None else expect_size("num_heads_kv", num_heads_kv)
        if num_heads % self.num_heads_kv:
            raise ValueError(f"num_heads_kv: got {num_heads_kv}, expected a divisor of num_heads, {num_heads}")
        if head_dim is None and embed_dim % num_heads:
            raise ValueError(f"num_heads: got {num_heads}, expected a divisor of embed_dim, {embed_dim}, or a head_dim")
        self.head_dim = embed_dim // num_heads if head_dim is None else expect_size("head_dim", head_dim)
        self.mlp_dim = mlp_dim + -mlp_dim % 256
        self.softmax_scale, self.causal, self.layer_idx = softmax_scale, causal, layer_idx
        self.d_conv = d_conv and expect_size("d_conv", d_conv, least=2, most=8)
        self.rotary_emb_dim = expect_size("rotary_emb_dim", rotary_emb_dim, least=0, most=self.head_dim)
        self.rotary_emb_base, self.rotary_emb_interleaved = rotary_emb_base, rotary_emb_interleaved
        self._tables: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

        qkv = self.head_dim * (num_heads + 2 * self.num_heads_kv)
        self.in_proj = nn.Linear(embed_dim, qkv + self.mlp_dim, qkv_proj_bias, device, dtype)
        if d_conv:
            self.conv1d = sequences.convolution(qkv, d_conv, True, device, dtype)
        self.out_proj = nn.Linear(
            self.head_dim * num_heads + self.mlp_dim // 2, embed_dim, out_proj_bias, device, dtype
        )

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """(keys and values, the convolution's state or None)."""
        zeros = self.in_proj.weight.new_zeros
        conv_state = zeros(batch_size, self.conv1d.in_channels, self.d_conv, dtype=dtype) if self.d_conv else None
        return zeros(batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim, dtype=dtype), conv_state

    def forward(self, x: Tensor, inference_params: Any = None) -> Tensor:
        """Mixes (batch, length, embed_dim). A call with a cache has no gradient."""
        expect_tokens("x", x, ("batch", "length"), "embed_dim", self.embed_dim)
        qkv, mlp = self.in_proj(x).tensor_split([self.in_proj.out_features - self.mlp_dim], dim=2)
        out = (self._whole(qkv) if inference_params is None else self._continued(qkv, inference_params)).flatten(2)
        if self.mlp_dim:
            value, gate = mlp.chunk(2, dim=2)
            out = torch.cat((out, value * functional.silu(gate)), dim=2)
        projected: Tensor = self.out_proj(out)
        return projected

    def _whole(self, qkv: Tensor) -> Tensor:
        if self.d_conv:
            qkv = sequences.convolve(qkv, self.conv1d, None, None, activation=None)
        q, k, v = self._heads(qkv)
        if self.rotary_emb_dim:
            tables = self._cos_sin(qkv.shape[1], qkv.device)
            q, k = (rotary(each, *tables, interleaved=self.rotary_emb_interleaved) for each in (q, k))
        out: Tensor = attention(q, k, v, causal=self.causal, scale=self.softmax_scale)
        return out

    def _continued(self, qkv: Tensor, params: Any) -> Tensor:
        batch, caches = len(qkv), caches_of(params, self)
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(batch, params.max_seqlen, qkv.dtype)
        kv_cache, conv_state = caches[self.layer_idx]
        kv_cache, conv_state = kv_cache[:batch], conv_state[:batch] if self.d_conv else conv_state
        if (needed := params.seqlen_offset + qkv.shape[1]) > kv_cache.shape[1]:
            raise ValueError(f"inference_params: got a cache of {kv_cache.shape[1]} tokens, expected at least {needed}")
        if self.d_conv and params.seqlen_offset and sequences.is_step(qkv, None):
            qkv = sequences.convolve_step(qkv[:, 0], self.conv1d, conv_state, None, activation=None)[:, None]
        elif self.d_conv:
            past = conv_state if params.seqlen_offset else None
            inputs, qkv = qkv.detach(), sequences.convolve(qkv, self.conv1d, past, None, activation=None)
            conv_state.copy_(sequences.state_after(inputs, self.d_conv, past, None))
        if params.lengths_per_sample is None:
            lengths = qkv.new_full((batch,), params.seqlen_offset, dtype=torch.int32)
        else:
            lengths = params.lengths_per_sample[:batch]
        cos, sin = self._cos_sin(kv_cache.shape[1], qkv.device) if self.rotary_emb_dim else (None, None)
        q, k, v = self._heads(qkv)
        out: Tensor = attention_with_cache(
            q,
            kv_cache[:, :, 0],
            kv_cache[:, :, 1],
            k,
            v,
            cache_lengths=lengths,
            cos=cos,
            sin=sin,
            interleaved=self.rotary_emb_interleaved,
            causal=self.causal,
            scale=self.softmax_scale,
        )
        return out

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        heads = torch.unflatten(qkv, 2, (-1, self.head_dim))
        return heads.tensor_split([self.num_heads, self.num_heads + self.num_heads_kv], dim=2)

    def _cos_sin(self, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """One pair for each power of two. None is dropped, since a CUDA graph may hold its address."""
        length = 1 << (length - 1).bit_length()
        if (length, device) not in self._tables:
            with torch.inference_mode(False):
                exponents = torch.arange(0, self.rotary_emb_dim, 2, device=device).float() / self.rotary_emb_dim
                angles = torch.arange(length, device=device)[:, None] / self.rotary_emb_base**exponents
                self._tables[length, device] = angles.cos(), angles.sin()
        return self._tables[length, device]
