"""A Mamba-2 layer from its input projection on, as one node of autograd that keeps little for its backward pass.

Activations are (batch, length, channels). The projection's channels are [z0, x0] of a gated MLP, which is usually
absent, then z, [x, B, C] and dt.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.frameworks import Arrays, Framework, Operator
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.nn._recompute import recomputed
from seqfuse.ops import ssd
from seqfuse.ops.causal_conv1d import SILU, causal_conv1d_backward, causal_conv1d_call, causal_conv1d_forward
from seqfuse.ops.norm import rms_norm

# initial_state, cu_seqlens, seq_idx. Each may be None.
Sequences = tuple[Tensor | None, Tensor | None, Tensor | None]


class Sizes(NamedTuple):
    mlp: int
    heads: int
    head_size: int
    groups: int
    state: int

    def conv_channels(self) -> int:
        return self.heads * self.head_size + 2 * self.groups * self.state

    def parts(self) -> tuple[int, int, int, int]:
        """The channels of the MLP's inputs, of z, of [x, B, C] and of dt."""
        return 2 * self.mlp, self.heads * self.head_size, self.conv_channels(), self.heads

    def split_xBC(self, xBC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, groups = (self.heads, self.head_size), (self.groups, self.state)
        x, B, C = xBC.split((self.heads * self.head_size, self.groups * self.state, self.groups * self.state), dim=-1)
        return x.unflatten(-1, heads), B.unflatten(-1, groups), C.unflatten(-1, groups)


class Weights(NamedTuple):
    conv: Tensor  # (channels, width)
    conv_bias: Tensor | None
    dt_bias: Tensor | None
    A: Tensor
    D: Tensor | None
    norm: Tensor | None  # without it, the scan applies the gate
    out_proj: Tensor | None = None
    out_bias: Tensor | None = None


class Options(NamedTuple):
    sizes: Sizes
    dt_limit: tuple[float, float]
    norm_eps: float
    norm_before_gate: bool
    activation: int = SILU


def mamba2_inner(
    projected: Tensor, weights: Weights, options: Options, sequences: Sequences, with_final_state: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and the scan's final state or None. out_proj is in projected's dtype, or in autocast's."""
    (projected,) = FRAMEWORK.autocast(projected)
    conv, conv_bias, dt_bias, A, D, norm, *projection = weights
    projection = [None if each is None else each.to(projected.dtype) for each in projection]
    weights = Weights(conv, conv_bias, dt_bias, A, D, norm, *projection)
    if not FRAMEWORK.is_traced(projected):
        results: Any = FRAMEWORK.run(_Mamba2Inner, (projected, *sequences, *weights), (options, with_final_state))
        return results  # type: ignore[no-any-return]

    def convolve(xBC: Tensor) -> Any:
        return causal_conv1d_call(FRAMEWORK, _conv_inputs(xBC, weights, sequences), options.activation, False).mT

    mlp, z, xBC, dt = projected.split(options.sizes.parts(), dim=-1)
    y, final_state = scan(recomputed(True, convolve, xBC), z, dt, weights, options, sequences, with_final_state)
    return _project_out(recomputed(True, lambda y: finish(y, z, mlp, weights.norm, options), y), weights), final_state


def scan(
    convolved: Tensor, z: Tensor, dt: Tensor, weights: Weights, options: Options, sequences: Sequences, keep: bool
) -> Any:
    """The scan alone, under autograd. Returns its output and, with `keep`, its final state; otherwise None."""
    inputs = _scan_inputs(convolved, z, dt, weights, options, sequences)
    return ssd.differentiable_ssd(FRAMEWORK, inputs, _scan_options(options), keep)


def finish(y: Tensor, z: Tensor, mlp: Tensor, norm: Tensor | None, options: Options) -> Tensor:
    """From the scan's output, (..., heads, head_size), to the input of the output projection."""
    y, sizes = y.flatten(-2), options.sizes
    if norm is not None:
        group_size, gate_first = y.shape[-1] // sizes.groups, not options.norm_before_gate
        y = rms_norm(y, norm, eps=options.norm_eps, group_size=group_size, gate=z, gate_first=gate_first)
    if sizes.mlp:
        y = torch.cat((functional.silu(mlp[..., : sizes.mlp]) * mlp[..., sizes.mlp :], y), dim=-1)
    return y


def _conv_inputs(xBC: Tensor, weights: Weights, sequences: Sequences) -> tuple[Any, ...]:
    return xBC.mT, weights.conv, weights.conv_bias, None, *sequences[1:]


def _scan_inputs(
    convolved: Tensor, z: Tensor, dt: Tensor, weights: Weights, options: Options, sequences: Sequences
) -> tuple[Any, ...]:
    x, B, C = options.sizes.split_xBC(convolved)
    gate = z.unflatten(-1, x.shape[-2:]) if weights.norm is None else None
    return x, dt, weights.A, B, C, weights.D, gate, weights.dt_bias, *sequences


def _scan_options(options: Options) -> ssd.Options:
    return ssd.options_for(True, options.dt_limit)


def _project_out(y: Tensor, weights: Weights) -> Tensor:
    return y if weights.out_proj is None else functional.linear(y, weights.out_proj, weights.out_bias)


class _Mamba2Inner(Operator):
    """Keeps the projection and the scan's output and checkpoints. The convolution's output and the norm's are made
    again in the backward pass."""

    name = "mamba2_inner"
    outputs = 2
    kept = 2

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, call: tuple[Options, bool], training: bool) -> Arrays:
        sequences, weights, (options, keep) = arrays[1:4], Weights(*arrays[4:]), call
        mlp, z, xBC, dt = arrays[0].split(options.sizes.parts(), dim=-1)
        convolved, _ = causal_conv1d_forward(framework, _conv_inputs(xBC, weights, sequences), options.activation)
        inputs = _scan_inputs(convolved.mT, z, dt, weights, options, sequences)
        y, final_state, checkpoints = ssd.ssd_forward(framework, inputs, _scan_options(options), keep, training)
        del convolved, inputs
        out = _project_out(finish(y, z, mlp, weights.norm, options), weights)
        if not training:
            return out, final_state
        # The caller may write to the output, which autograd allows neither for a view nor for what a node has kept.
        is_output = weights.norm is weights.out_proj is None and not options.sizes.mlp
        return out.detach(), final_state, None if is_output else y, checkpoints

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, call: tuple[Options, bool], _: Any) -> Arrays:
        (projected, *others, y, checkpoints), (dout, dfinal_state) = saved, gradients
        with torch.autocast(projected.device.type, enabled=False):
            return _backward(call[0], dout, dfinal_state, projected, y, checkpoints, *others)


