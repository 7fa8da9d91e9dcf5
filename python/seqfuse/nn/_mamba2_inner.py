"""A Mamba-2 layer from its input projection on, as one node of autograd that keeps little for its backward pass.

Activations are (batch, length, channels). The projection's channels are [z0, x0] of a gated MLP, which is usually
absent, then z, [x, B, C] and dt.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.frameworks import Rule
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops import ssd
from seqfuse.ops.causal_conv1d import SILU, causal_conv1d_backward, causal_conv1d_forward
from seqfuse.ops.norm import rms_norm

# initial_state, cu_seqlens, seq_idx. Each may be None.
Sequences = tuple[Tensor | None, Tensor | None, Tensor | None]


class Sizes(NamedTuple):
    mlp: int
    heads: int
    head_size: int
    groups: int
    state: int

    @property
    def conv_channels(self) -> int:
        return self.heads * self.head_size + 2 * self.groups * self.state

    @property
    def parts(self) -> tuple[int, int, int, int]:
        """The channels of the MLP's inputs, of z, of [x, B, C] and of dt."""
        return 2 * self.mlp, self.heads * self.head_size, self.conv_channels, self.heads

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
    weights = weights._replace(
        out_proj=None if weights.out_proj is None else weights.out_proj.to(projected.dtype),
        out_bias=None if weights.out_bias is None else weights.out_bias.to(projected.dtype),
    )
    if FRAMEWORK.needs_grad(projected, sequences[0], *weights):
        results: Any = FRAMEWORK.apply(_Mamba2Inner, (options, with_final_state), projected, *sequences, *weights)
        return results  # type: ignore[no-any-return]
    return _forward(projected, weights, options, sequences, with_final_state, False)[:2]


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


def _forward(
    projected: Tensor, weights: Weights, options: Options, sequences: Sequences, keep: bool, with_checkpoints: bool
) -> tuple[Tensor, Any, Tensor, Any]:
    """Returns the output, the final state, the scan's output and its checkpoints."""
    mlp, z, xBC, dt = projected.split(options.sizes.parts, dim=-1)
    convolved, _ = causal_conv1d_forward(FRAMEWORK, _conv_inputs(xBC, weights, sequences), options.activation)
    inputs = _scan_inputs(convolved.mT, z, dt, weights, options, sequences)
    y, final_state, checkpoints = ssd.ssd_forward(FRAMEWORK, inputs, _scan_options(options), keep, with_checkpoints)
    del convolved, inputs
    out = finish(y, z, mlp, weights.norm, options)
    if weights.out_proj is not None:
        out = functional.linear(out, weights.out_proj, weights.out_bias)
    return out, final_state, y, checkpoints


class _Mamba2Inner(Rule):
    """Keeps the projection and the scan's output and checkpoints. The convolution's output and the norm's are made
    again in the backward pass."""

    name = "mamba2_inner"

    @staticmethod
    def forward(ctx: Any, call: tuple[Options, bool], projected: Tensor, *others: Any) -> tuple[Tensor, Any]:
        ctx.options, keep = call
        out, final_state, y, checkpoints = _forward(projected, Weights(*others[3:]), call[0], others[:3], keep, True)
        ctx.save_for_backward(projected, y, checkpoints, *others)
        return out, final_state

    @staticmethod
    def backward(ctx: Any, saved: tuple[Any, ...], dout: Tensor | None, dfinal_state: Tensor | None) -> tuple[Any, ...]:
        with torch.autocast(saved[0].device.type, enabled=False):
            return None, *_backward(ctx.options, dout, dfinal_state, *saved)


def _backward(
    options: Options,
    dout: Tensor | None,
    dfinal_state: Tensor | None,
    projected: Tensor,
    y: Tensor,
    checkpoints: Tensor,
    *others: Any,
) -> tuple[Any, ...]:
    sequences, weights = others[:3], Weights(*others[3:])
    dprojected = FRAMEWORK.empty(projected, projected.shape)
    mlp, z, xBC, dt = projected.split(options.sizes.parts, dim=-1)
    dmlp, dz, dxBC, ddt = dprojected.split(options.sizes.parts, dim=-1)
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
