"""Attention as the textbook writes it, with every score in memory."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    return_lse: bool = False,
    window: int | Sequence[int] | None = None,
    chunk: int = 0,
    top_left: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    cache_rows: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Any:
    """What seqfuse.attention computes. Every step, and lse too, is in the inputs' dtype. Dropout needs its seed."""
    if layout == "bhsd":
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    if cache_rows is not None:
        k, v = k[cache_rows], v[cache_rows]
    if page_table is not None:
        k, v = (each[page_table.clamp(0, len(each) - 1)].flatten(1, 2) for each in (k, v))
    extent = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    mask, bias = (None if each is None else each.expand(extent) for each in (mask, bias))

    # Each sequence moves to the start of a batch item of its own.
    queries = keys = None
    if any(each is not None for each in (cu_seqlens_q, cu_seqlens_k, query_lengths, key_lengths, key_starts)):
        queries = Rows.of(q, cu_seqlens_q, None, query_lengths)
        keys = Rows.of(k, cu_seqlens_k, key_starts, key_lengths)
        q, k, v = queries.gather(q), keys.gather(k), keys.gather(v)
        mask, bias = (None if each is None else _gather_scores(each, queries, keys) for each in (mask, bias))

    scores = attention_scores(
        q, k, queries, keys, causal=causal, scale=scale, window=window, chunk=chunk, top_left=top_left,
        softcap=softcap, alibi_slopes=alibi_slopes, mask=mask, bias=bias,
    )  # fmt: skip
    may_be_blind = any(each is not None for each in (queries, window, mask, bias, sinks)) or bool(chunk)
    weights, lse = _softmax(scores, sinks, may_be_blind or (causal and q.shape[1] > k.shape[1]), return_lse)
    if dropout > 0:
        if dropout_seed is None:
            raise ValueError("dropout_seed: got nothing, expected an int64 tensor with dropout")
        weights = weights * dropout_keeps(dropout, dropout_seed, weights.shape) / (1 - dropout)
    out = (weights @ _for_each_head(v, q.shape[2])).transpose(1, 2)

    if queries is not None:
        out = queries.scatter(out, extent[0], extent[2], 0)
        if lse is not None:
            lse = queries.scatter(lse.transpose(1, 2), extent[0], extent[2], -torch.inf).transpose(1, 2)
    if layout == "bhsd":
        out = out.transpose(1, 2)
    return (out, lse) if return_lse else out


class Rows(NamedTuple):
    """Where the rows of each sequence lie in a (batch, length, ...) tensor. Sequences are padded to one length."""

    items: Tensor  # (sequences, 1): the batch item
    rows: Tensor  # (sequences, length): the row in that item, or 0 for padding
    used: Tensor  # (sequences, length): false for padding

    @staticmethod
    def of(
        tensor: Tensor, cu_seqlens: Tensor | None, starts: Tensor | None, ends: Tensor | None, length: int | None = None
    ) -> "Rows":
        """`length` is by default that of the longest sequence."""
        if cu_seqlens is None:
            items = torch.arange(len(tensor), device=tensor.device)
            first, slots = torch.zeros_like(items), torch.full_like(items, tensor.shape[1])
        else:
            first, slots = cu_seqlens[:-1].long(), cu_seqlens.diff().long()
            items = torch.zeros_like(first)
        lengths = slots if ends is None else ends
        if starts is not None:
            first, lengths = first + starts, lengths - starts
        if length is None:
            length = int(lengths.max()) if len(lengths) else 0
        steps = torch.arange(length, device=tensor.device)
        used = steps < lengths[:, None]
        return Rows(items[:, None], (first[:, None] + steps) * used, used)

    def gather(self, tensor: Tensor) -> Tensor:
        """(sequences, length, heads, size), with zeros for padding."""
        return tensor[self.items, self.rows].masked_fill(~self.used[..., None, None], 0)

    def scatter(self, padded: Tensor, batch: int, length: int, unused: float) -> Tensor:
        places = (self.items.expand_as(self.rows)[self.used], self.rows[self.used])
        return padded.new_full((batch, length, *padded.shape[2:]), unused).index_put(places, padded[self.used])


