"""How the recurrent layers carry a batch of sequences: padding masks, and the convolution's memory."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.nn.norm import Device
from seqfuse.ops._states import Snapshot
from seqfuse.ops.causal_conv1d import causal_conv1d, causal_conv1d_update

Activation = Literal["silu"] | None


def expect_mask(mask: Tensor, tokens: Tensor, cu_seqlens: Tensor | None, name: str = "mask") -> None:
    FRAMEWORK.check(mask, name)
    if cu_seqlens is not None:
        raise ValueError(f"{name}: got a tensor, expected None, since cu_seqlens is given")
    if mask.shape != tokens.shape[:2]:
        raise ValueError(f"{name}: got shape {tuple(mask.shape)}, expected (batch, length) = {tuple(tokens.shape[:2])}")
    if mask.device != tokens.device:
        raise ValueError(f"{name}: got device {mask.device}, expected {tokens.device} like the tokens")


def count_sequences(tokens: Tensor, cu_seqlens: Tensor | None) -> int:
    if cu_seqlens is None:
        return tokens.shape[0]
    FRAMEWORK.check(cu_seqlens, "cu_seqlens")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens: got shape {tuple(cu_seqlens.shape)}, expected (sequences + 1)")
    return cu_seqlens.shape[0] - 1


def is_step(tokens: Tensor, cu_seqlens: Tensor | None) -> bool:
    """Whether a call that continues from a cache can run on the decode kernels."""
    return tokens.shape[1] == 1 and cu_seqlens is None and not torch.is_grad_enabled()


def snapshot(state: Tensor, dtype: torch.dtype) -> Tensor:
    """A cache's state in `dtype`, as a copy if a backward pass may read it after the cache has moved on."""
    if not torch.is_grad_enabled():
        return state.to(dtype)
    if not FRAMEWORK.is_traced(state):
        return state.to(dtype, copy=True)
    copy: Tensor = FRAMEWORK.run(Snapshot, (state.to(dtype),), ())[0]
    return copy


def without_padding(mix: Callable[[Tensor, Tensor], Tensor], tokens: Tensor, mask: Tensor) -> Tensor:
    """Runs mix(packed tokens, cu_seqlens) on the tokens whose mask is not 0, and gives zeros for the others."""
    kept = mask != 0
    cu_seqlens = torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0)).int()
    if FRAMEWORK.is_traced(tokens) or (tokens.is_cuda and torch.cuda.is_current_stream_capturing()):
        # A graph cannot wait to learn how many are kept. The padding goes past the last boundary instead, as zeros.
        padding = ~kept[..., None]
        order = padding.flatten().to(torch.uint8).argsort(stable=True)
        mixed = mix(tokens.masked_fill(padding, 0).flatten(0, 1).index_select(0, order)[None], cu_seqlens)[0]
        out = torch.empty_like(mixed).index_copy(0, order, mixed)
        return out.view(*mask.shape, mixed.shape[1]).masked_fill(padding, 0)
    rows = kept.flatten().nonzero()[:, 0]
    mixed = mix(tokens.flatten(0, 1).index_select(0, rows)[None], cu_seqlens)[0]
    out = mixed.new_zeros(mask.numel(), mixed.shape[1]).index_copy_(0, rows, mixed)
    return out.view(*mask.shape, mixed.shape[1])


def step_without_padding(step: Callable[[Tensor, Tensor | None], Tensor], token: Tensor, mask: Tensor | None) -> Tensor:
    """As without_padding for (batch, 1, features) and step(tokens, state_indices). It does not wait for a GPU."""
    if mask is None:
        return step(token[:, 0], None)[:, None]
    padding = mask == 0
    state_indices = torch.arange(token.shape[0], device=token.device).masked_fill_(padding[:, 0], -1)
    return step(token[:, 0], state_indices).masked_fill(padding, 0)[:, None]


# The layers' convolutions take tokens as (batch, length, channels), and a weight of (channels, 1, width). As in the
# original layers, a state is (sequences, channels, width): one column wider than the convolution needs.


def convolution(channels: int, width: int, bias: bool, device: Device, dtype: torch.dtype | None) -> torch.nn.Conv1d:
    """The module that holds a convolution's parameters."""
    return torch.nn.Conv1d(
        channels, channels, width, padding=width - 1, groups=channels, bias=bias, device=device, dtype=dtype
    )


def convolve(
    x: Tensor,
    conv: torch.nn.Conv1d,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    *,
    seq_idx: Tensor | None = None,
    activation: Activation = "silu",
) -> Tensor:
    out: Tensor = causal_conv1d(
        x.transpose(1, 2),
        conv.weight.squeeze(1),
        conv.bias,
        activation=activation,
        initial_state=None if state is None else snapshot(state[..., 1:], x.dtype),
        cu_seqlens=cu_seqlens,
        seq_idx=seq_idx,
    )
    return out.transpose(1, 2)


def convolve_step(
    x: Tensor, conv: torch.nn.Conv1d, state: Tensor, state_indices: Tensor | None, *, activation: Activation = "silu"
) -> Tensor:
    """One token, (batch, channels). The state moves on in place."""
    weight = conv.weight.squeeze(1)
    out: Tensor = causal_conv1d_update(
        x.to(state.dtype), state, weight, conv.bias, activation=activation, state_indices=state_indices
    )
    return out.to(x.dtype)


def state_after(x: Tensor, width: int, state: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """The convolution's state once it has seen x, as a new tensor."""
    if state is None:
        state = x.new_zeros(count_sequences(x, cu_seqlens), x.shape[2], width)
    if cu_seqlens is None or x.shape[1] == 0:
        latest = x[:, -width:].transpose(1, 2).to(state.dtype)
        return torch.cat((state[..., latest.shape[2] :], latest), dim=2) if x.shape[1] else state.clone()
    columns = torch.arange(width, device=x.device)
    tokens = cu_seqlens[1:, None] - width + columns
    old_columns = (tokens - cu_seqlens[:-1, None] + width)[:, None]  # past the old state's last: a token of x
    old = state.gather(2, old_columns.clamp(0, width - 1).expand_as(state))
    new = x[0, tokens.clamp(0, x.shape[1] - 1)].transpose(1, 2).to(state.dtype)
    return torch.where(old_columns < width, old, new).contiguous()
