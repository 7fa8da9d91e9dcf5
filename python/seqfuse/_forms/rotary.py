"""Rotary embedding and the cache append: include/seqfuse/rotary.h. Each token's place is worked out on the host."""

from typing import Any

import torch
from torch import Tensor

from seqfuse._forms import checks
from seqfuse._forms.spans import Fields, cut, span_for
from seqfuse.reference.rotary import turn


def rotary(call: Fields) -> None:
    tokens = _Tokens(call.x, "cu_seqlens", call.cu_seqlens)
    _turn(call, call.x, tokens.positions("x", call.cos, call.offsets, call.offset or 0), call.out, call.inverse)


def cache_append(call: Fields) -> None:
    tokens, k = _Tokens(call.k, "cu_seqlens", call.cu_seqlens), call.k
    items, rows = (each.to(k.device) for each in _places(call, tokens))
    offsets = call.cache_lengths if call.offsets is None else call.offsets
    if call.cos is not None:
        _turn(call, call.k, tokens.positions("k", call.cos, offsets), k := torch.empty_like(k), False)
    if call.q_out is not None:
        queries = _Tokens(call.q, "cu_seqlens_q", call.cu_seqlens_q)
        _turn(call, call.q, queries.positions("q", call.cos, offsets, stay=call.queries_stay), call.q_out, False)
    call.k_cache[items, rows], call.v_cache[items, rows] = k[:, : rows.shape[1]], call.v[:, : rows.shape[1]]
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

    def positions(self, name: str, cos: Any, offsets: Any, offset: int = 0, stay: bool = False) -> Tensor:
        positions = self.steps * (not stay) + offset + (0 if offsets is None else self.of_each(offsets))
        if cos is not None and len(stray := self.sequences[(positions < 0) | (positions >= len(cos))]):
            own = positions[self.sequences == stray[0]].tolist()
            raise ValueError(
                f"cos: got {len(cos)} positions, expected {own[0]} to {own[-1]} among them for sequence "
                f"{int(stray[0])} of {name}"
            )
        return positions


def _places(call: Fields, tokens: _Tokens) -> tuple[Tensor, Tensor]:
    """The item of the caches that each new token goes to, and its row in that."""
    items, size = call.k_cache.shape[:2]
    capacity = size if call.page_table is None else size * call.page_table.shape[1]
    for sequence, (used, new) in enumerate(zip(call.cache_lengths.tolist(), tokens.counts.tolist(), strict=True)):
        if not 0 <= used <= capacity - new:
            raise ValueError(
                f"cache_lengths: got {used} at position {sequence}, expected one that leaves room for {new} more in a "
                f"capacity of {capacity}"
            )
    rows = tokens.of_each(call.cache_lengths) + tokens.steps
    if call.cache_rows is not None:
        for sequence, item in enumerate(call.cache_rows.tolist()):
            checks.between("cache_rows", item, sequence, 0, items - 1)
        checks.slots("cache_rows", call.cache_rows, items)
        return tokens.of_each(call.cache_rows), rows
    if call.page_table is None:
        return tokens.sequences, rows
    pages = call.page_table.cpu().long()[tokens.sequences, rows // size]
    if (stray := (pages < 0) | (pages >= items)).any():
        page, sequence, index = (int(each[stray][0]) for each in (pages, tokens.sequences, rows // size))
        checks.between("page_table", page, (sequence, index), 0, items - 1)
    return pages, rows % size


def _turn(call: Fields, x: Tensor, positions: Tensor, out: Tensor, inverse: Any) -> None:
    positions = positions.to(x.device)
    for span in cut(0, positions.shape[1], span_for(x[:, :1].numel())):
        if call.cos is None:
            out[:, span] = x[:, span]
        else:
            cos, sin = call.cos[positions[:, span]].float(), call.sin[positions[:, span]].float()
            out[:, span] = turn(x[:, span].float(), cos, -sin if inverse else sin, call.interleaved)
    out[:, positions.shape[1] :].zero_()
