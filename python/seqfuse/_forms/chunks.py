"""What the delta rule and SSD share: within a chunk of tokens, either recurrence is a few matrix products."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

CHUNK = 64


def split(tokens: Tensor) -> Tensor:
    """(batch, length, heads, ...) as (batch, chunks, heads, chunk, ...). Zeros, which change no state, fill it up."""
    size = min(CHUNK, tokens.shape[1])
    padded = functional.pad(tokens, (0, 0) * (tokens.ndim - 2) + (0, -tokens.shape[1] % size))
    return torch.unflatten(padded, 1, (-1, size)).transpose(2, 3)


def join(chunks: Tensor, length: int) -> Tensor:
    return chunks.transpose(2, 3).flatten(1, 2)[:, :length]


def for_each_head(shared: Tensor, heads: int) -> Tensor:
    """Axis 2 holds groups, each of which serves consecutive heads."""
    *before, groups = shared.shape[:3]
    return shared.unsqueeze(3).expand(*before, groups, heads // groups, *shared.shape[3:]).flatten(2, 3)


class Decays(NamedTuple):
    between: Tensor  # (..., chunk, chunk): from after token j to after token i, and 0 where j > i
    from_start: Tensor  # (..., chunk, 1)
    to_end: Tensor  # (..., chunk, 1)
    whole: Tensor  # (..., 1, 1)

    @staticmethod
    def of(logs: Tensor) -> "Decays":
        """Each is a sum of its own terms. A difference of running sums would lose small ones after a large one."""
        steps = torch.arange(logs.shape[-1], device=logs.device)
        between = torch.where(steps[:, None] > steps, logs[..., None], 0).cumsum(-2).exp().tril()
        from_start = logs.cumsum(-1).exp()[..., None]
        return Decays(between, from_start, between[..., -1, :, None], from_start[..., -1:, :])
