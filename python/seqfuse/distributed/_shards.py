"""Which tokens a rank holds."""

import torch
from torch import Tensor
from torch import distributed as dist

from seqfuse.distributed._ranks import Group, Ranks
from seqfuse.frameworks.torch import FRAMEWORK


def shard(tensor: Tensor, axis: int, *, zigzag: bool = False, group: Group = None) -> Tensor:
    """This rank's part of a whole sequence that lies along `axis`. It is differentiable, and nothing is sent.

    Of n ranks, rank r gets run r of n equal ones. With zigzag it gets runs r and 2n - 1 - r of 2n, which gives all
    ranks the same work in causal ring_attention.
    """
    ranks = Ranks.of(group)
    count = ranks.size * (2 if zigzag else 1)
    length = expect_runs("tensor", tensor, axis, count)
    run = tensor.narrow(axis, ranks.rank * length, length)
    return torch.cat((run, tensor.narrow(axis, (count - 1 - ranks.rank) * length, length)), axis) if zigzag else run


def unshard(tensor: Tensor, axis: int, *, zigzag: bool = False, group: Group = None) -> Tensor:
    """The inverse of shard: every rank gets the whole sequence, as data with no gradient."""
    ranks = Ranks.of(group)
    length = expect_runs("tensor", tensor, axis, 2 if zigzag else 1)
    parts = [tensor.new_empty(tensor.shape) for _ in range(ranks.size)]
    dist.all_gather(parts, tensor.detach().contiguous(), group)
    if zigzag:
        parts = [each.narrow(axis, 0, length) for each in parts] + [
            each.narrow(axis, length, length) for each in reversed(parts)
        ]
    return torch.cat(parts, axis)


def expect_runs(name: str, tensor: Tensor, axis: int, count: int) -> int:
    """The length of each of `count` equal runs along the axis."""
    FRAMEWORK.check(tensor, name)
    if not -tensor.ndim <= axis < tensor.ndim:
        raise ValueError(f"axis: got {axis}, expected one of {name}'s {tensor.ndim}")
    if tensor.shape[axis] % count:
        raise ValueError(f"{name}: got {tensor.shape[axis]} tokens along axis {axis}, expected a multiple of {count}")
    return tensor.shape[axis] // count


def expect_self_attention(q: Tensor, k: Tensor, v: Tensor) -> None:
    """What has to hold before anything is sent. The library checks the rest."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        FRAMEWORK.check(tensor, name)
        if tensor.ndim != 4 or tensor.shape[:2] != q.shape[:2]:
            form = "batch, length" if q.ndim != 4 else f"batch={q.shape[0]}, length={q.shape[1]}"
            raise ValueError(f"{name}: got shape {tuple(tensor.shape)}, expected ({form}, heads, size)")
    if k.shape[2] == 0 or q.shape[2] % k.shape[2] or v.shape[2] != k.shape[2]:
        raise ValueError(f"k: got {k.shape[2]} heads, expected v's {v.shape[2]}, and a divisor of q's {q.shape[2]}")
