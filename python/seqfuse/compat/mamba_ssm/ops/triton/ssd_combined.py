"""Mamba-2's scan under mamba_ssm's names. chunk_size must be a positive integer, and changes nothing."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.compat._dtypes import in_one_dtype, widened
from seqfuse.frameworks import framework_of
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.nn._checks import FLOATS, expect_size
from seqfuse.nn._mamba2_inner import Options, Sizes, Weights, mamba2_inner
from seqfuse.nn._sequences import count_sequences
from seqfuse.ops import ssd
from seqfuse.ops.causal_conv1d import IDENTITY, SILU


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """Returns out, or (out, [final_states], [varlen_states]).

    Only seq_idx resets the state. cu_seqlens, which must agree with it, locates the sequences of varlen_states. Those
    have no gradient, and are in state_dtype or C's dtype. The state is carried in float32 whatever state_dtype is.
    """
    _expect_tuning(chunk_size, state_dtype)
    framework, options = framework_of(x, "x"), ssd.options_for(dt_softplus, dt_limit)
    tokens, *others = in_one_dtype(x, B, C, z)
    inputs = (tokens, dt, A, *others[:2], D, others[2], dt_bias, widened(initial_states), None, seq_idx)
    out, final_states = ssd.differentiable_ssd(framework, inputs, options, return_final_states)
    if tokens is not x:
        out = out.to(x.dtype)
    if not return_varlen_states:
        return (out, final_states) if return_final_states else out
    varlen_states = _varlen_states(inputs, options, cu_seqlens).to(state_dtype or C.dtype)
    return (out, final_states, varlen_states) if return_final_states else (out, varlen_states)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor | None,
    A: Tensor,
    D: Tensor | None,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A Mamba-2 layer after its input projection. Returns out, or (out, final_states)."""
    _expect_tuning(chunk_size, state_dtype)
    if activation not in (None, "silu", "swish"):
        raise ValueError(f'activation: got {activation!r}, expected None, "silu" or "swish"')
    if outproj_bias is not None and outproj_weight is None:
        raise ValueError("outproj_weight: got None, expected a tensor when outproj_bias is given")
    if headdim is None and D is not None and D.ndim == 2:
        headdim = D.shape[1]
    sizes = _sizes(zxbcdt, conv1d_weight, A, headdim, ngroups)
    weights = Weights(conv1d_weight, conv1d_bias, dt_bias, A, D, rmsnorm_weight, outproj_weight, outproj_bias)
    options = Options(sizes, dt_limit, rmsnorm_eps, norm_before_gate, IDENTITY if activation is None else SILU)
    results = mamba2_inner(zxbcdt, weights, options, (widened(initial_states), None, seq_idx), return_final_states)
    return results if return_final_states else results[0]


def _expect_tuning(chunk_size: int, state_dtype: torch.dtype | None) -> None:
    expect_size("chunk_size", chunk_size)
    if state_dtype is not None and state_dtype not in FLOATS:
        raise ValueError(f"state_dtype: got {state_dtype}, expected None, float32, float16 or bfloat16")


@torch.no_grad()
def _varlen_states(inputs: ssd.Inputs, options: ssd.Options, cu_seqlens: Tensor | None) -> Tensor:
    """A second pass, over the packed sequences. An initial state belongs to the first."""
    *tensors, state, _, seq_idx = inputs
    if cu_seqlens is None:
        raise ValueError("cu_seqlens: got None, expected a tensor when return_varlen_states is set")
    count = count_sequences(tensors[0], cu_seqlens)
    if seq_idx is None and count > 1:
        raise ValueError(f"seq_idx: got None, expected the ids that separate the {count} sequences of cu_seqlens")
    if state is not None:
        state = functional.pad(state, (0, 0, 0, 0, 0, 0, 0, count - 1))
    states: Tensor = ssd.differentiable_ssd(FRAMEWORK, (*tensors, state, cu_seqlens, seq_idx), options, True)[1]
    return states


def _sizes(zxbcdt: Tensor, conv1d_weight: Tensor, A: Tensor, headdim: Any, ngroups: int) -> Sizes:
    for name, tensor, axes in (
        ("zxbcdt", zxbcdt, ("batch", "length", "channels")),
        ("conv1d_weight", conv1d_weight, ("channels", "width")),
        ("A", A, ("heads",)),
    ):
        FRAMEWORK.check(tensor, name)
        if tensor.ndim != len(axes):
            raise ValueError(f"{name}: got shape {tuple(tensor.shape)}, expected ({', '.join(axes)})")
    inner, convolved = len(A) * expect_size("headdim", headdim), len(conv1d_weight)
    state, rest = divmod(convolved - inner, 2 * expect_size("ngroups", ngroups))
    if state < 1 or rest:
        raise ValueError(f"conv1d_weight: got {convolved} channels, expected {inner} + {2 * ngroups} * the state size")
    least = inner + convolved + len(A)
    mlp, rest = divmod(zxbcdt.shape[2] - least, 2)
    if mlp < 0 or rest:
        raise ValueError(f"zxbcdt: got {zxbcdt.shape[2]} channels, expected {least} + twice those of a gated MLP")
    return Sizes(mlp, len(A), headdim, ngroups, state)
