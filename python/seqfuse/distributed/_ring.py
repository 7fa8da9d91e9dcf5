"""Attention while keys and values travel round a ring of ranks. Each block's transfer overlaps the last one's work."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqfuse.distributed._ranks import Group, Ranks, Transfer, outside_graphs
from seqfuse.distributed._shards import expect_runs, expect_self_attention
from seqfuse.frameworks import Arrays, Framework, Operator
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops.attention import attention, attention_gradients

_ALL = slice(None)


@outside_graphs
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    zigzag: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    group: Group = None,
) -> Any:
    """seqfuse.attention for this rank's queries, over the keys of all ranks. It takes any number of heads.

    Args:
        q, k, v: (batch, length, heads, size), this rank's tokens. Every rank has the same shapes.
        zigzag: the tokens are shared out as shard(..., zigzag=True) does it. Without that, a causal call gives the last
            rank twice the mean work, and the others wait for it.
    """
    ranks = Ranks.of(group)
    expect_self_attention(q, k, v)
    expect_runs("q", q, 1, 2 if zigzag else 1)
    ring = _Ring(ranks, causal, zigzag, scale, softcap, deterministic)
    results = FRAMEWORK.run(_RingAttention, FRAMEWORK.autocast(q, k, v), ring)
    return results if return_lse else results[0]


class _Block(NamedTuple):
    """The part of one rank's queries and another's keys that meet."""

    queries: slice
    keys: slice
    causal: bool = False


class _Ring(NamedTuple):
    ranks: Ranks
    causal: bool
    zigzag: bool
    scale: float | None
    softcap: float
    deterministic: bool

    def block(self, source: int, length: int) -> _Block | None:
        if source == self.ranks.rank or not self.causal:
            return _Block(_ALL, _ALL, self.causal)
        earlier = source < self.ranks.rank
        if not self.zigzag:
            return _Block(_ALL, _ALL) if earlier else None
        # An earlier rank's two runs lie either side of both of ours, and a later rank's between them.
        return _Block(_ALL, slice(length // 2)) if earlier else _Block(slice(length // 2, None), _ALL)

    def send_round(self, tensors: Arrays, channel: int) -> Transfer:
        _, rank, size, _ = self.ranks
        return Transfer(self.ranks, tensors, (rank + 1) % size, (rank - 1) % size, channel)

    def visitors(self, k: Tensor, v: Tensor) -> Iterator[tuple[_Block | None, Tensor, Tensor]]:
        """Every rank's keys and values, our own first. The next ones are on their way while the caller works."""
        for step in range(self.ranks.size):
            transfer = self.send_round((k, v), 0) if step + 1 < self.ranks.size else None
            try:
                yield self.block((self.ranks.rank - step) % self.ranks.size, k.shape[1]), k, v
            finally:  # an error leaves no transfer behind for a later call to meet
                if transfer is not None:
                    k, v = transfer.wait()


class _RingAttention(Operator):
    name = "ring_attention"
    outputs = 2

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, ring: _Ring, training: bool) -> Arrays:
        q = arrays[0]
        out: Any = None
        for block, k, v in ring.visitors(*arrays[1:]):
            if block is None:
                continue
            rows = q[:, block.queries], k[:, block.keys], v[:, block.keys]
            part, part_lse = attention(
                *rows, causal=block.causal, scale=ring.scale, softcap=ring.softcap, return_lse=True
            )
            if out is None:
                out, lse = part.float(), part_lse
            else:
                _merge(out[:, block.queries], lse[..., block.queries], part, part_lse)
        return out.to(q.dtype), lse

    @classmethod
    def saved(cls, arrays: Arrays, results: Arrays) -> Arrays:
        return arrays + results

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, ring: _Ring, wanted: Any) -> Arrays:
        """Given the whole output and lse, a block's backward pass gives its exact share. The sums for the keys and
        values are float32, and follow them round the ring one step behind, which ends at their owner."""
        (q, own_k, own_v, out, lse), (dout, dlse) = saved, gradients
        options = ring.scale, ring.softcap, ring.deterministic
        dq, *sums = (torch.zeros_like(each, dtype=torch.float32) for each in (q, own_k, own_v))
        arriving = None
        for block, k, v in ring.visitors(own_k, own_v):
            if block is not None:
                rows = block.queries
                inputs = q[:, rows], k[:, block.keys], v[:, block.keys], out[:, rows], lse[..., rows]
                upstream = None if dout is None else dout[:, rows], None if dlse is None else dlse[..., rows]
                dq_share, *shares = attention_gradients(framework, inputs, upstream, block.causal, *options)
                dq[:, rows] += dq_share
            if arriving is not None:
                sums = arriving.wait()
            if block is not None:
                for total, share in zip(sums, shares, strict=True):
                    total[:, block.keys] += share
            if ring.ranks.size > 1:
                arriving = ring.send_round(tuple(sums), 1)
        dq = dq.to(q.dtype)
        return dq, *(each.to(q.dtype) for each in (sums if arriving is None else arriving.wait()))


def _merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Makes out and lse those of one softmax over their own keys and the part's."""
    lead = (part_lse - lse).transpose(1, 2)[..., None]
    out.mul_((-lead).sigmoid()).addcmul_(part, lead.sigmoid())
    lse.copy_(torch.logaddexp(lse, part_lse))
