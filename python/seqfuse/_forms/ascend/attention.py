"""Attention on npu_fusion_attention and its gradient: one call for a batch or a pack, else one for each sequence."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from seqfuse._forms.ascend.limits import Operator
from seqfuse._forms.attention_runs import Run, clear_gradients, clear_results, index_names, runs_of, standard
from seqfuse._forms.spans import Fields, Form

_FULL_MASK, _TOP_LEFT, _BOTTOM_RIGHT, _WINDOW = 1, 2, 3, 4  # sparse_mode
_UNBOUNDED = 2**31 - 1
_MOST_SEQUENCES = 1024
_COPIES = 8  # each softmax statistic is repeated along a last axis of this size


def route_forward(call: Fields) -> tuple[str, Form]:
    operator = _within_limits("npu_fusion_attention", standard(call))
    operator.require(not call.batch_invariant, "does not promise batch invariance")
    return operator.name, functools.partial(_forward, operator)


def route_backward(call: Fields) -> tuple[str, Form]:
    operator = _within_limits("npu_fusion_attention_grad", standard(call))
    operator.require(call.dlse is None, "takes no gradient of lse")
    operator.require(not call.deterministic, "does not promise the same bits on every run")
    return operator.name, functools.partial(_backward, operator)


def _within_limits(name: str, call: Fields) -> Operator:
    operator = Operator(name)
    for option in "bias", "sinks", "alibi_slopes":
        operator.require(getattr(call, option) is None, f"is not used with {option}")
    for option in "softcap", "chunk":
        operator.require(not getattr(call, option), f"has no {option}")
    operator.require(not call.dropout, "would drop other scores than dropout_seed names")
    operator.require(call.q.shape[3] == call.v.shape[3], "is used only with value heads of the keys' size")
    operator.require(call.scale > 0, "is used only with a positive scale")
    is_window = call.left is not None or call.right not in (None, 0)
    is_square = call.q.shape[1] == call.k.shape[1] and not index_names(call)
    operator.require(not (is_window and call.top_left) or is_square, "has no window that is aligned top left")
    if call.mask is not None:
        (batch, queries, heads, _), mask = call.q.shape, call.mask
        alone = call.left is None and call.right is None and not index_names(call)
        operator.require(alone, "takes no mask beside causal, a window or ragged sequences")
        shapes = [(*leading, queries, call.k.shape[1]) for leading in ((1, 1), (batch, 1), (batch, heads))]
        operator.require(mask.shape in shapes, "takes no mask that is broadcast along these axes")
        operator.require(mask.any(3).all(), "does not give zeros for a query that sees no key")
    return operator


def _forward(operator: Operator, call: Fields) -> None:
    call = standard(call)
    pieces = list(_pieces(call))
    clear_results(call)
    for piece in pieces:
        out, maximum, total, *_ = operator(
            *piece.inputs(call), call.q.shape[2], piece.layout, scale=call.scale, **piece.options(call)
        )
        call.out[piece.run.items, piece.run.queries] = out
        if call.lse is not None:
            call.lse[piece.run.items, :, piece.run.queries] = piece.from_statistic(maximum + total.log())


def _backward(operator: Operator, call: Fields) -> None:
    call = standard(call)
    pieces = list(_pieces(call))
    clear_gradients(call)
    for piece in pieces:
        run = piece.run
        lse = piece.to_statistic(call.lse[run.items, :, run.queries])  # exp(s - lse) / 1 is the softmax too
        dq, dk, dv, *_ = operator(
            *piece.inputs(call),
            piece.of_queries(call.dout),
            call.q.shape[2],
            piece.layout,
            softmax_max=lse,
            softmax_sum=torch.ones_like(lse),
            attention_in=piece.of_queries(call.out),
            scale_value=call.scale,
            **piece.options(call),
        )
        call.dq[run.items, run.queries] = dq
        call.dk[run.key_items, run.keys], call.dv[run.key_items, run.keys] = dk, dv


@dataclasses.dataclass
class _Piece:
    """What one call of the vendor's covers."""

    run: Run
    packed: list[Run] | None = None  # the sequences that the run is made of

    @property
    def layout(self) -> str:
        return "TND" if self.packed else "BSND"

    def of_queries(self, tensor: Tensor) -> Tensor:
        return self._dense(tensor[self.run.items, self.run.queries])

    def inputs(self, call: Fields) -> list[Tensor]:
        return [self.of_queries(call.q), *(self._dense(self.run.of_keys(x, self.run.keys)) for x in (call.k, call.v))]

    def options(self, call: Fields) -> dict[str, Any]:
        options = _visibility(call)
        if self.packed:
            options["actual_seq_qlen"] = [each.queries.stop for each in self.packed]
            options["actual_seq_kvlen"] = [each.keys.stop for each in self.packed]
        return options

    # A statistic is (batch, heads, queries, 8). A pack's has the shape (tokens, heads, 8), but in memory it is each
    # sequence's (heads, queries, 8) in turn.

    def from_statistic(self, statistic: Tensor) -> Tensor:
        if not self.packed:
            return statistic[..., 0]
        heads = statistic.shape[1]
        parts = statistic[..., 0].flatten().split([heads * each.lengths[0] for each in self.packed])
        return torch.cat([part.reshape(heads, -1) for part in parts], 1)

    def to_statistic(self, lse: Tensor) -> Tensor:
        if self.packed:
            lse = torch.cat([lse[0, :, each.queries].flatten() for each in self.packed]).view(-1, lse.shape[1])
        return lse[..., None].expand(*lse.shape, _COPIES).contiguous()

    def _dense(self, tensor: Tensor) -> Tensor:
        return (tensor[0] if self.packed else tensor).contiguous()


def _pieces(call: Fields) -> Iterator[_Piece]:
    """They leave out the queries that see no key, for which the vendor does not promise zeros."""
    runs = runs_of(call)
    seeing = []
    for run in runs:
        queries, keys = run.lengths
        blind = 0 if call.right is None or call.top_left else max(queries - keys - call.right, 0)
        if keys and blind < queries:
            seeing.append(dataclasses.replace(run, queries=slice(run.queries.start + blind, run.queries.stop)))
    is_pack = index_names(call) == ["cu_seqlens_q", "cu_seqlens_k"] and len(runs) == len(call.cu_seqlens_q) - 1
    if is_pack and 0 < len(runs) <= _MOST_SEQUENCES and seeing == runs:
        last = runs[-1]
        yield _Piece(
            dataclasses.replace(last, queries=slice(0, last.queries.stop), keys=slice(0, last.keys.stop)), runs
        )
    else:
        yield from map(_Piece, seeing)


def _visibility(call: Fields) -> dict[str, Any]:
    """The vendor's masks are true where a key is hidden."""
    if call.mask is not None:
        return {"atten_mask": (~call.mask).contiguous(), "sparse_mode": _FULL_MASK}
    if call.left is None and call.right is None:
        return {}
    triangle = _triangle(call.q.device)
    if call.left is None and call.right == 0:
        return {"atten_mask": triangle, "sparse_mode": _TOP_LEFT if call.top_left else _BOTTOM_RIGHT}
    left, right = (_UNBOUNDED if side is None else side for side in (call.left, call.right))
    return {"atten_mask": triangle, "sparse_mode": _WINDOW, "pre_tockens": left, "next_tockens": right}


@functools.cache
def _triangle(device: torch.device) -> Tensor:
    """The mask that the banded modes take, whatever the lengths."""
    steps = torch.arange(2048, device=device)
    return steps[:, None] < steps
