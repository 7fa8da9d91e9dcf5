"""RMS norm and layer norm: include/seqfuse/norm.h."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse._forms.spans import Fields, Tensors, added, cut, differentiate, span_for, viewed, widened, write


def forward(call: Fields) -> None:
    weight, bias = widened(call.weight), widened(call.bias)
    for x, residual, gate, *targets in _spans(call.x, call.residual, call.gate, call.out, call.sum):
        total = widened(x) if residual is None else widened(x) + residual
        write(targets[::-1], (total, *_norm(call, total, widened(gate), weight, bias)))


def backward(call: Fields) -> None:
    weights = widened(call.weight), widened(call.bias)
    totals: Tensors = None, None
    for span in _spans(call.sum, call.gate, call.dout, call.dsum, call.dx, call.dresidual, call.dgate):
        total, gate, dout, dsum = map(widened, span[:4])
        _, (dx, dgate, *dweights) = differentiate(partial(_norm, call), (total, gate, *weights), (dout,))
        dx = dx if dsum is None else dx + dsum
        write(span[4:], (dx, dx, dgate))
        totals = added(totals, dweights)
    write((call.dweight, call.dbias), totals)


def _spans(*tensors: Any) -> Iterator[Tensors]:
    """The same rows of each. Those of an output are views: the checks refuse any other layout."""
    if tensors[0].numel():
        features = tensors[0].shape[-1]
        rows = viewed(lambda each: each.reshape(-1, features), *tensors)
        for span in cut(0, len(rows[0]), span_for(features)):
            yield [None if each is None else each[span] for each in rows]


def _norm(call: Fields, total: Tensor, gate: Any, weight: Any, bias: Any) -> Tensors:
    factor = None if gate is None else gate.sigmoid() if call.gate_activation else functional.silu(gate)
    values = total * factor if factor is not None and call.gate_first else total
    groups = values.unflatten(1, (-1, call.group_size or total.shape[1]))
    groups = groups - groups.mean(2, keepdim=True) if call.kind else groups
    out = (groups * torch.rsqrt(groups.square().mean(2, keepdim=True) + call.eps)).flatten(1)
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return (out if factor is None or call.gate_first else out * factor,)
