"""Attention after the ranks have traded their share of the tokens for a share of the heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from seqfuse.distributed._ranks import Group, Ranks, outside_graphs
from seqfuse.distributed._shards import expect_self_attention
from seqfuse.frameworks import Arrays, Framework, Operator
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops.attention import attention

_TOKENS, _HEADS = 1, 2


@outside_graphs
def all_to_all_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | Sequence[int] | None = None,
    chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    deterministic: bool = False,
    group: Group = None,
) -> Tensor:
    """seqfuse.attention for this rank's queries, over the keys of all ranks. Every mask is balanced.

    Args:
        q, k, v: (batch, length, heads, size), this rank's run of tokens. Every rank has the same shapes, and the
            number of ranks divides q's heads. Key heads are repeated if it does not divide those.
        alibi_slopes, sinks: for all heads.
        cu_seqlens: the boundaries of packed sequences among the tokens of all ranks.
    """
    ranks = Ranks.of(group)
    expect_self_attention(q, k, v)
    heads, kv_heads = q.shape[_HEADS], k.shape[_HEADS]
    if heads % ranks.size:
        raise ValueError(
            f"q: got {heads} heads, expected a multiple of the {ranks.size} ranks; ring_attention takes any"
        )
    alibi_slopes, sinks = (
        _own_heads("alibi_slopes", alibi_slopes, heads, ranks),
        _own_heads("sinks", sinks, heads, ranks),
    )
    q, k, v = FRAMEWORK.autocast(q, k, v)
    if (repeats := ranks.size // math.gcd(ranks.size, kv_heads)) > 1:
        k, v = k.repeat_interleave(repeats, _HEADS), v.repeat_interleave(repeats, _HEADS)
    out = attention(
        *FRAMEWORK.run(_Trade, (q, k, v), (ranks, _HEADS, _TOKENS)),
        causal=causal,
        scale=scale,
        window=window,
        chunk=chunk,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        deterministic=deterministic,
    )
    result: Tensor = FRAMEWORK.run(_Trade, (out, None, None), (ranks, _TOKENS, _HEADS))[0]
    return result


def _own_heads(name: str, values: Tensor | None, heads: int, ranks: Ranks) -> Tensor | None:
    if values is None:
        return None
    FRAMEWORK.check(values, name)
    if values.shape[-1:] != (heads,):
        raise ValueError(f"{name}: got shape {tuple(values.shape)}, expected (..., heads={heads})")
    share = heads // ranks.size
    return values.narrow(-1, ranks.rank * share, share)


def _trade(tensors: Arrays, ranks: Ranks, cut: int, joined: int) -> Arrays:
    """Cuts each tensor along one axis, a part for each rank, and joins what arrives along another. None passes."""
    started = []
    for tensor in tensors:
        if tensor is not None:
            parts = tensor.unflatten(cut, (ranks.size, tensor.shape[cut] // ranks.size)).movedim(cut, 0).contiguous()
            arrived = torch.empty_like(parts)
            started.append((dist.all_to_all_single(arrived, parts, group=ranks.group, async_op=True), arrived, parts))
    results = []
    for request, arrived, _ in started:
        request.wait()
        results.append(arrived.movedim(0, joined).flatten(joined, joined + 1))
    return tuple(None if tensor is None else results.pop(0) for tensor in tensors)


class _Trade(Operator):
    name = "all_to_all_attention"
    outputs = 3

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: tuple[Ranks, int, int], training: bool) -> Arrays:
        return _trade(arrays, *options)

    @classmethod
    def saved(cls, arrays: Arrays, results: Arrays) -> Arrays:
        return ()

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: Any, wanted: Any) -> Arrays:
        ranks, cut, joined = options
        return _trade(gradients, ranks, joined, cut)
