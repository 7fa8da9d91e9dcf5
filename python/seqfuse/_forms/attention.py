"""Attention, a tile of scores at a time with an online softmax: include/seqfuse/attention.h.

Tiles are float32 (batch, heads, rows, size). For a product, a key head's query heads are stacked along the rows.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqfuse._forms.attention_runs import Run, clear_gradients, clear_results, runs_of, standard
from seqfuse._forms.spans import Fields, cut, span_for, write
from seqfuse.reference.attention import dropout_keeps

_LEAST_SIDE = 16


def forward(call: Fields) -> None:
    call = standard(call)
    runs = runs_of(call)
    clear_results(call)
    for run in runs:
        for band in _bands(call, run):
            _attend(band)


def backward(call: Fields) -> None:
    call = standard(call)
    runs = runs_of(call)
    clear_gradients(call)
    dbias, dsinks = (None if x is None else torch.zeros_like(x, dtype=torch.float32) for x in (call.dbias, call.dsinks))
    for run in runs:
        dk, dv = (torch.zeros_like(x[run.key_items, run.keys], dtype=torch.float32) for x in (call.k, call.v))
        for band in _bands(call, run):
            _differentiate(band, dk, dv, dbias, dsinks)
        call.dk[run.key_items, run.keys], call.dv[run.key_items, run.keys] = dk, dv
    write((call.dbias, call.dsinks), (dbias, dsinks))


@dataclasses.dataclass
class _Band:
    """Some queries of a run. `i` here and `j` below count from the run's first query and key."""

    call: Fields
    run: Run
    i: slice
    width: int  # of a tile

    def __post_init__(self) -> None:
        queries, keys = self.run.lengths
        self.rows = _moved(self.i, self.run.queries.start)
        self.p = _moved(self.i, 0 if self.call.top_left else keys - queries)
        self.q = self.of_queries(self.call.q)

    def tiles(self) -> list[slice]:
        """The keys that any of these queries may see."""
        call, first, last = self.call, self.p.start, self.p.stop - 1
        begin = 0 if call.left is None else max(first - call.left, 0)
        end = self.run.lengths[1] if call.right is None else min(last + call.right + 1, self.run.lengths[1])
        if call.chunk:
            begin, end = max(begin, first - first % call.chunk), min(end, last - last % call.chunk + call.chunk)
        return cut(begin, end, self.width)

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.run.items, self.rows].transpose(1, 2).float().contiguous()

    def of_keys(self, tensor: Tensor, j: slice) -> Tensor:
        return self.run.of_keys(tensor, _moved(j, self.run.keys.start)).transpose(1, 2).float().contiguous()

    def of_scores(self, tensor: Tensor, j: slice) -> Tensor:
        """A view of a mask, a bias or its gradient."""
        parts = self.run.items, slice(None), self.rows, _moved(j, self.run.keys.start)
        return tensor[tuple(slice(None) if size == 1 else part for size, part in zip(tensor.shape, parts, strict=True))]

    def stacked(self, tile: Tensor) -> Tensor:
        return tile.reshape(len(tile), self.call.k.shape[2], -1, tile.shape[3])

    def product(self, tile: Tensor, by_key_head: Tensor) -> Tensor:
        return (self.stacked(tile) @ by_key_head).reshape(*tile.shape[:3], -1)

    def scores(self, k: Tensor, j: slice) -> tuple[Tensor, Tensor | None]:
        """Returns what the softmax is taken of, and the cap's tanh if there is one."""
        call, tanh = self.call, None
        scores = self.product(self.q, k.mT) * call.scale
        if call.softcap:
            tanh = torch.tanh(scores / call.softcap)
            scores = call.softcap * tanh
        if call.bias is not None:
            scores += self.of_scores(call.bias, j)
        p = torch.arange(self.p.start, self.p.stop, device=k.device)[:, None]
        keys = torch.arange(j.start, j.stop, device=k.device)
        if (slopes := call.alibi_slopes) is not None:
            scores -= (slopes if slopes.ndim == 1 else slopes[self.run.sequences])[..., None, None] * (p - keys).abs()

        hidden = [] if call.mask is None else [~self.of_scores(call.mask, j)]
        if call.left is not None and j.start < self.p.stop - 1 - call.left:
            hidden.append(keys < p - call.left)
        if call.right is not None and j.stop - 1 > self.p.start + call.right:
            hidden.append(keys > p + call.right)
        if call.chunk:
            hidden.append(keys // call.chunk != p // call.chunk)
        for each in hidden:
            scores.masked_fill_(each, -torch.inf)
        return scores, tanh

    def dropout(self, shape: torch.Size, j: slice) -> Any:
        """The factor of each probability, or None."""
        if not (share := self.call.dropout):
            return None
        first = self.run.sequences.start, self.i.start, j.start
        return dropout_keeps(share, self.call.dropout_seed, shape, first).float() / (1 - share)


def _moved(rows: slice, by: int) -> slice:
    return slice(rows.start + by, rows.stop + by)


def _bands(call: Fields, run: Run) -> Iterator[_Band]:
    queries, heads = run.lengths[0], (run.items.stop - run.items.start) * call.q.shape[2]
    height = min(max(math.isqrt(span_for(heads)), _LEAST_SIDE), queries)
    width = span_for(heads * max(height, call.q.shape[3], call.v.shape[3]), _LEAST_SIDE)
    return (_Band(call, run, i, width) for i in cut(0, queries, height))


def _finite(maximum: Tensor) -> Tensor:
    """What to take from scores before exp: a row that sees no key has -inf for a maximum, and would give NaN."""
    return maximum.masked_fill(maximum == -torch.inf, 0)


def _attend(band: _Band) -> None:
    call, rows = band.call, band.q.shape[:3]
    maximum = band.q.new_full((*rows, 1), -torch.inf)
    if call.sinks is not None:
        maximum.copy_(call.sinks[:, None, None])
    total, out = (maximum - _finite(maximum)).exp(), band.q.new_zeros(*rows, call.v.shape[3])
    for j in band.tiles():
        scores, _ = band.scores(band.of_keys(call.k, j), j)
        before, maximum = maximum, torch.maximum(maximum, scores.amax(3, keepdim=True))
        weights, correction = scores.sub_(_finite(maximum)).exp_(), (before - _finite(maximum)).exp()
        total = total * correction + weights.sum(3, keepdim=True)
        if (factors := band.dropout(weights.shape, j)) is not None:
            weights *= factors
        out = out * correction + band.product(weights, band.of_keys(call.v, j))
    call.out[band.run.items, band.rows] = (out / total.masked_fill(total == 0, 1)).transpose(1, 2)
    if call.lse is not None:
        call.lse[band.run.items, :, band.rows] = (maximum + total.log())[..., 0]


def _weights(band: _Band, k: Tensor, j: slice, lse: Tensor, dout: Tensor) -> tuple[Tensor, Tensor, Any, Any]:
    """A tile's softmax weights and their gradient, then its dropout factors and its cap's tanh."""
    scores, tanh = band.scores(k, j)
    dweights, factors = band.product(dout, band.of_keys(band.call.v, j).mT), band.dropout(scores.shape, j)
    return scores.sub_(lse).exp_(), dweights if factors is None else dweights * factors, factors, tanh


def _sums_again(band: _Band, lse: Tensor, sink: Tensor, dout: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's total weight and mean weight gradient, from the weights themselves. In float32 the rounding of lse
    and out would be the largest error, and under a very low bias lse has lost the sum altogether. A row whose weights
    fall short of 1 has further keys, and keeps its terms."""
    total, weighted = sink.clone(), torch.zeros_like(mean)
    for j in band.tiles():
        weights, dweights, _, _ = _weights(band, band.of_keys(band.call.k, j), j, lse, dout)
        total += weights.sum(3, keepdim=True)
        weighted += (weights * dweights).sum(3, keepdim=True)
    is_whole = (total > 0) & (1 - total <= torch.finfo(torch.float32).eps * (2 + lse.abs()))
    total = total.where(is_whole, 1)
    return total, (weighted / total).where(is_whole, mean)


def _differentiate(band: _Band, dk: Tensor, dv: Tensor, dbias: Tensor | None, dsinks: Tensor | None) -> None:
    """Weights come from the given lse and their mean from the given out, which may be those of further keys too."""
    call, rows = band.call, (band.run.items, slice(None), band.rows, None)
    lse, dout = call.lse[rows], band.of_queries(call.dout)
    mean = (dout * band.of_queries(call.out)).sum(3, keepdim=True)
    is_blind, lse, dq = lse == -torch.inf, _finite(lse), torch.zeros_like(band.q)
    sink = torch.zeros_like(lse) if call.sinks is None else (call.sinks[:, None, None] - lse).exp()
    total = torch.ones_like(lse)
    if call.q.dtype == torch.float32 or call.bias is not None:
        total, mean = _sums_again(band, lse, sink, dout, mean)
    mean = (mean if call.dlse is None else mean - call.dlse[rows]).masked_fill(is_blind, 0)
    if dsinks is not None:
        dsinks -= (sink / total * mean).sum((0, 2, 3))
    for j in band.tiles():
        k = band.of_keys(call.k, j)
        weights, dweights, factors, tanh = _weights(band, k, j, lse, dout)
        weights /= total
        kept = weights if factors is None else weights * factors
        dv[:, j] += (band.stacked(kept).mT @ band.stacked(dout)).transpose(1, 2)
        dscores = dweights.sub_(mean).mul_(weights)
        if dbias is not None:
            part = band.of_scores(dbias, j)
            part += dscores.sum_to_size(part.shape)
        dscores *= call.scale if tanh is None else call.scale * (1 - tanh.square())
        dq += band.product(dscores, k)
        dk[:, j] += (band.stacked(dscores).mT @ band.stacked(band.q)).transpose(1, 2)
    call.dq[band.run.items, band.rows] = dq.transpose(1, 2)
