"""The convolution's two passes and its step, outside autograd. Their forms are those of release 1.5.0's raw module."""

import torch
from torch import Tensor

from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops.causal_conv1d import IDENTITY, SILU, causal_conv1d_backward

from .causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    with_states, activation = final_states_out is not None, "silu" if silu_activation else None
    results = causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, with_states, final_states_out, activation)
    out: Tensor = results[0] if with_states else results
    return out


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns (dx, dweight, dbias, dinitial_states). A given dx is written in place."""
    FRAMEWORK.check(x, "x")
    FRAMEWORK.check(weight, "weight")
    if dx is not None:
        FRAMEWORK.will_write(dx, "dx")
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[-1] - 1)
    inputs = (x, weight, bias, initial_states, None, seq_idx)
    dx, dweight, dbias, dinitial_states = causal_conv1d_backward(
        FRAMEWORK, inputs, SILU if silu_activation else IDENTITY, dout, dfinal_states, dx
    )
    return dx, dweight, dbias, dinitial_states if return_dinitial_states else None


@torch.no_grad()
def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    activation = "silu" if silu_activation else None
    out: Tensor = causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
    return out
