"""An attention call as runs: dense calls on slices of its tensors, without the rows that no sequence uses."""

import dataclasses
import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from seqfuse._forms import checks
from seqfuse._forms.spans import Fields

_ENDS, _STARTS = ", the rows of that sequence", ", where that sequence's keys end"  # what a limit is
_BY_ROW = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
_INDICES = ("cu_seqlens_q", "cu_seqlens_k", "query_lengths", "key_lengths", "key_starts", "cache_rows", "page_table")


def standard(call: Fields) -> Fields:
    """The call with (batch, length, heads, size) views, its scale, and the band's `left` and `right` or None."""
    fields: dict[str, Any] = {"cache_rows": None, "page_table": None, "batch_invariant": False} | vars(call)
    if call.layout:
        fields |= {name: fields[name].transpose(1, 2) for name in _BY_ROW if name in fields}
    left, right = (call.window_left, call.window_right) if call.has_window else (-1, -1)
    reach = fields["q"].shape[1] + fields["k"].shape[1] * (
        1 if fields["page_table"] is None else call.page_table.shape[1]
    )
    fields["left"] = left if 0 <= left < reach else None
    fields["right"] = 0 if call.causal else right if 0 <= right < reach else None
    fields["scale"] = float(call.scale) if call.has_scale else call.q.shape[3] ** -0.5
    return SimpleNamespace(**fields)


def index_names(call: Fields) -> list[str]:
    return [name for name in _INDICES if getattr(call, name) is not None]


@dataclasses.dataclass(frozen=True)
class Run:
    """A whole batch, or one sequence. It has at least one query, but may have no keys."""

    sequences: slice
    items: slice  # of q
    queries: slice  # rows of those items
    key_items: slice
    keys: slice  # rows of those items, or of the slot that the pages make up
    pages: Tensor | None = None

    @property
    def lengths(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start

    def of_keys(self, tensor: Tensor, rows: slice) -> Tensor:
        if self.pages is None:
            return tensor[self.key_items, rows]
        steps = torch.arange(rows.start, rows.stop, device=tensor.device)
        return tensor[self.pages[steps // tensor.shape[1]].long(), steps % tensor.shape[1]][None]


def runs_of(call: Fields) -> list[Run]:
    """It reads the index tensors, and so waits for the device if there are any."""
    (batch, queries), (items, keys) = call.q.shape[:2], call.k.shape[:2]
    if not (index_names(call) or call.batch_invariant):
        whole = slice(0, batch)
        return [Run(whole, whole, slice(0, queries), whole, slice(0, keys))] if call.q.numel() else []

    count = batch if call.cu_seqlens_q is None else len(call.cu_seqlens_q) - 1
    slot = keys if call.page_table is None else keys * call.page_table.shape[1]
    of_queries = _sequences(
        count, queries, "cu_seqlens_q", call.cu_seqlens_q, "query_lengths", call.query_lengths, None
    )
    of_keys = _sequences(
        count, slot, "cu_seqlens_k", call.cu_seqlens_k, "key_lengths", call.key_lengths, call.key_starts
    )
    cache_rows, table = (None if each is None else each.tolist() for each in (call.cache_rows, call.page_table))
    runs = []
    for index, ((item, query_rows), (key_item, key_rows)) in enumerate(zip(of_queries, of_keys, strict=True)):
        if cache_rows is not None:
            key_item = checks.between("cache_rows", cache_rows[index], index, 0, items - 1)
        if table is not None and key_rows.start < key_rows.stop:
            for page in range(key_rows.start // keys, (key_rows.stop - 1) // keys + 1):
                checks.between("page_table", table[index][page], (index, page), 0, items - 1)
        if query_rows.start < query_rows.stop and call.q.numel():
            pages = None if table is None else call.page_table[index]
            runs.append(Run(_one(index), _one(item), query_rows, _one(key_item), key_rows, pages))
    return runs


def _one(index: int) -> slice:
    return slice(index, index + 1)


def _sequences(
    count: int, length: int, packed_name: str, packed: Any, ends_name: str, ends: Any, starts: Any
) -> list[tuple[int, slice]]:
    """Each sequence's batch item and rows, on the side of the queries or of the keys."""
    slots = [(item, 0, length) for item in range(count)]
    if packed is not None:
        slots = [(0, a, b - a) for a, b in itertools.pairwise(checks.boundaries(packed_name, packed, length))]
    ends, starts = (None if each is None else each.tolist() for each in (ends, starts))
    found = []
    for index, (item, first, size) in enumerate(slots):
        end = size if ends is None else checks.between(ends_name, ends[index], index, 0, size, _ENDS)
        start = 0 if starts is None else checks.between("key_starts", starts[index], index, 0, end, _STARTS)
        found.append((item, slice(first + start, first + end)))
    return found


def clear_results(call: Fields) -> None:
    """What rows that no run reaches are left with."""
    call.out.zero_()
    if call.lse is not None:
        call.lse.fill_(-torch.inf)


def clear_gradients(call: Fields) -> None:
    for gradient in call.dq, call.dk, call.dv:
        gradient.zero_()
