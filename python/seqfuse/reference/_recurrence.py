"""The loop over sequences and tokens that the references of the delta rule and of SSD share."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional


def used_tokens(tokens: Tensor, cu_seqlens: Tensor | None) -> int:
    return tokens.shape[1] if cu_seqlens is None else int(cu_seqlens[-1])


def run(
    step: Callable[..., tuple[Tensor, Tensor]], tokens: Sequence[Tensor], state: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Applies out, state = step(state, *one token of each of `tokens`) along their axis 1, and returns the outputs and
    the final states. The first of `tokens` has the outputs' shape."""
    batch, length = tokens[0].shape[:2]
    boundaries = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    by_token = zip(*(each.unbind(1) for each in tokens), strict=True)
    outputs, final_states = [], [state[:0]]
    for index, (begin, end) in enumerate(itertools.pairwise(boundaries)):
        current = state[index * batch : (index + 1) * batch]
        for token in itertools.islice(by_token, end - begin):
            out, current = step(current, *token)
            outputs.append(out)
        final_states.append(current)
    return torch.stack(outputs, 1) if outputs else tokens[0], torch.cat(final_states)


def with_spare_tokens(out: Tensor, like: Tensor) -> Tensor:
    """In like's dtype, and filled with zeros to its length."""
    return functional.pad(out.to(like.dtype), (0, 0, 0, 0, 0, like.shape[1] - out.shape[1]))