def _backward(
    options: Options,
    dout: Tensor | None,
    dfinal_state: Tensor | None,
    projected: Tensor,
    y: Tensor | None,
    checkpoints: Tensor,
    *others: Any,
) -> tuple[Any, ...]:
    sequences, weights = others[:3], Weights(*others[3:])
    dprojected = FRAMEWORK.empty(projected, projected.shape)
    mlp, z, xBC, dt = projected.split(options.sizes.parts(), dim=-1)
    dmlp, dz, dxBC, ddt = dprojected.split(options.sizes.parts(), dim=-1)
    if y is None:
        dy = (torch.zeros_like(z) if dout is None else dout).unflatten(-1, (-1, options.sizes.head_size))
        dnorm = dout_proj = dout_bias = None
    else:
        dy, dnorm, dout_proj, dout_bias = _finish_backward(dout, y, z, mlp, weights, options, dz, dmlp)

    conv_inputs = _conv_inputs(xBC, weights, sequences)
    convolved = causal_conv1d_forward(FRAMEWORK, conv_inputs, options.activation)[0].mT
    dconvolved = FRAMEWORK.empty(convolved, convolved.shape)
    inputs = _scan_inputs(convolved, z, dt, weights, options, sequences)
    _, dstep, dA, _, _, dD, dgate, ddt_bias, dinitial_state = ssd.ssd_backward(
        FRAMEWORK, inputs, checkpoints, dy, dfinal_state, _scan_options(options), options.sizes.split_xBC(dconvolved)
    )
    del convolved, inputs, dy
    ddt.copy_(dstep)
    if dgate is not None:
        dz.copy_(dgate.flatten(-2))
    _, dconv, dconv_bias, _ = causal_conv1d_backward(
        FRAMEWORK, conv_inputs, options.activation, dconvolved.mT, dx=dxBC.mT
    )
    dweights = Weights(dconv, dconv_bias, ddt_bias, dA, dD, dnorm, dout_proj, dout_bias)
    return dprojected, dinitial_state, None, None, *dweights


def _finish_backward(
    dout: Tensor | None, y: Tensor, z: Tensor, mlp: Tensor, weights: Weights, options: Options, dz: Tensor, dmlp: Tensor
) -> tuple[Any, ...]:
    """Returns the gradients of y, the norm's weight, out_proj and its bias, and writes those of mlp and a norm's z."""
    with torch.enable_grad():
        leaves: list[Any] = [
            None if each is None else each.detach().requires_grad_() for each in (y, z, mlp, weights.norm)
        ]
        finished = finish(*leaves, options)  # type: ignore[call-arg]
    dout_proj = dout_bias = None
    if dout is None:
        dout = torch.zeros_like(finished)
    elif weights.out_proj is not None:
        dout_proj = dout.flatten(0, 1).T @ finished.detach().flatten(0, 1)
        dout_bias = None if weights.out_bias is None else dout.sum((0, 1))
        dout = dout @ weights.out_proj
    given = [each for each in leaves if each is not None]
    dy, dgate, dhalves, *dnorm = torch.autograd.grad(finished, given, dout, allow_unused=True)
    for target, gradient in ((dz, dgate), (dmlp, dhalves)):
        if gradient is not None:
            target.copy_(gradient)
    return dy, dnorm[0] if dnorm else None, dout_proj, dout_bias
