"""Between padded batches and the packed rows that the varlen functions take. Plain PyTorch, and differentiable."""

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` that `indices` names."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows: `values` at `indices`, and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(0, indices.long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `hidden_states`, (batch, length, ...), that either (batch, length) mask marks.

    Returns (rows, their flat indices, cu_seqlens, the greatest length, seqused). seqused counts attention_mask alone,
    so unused_mask reserves rows that attention leaves out. On a GPU this waits for the masks.
    """
    for name, mask in (("attention_mask", attention_mask), ("unused_mask", unused_mask)):
        if mask is not None and (mask.dim() != 2 or mask.shape != hidden_states.shape[:2]):
            raise ValueError(
                f"{name}: got shape {tuple(mask.shape)}, expected (batch, length) = {tuple(hidden_states.shape[:2])}"
            )
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    lengths = kept.sum(dim=1, dtype=torch.int32)
    indices = kept.flatten().nonzero()[:, 0]
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if len(lengths) else 0
    rows = index_first_axis(hidden_states.flatten(0, 1), indices)
    return rows, indices, cu_seqlens, longest, used.sum(dim=1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes unpad_input: (batch, seqlen, ...), with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])