def attention_scores(
    q: Tensor,
    k: Tensor,
    queries: Rows | None = None,
    keys: Rows | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | Sequence[int] | None = None,
    chunk: int = 0,
    top_left: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """What the softmax is taken of: (sequences, heads, queries, keys), and -inf where a key is hidden.

    q and k are (sequences, length, heads, head_size). If they are padded, `queries` and `keys` gathered them.
    """
    scores = q.transpose(1, 2) @ _for_each_head(k, q.shape[2]).transpose(2, 3)
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)

    seen = [] if mask is None else [mask]
    lead: Tensor | int = k.shape[1] - q.shape[1]
    if queries is not None and keys is not None:
        seen.append(queries.used[:, None, :, None] & keys.used[:, None, None, :])
        lead = (keys.used.sum(1) - queries.used.sum(1))[:, None, None, None]
    p = torch.arange(q.shape[1], device=q.device)[:, None] + (0 if top_left else lead)
    j = torch.arange(k.shape[1], device=q.device)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[..., None, None] * (p - j).abs()).to(scores.dtype)

    left, right = (-1, -1) if window is None else (window, window) if isinstance(window, int) else window
    if left >= 0:
        seen.append(j >= p - left)
    if causal or right >= 0:
        seen.append(j <= p + (0 if causal else right))
    if chunk:
        seen.append(j // chunk == p // chunk)
    for each in seen:
        scores = scores.masked_fill(~each, -torch.inf)
    return scores


def dropout_keeps(dropout: float, seed: Tensor, shape: Sequence[int], first: Sequence[int] = (0, 0, 0)) -> Tensor:
    """True for the (sequences, heads, queries, keys) probabilities that this seed keeps, on any device. For a part of
    them, `first` is its first sequence, query and key."""
    sequences, heads, queries, keys = shape

    # SplitMix64 of each head, in int64, which wraps as uint64 does.
    x = seed + (first[0] * heads + torch.arange(1, sequences * heads + 1, device=seed.device)) * (
        0x9E3779B97F4A7C15 - 2**64
    )
    x = _xor_shifted(x, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    x = _xor_shifted(x, 27) * (0x94D049BB133111EB - 2**64)
    x = _xor_shifted(x, 31).view(sequences, heads, 1, 1)

    of_query = _scramble(x + first[1] + torch.arange(queries, device=seed.device)[:, None])
    of_key = _scramble((x >> 32) + first[2] + torch.arange(keys, device=seed.device))
    return _scramble(of_query ^ of_key) >= int(dropout * 2**32)


def _xor_shifted(x: Tensor, bits: int) -> Tensor:
    return x ^ ((x >> bits) & ((1 << (64 - bits)) - 1))


def _scramble(x: Tensor) -> Tensor:
    """Mixes the low 32 bits."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x846CA68B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    """Keys or values as (sequences, heads, length, size)."""
    group = heads // tensor.shape[2]
    return tensor.transpose(1, 2).repeat_interleave(group, dim=1) if group > 1 else tensor.transpose(1, 2)


def _gather_scores(tensor: Tensor, queries: Rows, keys: Rows) -> Tensor:
    by_head = tensor.permute(0, 2, 3, 1)[queries.items[..., None], queries.rows[..., None], keys.rows[:, None]]
    return by_head.permute(0, 3, 1, 2)


def _softmax(scores: Tensor, sinks: Tensor | None, may_be_blind: bool, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """Returns (weights, lse or None). A blind row, which has only -inf, stays out of it: it would come out as NaN."""
    keys = scores.shape[3]
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    if not may_be_blind:
        return scores.softmax(dim=3), scores.logsumexp(dim=3) if with_lse else None
    blind = scores.isneginf().all(dim=3, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    lse = scores.logsumexp(dim=3).masked_fill(blind[..., 0], -torch.inf) if with_lse else None
    return scores.softmax(dim=3).masked_fill(blind, 0)[..., :keys], lse
