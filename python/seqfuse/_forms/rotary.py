"""Rotary embedding and the cache append: include/seqfuse/rotary.h. Each token's place is worked out on the host."""

from typing import Any

import torch
from torch import Tensor

from seqfuse._forms import checks
from seqfuse._forms.spans import Fields, cut, span_for
from seqfuse.reference.rotary import turn


def rotary(call: Fields) -> None:
    tokens = _Tokens(call.x, "cu_seqlens", call.cu_seqlens)
    positions = tokens.steps + (call.offset or 0) + (0 if call.offsets is None else tokens.of_each(call.offsets))
    _expect_under("offsets", positions, len(call.cos), "position", "in cos and sin")
    _turn(call, call.x, positions, call.out, call.inverse)


def cache_append(call: Fields) -> None:
    tokens, (items, capacity) = _Tokens(call.k, "cu_seqlens", call.cu_seqlens), call.k_cache.shape[:2]
    pages = 1 if call.page_table is None else call.page_table.shape[1]
    for position, (used, new) in enumerate(zip(call.cache_lengths.tolist(), tokens.counts.tolist(), strict=True)):
        checks.between("cache_lengths", used, position, 0, pages * capacity - new)
    rows, places = tokens.of_each(call.cache_lengths) + tokens.steps, tokens.sequences
    if call.page_table is not None:
        places, rows = call.page_table.cpu().long()[places, rows // capacity], rows % capacity
    elif call.cache_rows is not None:
        places = tokens.of_each(call.cache_rows)
    _expect_under("cache_rows" if call.page_table is None else "page_table", places, items, "item", "in the caches")

    k, offsets = call.k, call.cache_lengths if call.offsets is None else call.offsets
    of_keys = of_queries = tokens.of_each(offsets) + tokens.steps
    if call.q_out is not None:
        queries = _Tokens(call.q, "cu_seqlens_q", call.cu_seqlens_q)
        of_queries = queries.of_each(offsets) + (0 if call.queries_stay else queries.steps)
    if call.cos is not None:
        for positions in of_keys, of_queries:
            _expect_under(
                "cache_lengths" if call.offsets is None else "offsets",
                positions,
                len(call.cos),
                "position",
                "in cos and sin",
            )
        _turn(call, call.k, of_keys, k := torch.empty_like(k), False)
    if call.q_out is not None:
        _turn(call, call.q, of_queries, call.q_out, False)

    where = places.to(k.device), rows.to(k.device)
    call.k_cache[where], call.v_cache[where] = k[:, : rows.shape[1]], call.v[:, : rows.shape[1]]
    if call.new_lengths is not None:
        call.new_lengths.copy_(call.cache_lengths + tokens.counts.to(k.device))


class _Tokens:
    """For each token in use, as (batch, length) on the CPU: its sequence, and its step in that."""

    def __init__(self, x: Tensor, name: str, cu_seqlens: Tensor | None) -> None:
        batch, length = x.shape[:2]
        if cu_seqlens is None:
            ends = torch.arange(batch + 1, device="cpu") * length
        else:
            ends = torch.tensor(checks.boundaries(name, cu_seqlens, length), device="cpu")
            length = int(ends[-1])
        self.counts = ends.diff()
        self.sequences = torch.repeat_interleave(self.counts).view(batch, length)
        self.steps = torch.arange(batch * length, device="cpu").view(batch, length) - ends[self.sequences]

    def of_each(self, by_sequence: Tensor) -> Tensor:
        return by_sequence.cpu().long()[self.sequences]


def _expect_under(name: str, values: Tensor, count: int, what: str, where: str) -> None:
    if len(stray := values[(values < 0) | (values >= count)]):
        raise ValueError(f"{name}: got a token at {what} {int(stray[0])}, expected one of the {count} {where}")


def _turn(call: Fields, x: Tensor, positions: Tensor, out: Tensor, inverse: Any) -> None:
    positions = positions.to(x.device)
    for span in cut(0, positions.shape[1], span_for(x[:, :1].numel())):
        if call.cos is None:
            out[:, span] = x[:, span]
        else:
            cos, sin = call.cos[positions[:, span]].float(), call.sin[positions[:, span]].float()
            out[:, span] = turn(x[:, span].float(), cos, -sin if inverse else sin, call.interleaved)
    out[:, positions.shape[1] :].zero_()
