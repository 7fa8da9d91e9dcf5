"""A Mamba layer from its input projection on, as one node of autograd that keeps little for its backward pass.

Activations are (batch, channels, length), and in memory either channel-last or (channels, batch, length). In both, the
tokens of the whole batch form one axis, so a projection is a single matrix product whose result is laid out the same.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.frameworks import Arrays, Framework, Operator
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.nn._recompute import recomputed
from seqfuse.ops.causal_conv1d import SILU, causal_conv1d, causal_conv1d_backward, causal_conv1d_forward
from seqfuse.ops.norm import rms_norm
from seqfuse.ops.selective_scan import differentiable_scan, selective_scan_backward, selective_scan_forward


class Selection(NamedTuple):
    """The weights that make delta, B and C out of x_proj's result."""

    delta_proj: Tensor  # (channels, rank)
    B: Tensor | None = None  # given in place of a part of x_proj's result
    C: Tensor | None = None
    B_bias: Tensor | None = None
    C_bias: Tensor | None = None
    B_norm: Tensor | None = None  # the weight of an RMS norm
    C_norm: Tensor | None = None
    delta_norm: Tensor | None = None


class Weights(NamedTuple):
    conv: Tensor  # (channels, width)
    conv_bias: Tensor | None
    x_proj: Tensor  # (rank + 2 * state, channels)
    A: Tensor
    D: Tensor | None
    delta_bias: Tensor | None
    out_proj: Tensor  # (features, channels)
    out_bias: Tensor | None


class Options(NamedTuple):
    delta_softplus: bool = True
    norm_eps: float = 1e-6
    recompute: bool = True


def mamba_inner(xz: Tensor, weights: Weights, selection: Selection, options: Options) -> Tensor:
    """From (batch, 2 * channels, length) to (batch, length, features). The projections are in xz's dtype, or in that of
    autocast."""
    (xz,) = FRAMEWORK.autocast(xz)
    conv, conv_bias, x_proj, A, D, delta_bias, out_proj, out_bias = weights
    out_bias = None if out_bias is None else out_bias.to(xz.dtype)
    weights = Weights(conv, conv_bias, x_proj.to(xz.dtype), A, D, delta_bias, out_proj.to(xz.dtype), out_bias)
    delta_proj, *others = selection
    selection = Selection(delta_proj.to(xz.dtype), *others)
    if options.recompute and not FRAMEWORK.is_traced(xz) and FRAMEWORK.needs_grad(xz, *weights, *selection):
        out: Tensor = FRAMEWORK.run(_MambaInner, (xz, *weights, *selection), options)[0]
        return out

    def convolve_and_select(x: Tensor) -> Any:
        u = causal_conv1d(x, weights.conv, weights.conv_bias, activation="silu")
        return u, _select(project(weights.x_proj, u), weights.A, selection, options)

    x, z = xz.chunk(2, dim=1)
    u, selected = recomputed(options.recompute, convolve_and_select, x)
    y = differentiable_scan(FRAMEWORK, _scan_inputs(u, z, selected, weights), (options.delta_softplus, False), False)
    return _project_out(y, weights)


def project(weight: Tensor, x: Tensor, channel_last: bool | None = None) -> Tensor:
    """weight @ x for each token, by default in x's layout."""
    batch, _, length = x.shape
    if _is_channel_last(x) if channel_last is None else channel_last:
        return (_tokens(x) @ weight.T).view(batch, length, weight.shape[0]).transpose(1, 2)
    return (weight @ _tokens(x).T).view(weight.shape[0], batch, length).transpose(0, 1)


def _is_channel_last(x: Tensor) -> bool:
    return x.stride(1) == 1


def _tokens(x: Tensor) -> Tensor:
    """(batch * length, channels). It is a view for both layouts."""
    return x.transpose(1, 2).flatten(0, 1)


def _project_out(y: Tensor, weights: Weights) -> Tensor:
    out = functional.linear(_tokens(y), weights.out_proj, weights.out_bias)
    return out.view(y.shape[0], y.shape[2], weights.out_proj.shape[0])


def _select(projected: Tensor, A: Tensor, selection: Selection, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (delta, B, C)."""

    def normalised(values: Tensor, weight: Any) -> Tensor:
        if weight is None:
            return values
        result: Tensor = rms_norm(values.transpose(1, 2).contiguous(), weight, eps=options.norm_eps)
        return result.transpose(1, 2) if _is_channel_last(values) else result.transpose(1, 2).contiguous()

    def coupling(given: Any, bias: Any, norm: Any) -> Any:
        if given is not None:
            return given if given.ndim == 2 else given.to(projected.dtype)
        values = next(parts)
        values = normalised(values if bias is None else values + bias.to(values.dtype)[:, None], norm)
        return values.unflatten(1, (-1, 2)).transpose(2, 3).flatten(2) if A.is_complex() else values

    size = A.shape[1] * (2 if A.is_complex() else 1)
    sizes = [size for given in (selection.B, selection.C) if given is None]
    parts = iter(projected.split([selection.delta_proj.shape[1], *sizes], dim=1))
    delta = normalised(project(selection.delta_proj, next(parts)), selection.delta_norm)
    B = coupling(selection.B, selection.B_bias, selection.B_norm)
    return delta, B, coupling(selection.C, selection.C_bias, selection.C_norm)


def _scan_inputs(u: Tensor, z: Tensor, selected: tuple[Tensor, ...], weights: Weights) -> tuple[Any, ...]:
    delta, B, C = selected
    return u, delta, weights.A, B, C, weights.D, z, weights.delta_bias, None, None


def _conv_inputs(x: Tensor, weights: Weights) -> tuple[Any, ...]:
    return x, weights.conv, weights.conv_bias, None, None, None


def _unpack(tensors: tuple[Any, ...]) -> tuple[Weights, Selection]:
    count = len(Weights._fields)
    return Weights(*tensors[:count]), Selection(*tensors[count:])


class _MambaInner(Operator):
    """Keeps xz, x_proj's narrow result and the scan's checkpoints. The convolution's output, delta and the scan's
    output, each half the size of xz, are made again in the backward pass."""

    name = "mamba_inner"
    kept = 2

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Options, training: bool) -> Arrays:
        weights, selection = _unpack(arrays[1:])
        x, z = arrays[0].chunk(2, dim=1)
        u, _ = causal_conv1d_forward(framework, _conv_inputs(x, weights), SILU)
        projected = project(weights.x_proj, u)
        inputs = _scan_inputs(u, z, _select(projected, weights.A, selection, options), weights)
        scan_options = (options.delta_softplus, False)
        y, _, checkpoints = selective_scan_forward(framework, inputs, scan_options, with_checkpoints=True)
        out = _project_out(y, weights).detach()  # autograd lets nobody write to a view that a node returns
        return out, projected, checkpoints

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: Options, wanted: Any) -> Arrays:
        if gradients[0] is None:
            return ()
        xz, *parameters, projected, checkpoints = saved
        with torch.autocast(xz.device.type, enabled=False):
            return _backward(options, gradients[0].transpose(1, 2), xz, projected, checkpoints, *parameters)


def _backward(
    options: Options, dout: Tensor, xz: Tensor, projected: Tensor, checkpoints: Tensor, *parameters: Any
) -> tuple[Any, ...]:
    weights, selection = _unpack(parameters)
    dxz = torch.empty_like(xz)
    (x, z), (dx, dz) = xz.chunk(2, dim=1), dxz.chunk(2, dim=1)
    u, _ = causal_conv1d_forward(FRAMEWORK, _conv_inputs(x, weights), SILU)

    # The selection has many options and little work, so autograd differentiates it.
    with torch.enable_grad():
        projected = projected.detach().requires_grad_()
        leaves: list[Any] = [None if each is None else each.detach().requires_grad_() for each in selection]
        selected = _select(projected, weights.A, Selection(*leaves), options)

    dy = project(weights.out_proj.T, dout, _is_channel_last(u))
    y, du = torch.empty_like(dy), torch.empty_like(dy)
    inputs = _scan_inputs(u, z, selected, weights)
    _, ddelta, dA, dB, dC, dD, _, ddelta_bias, _ = selective_scan_backward(
        FRAMEWORK, inputs, checkpoints, dy, None, (options.delta_softplus, False), du=du, dz=dz, out=y
    )
    dout_proj = _tokens(dout).T @ _tokens(y)
    del dy, y, inputs

    given = [each for each in leaves if each is not None]
    dprojected, *dgiven = torch.autograd.grad(selected, [projected, *given], (ddelta, dB, dC))
    del selected, ddelta
    dx_proj = _tokens(dprojected).T @ _tokens(u)
    _tokens(du).addmm_(_tokens(dprojected), weights.x_proj)
    _, dconv, dconv_bias, _ = causal_conv1d_backward(FRAMEWORK, _conv_inputs(x, weights), SILU, du, dx=dx)

    dout_bias = None if weights.out_bias is None else dout.sum((0, 2))
    dweights = Weights(dconv, dconv_bias, dx_proj, dA, dD, ddelta_bias, dout_proj, dout_bias)
    return dxz, *dweights, *(None if each is None else dgiven.pop(0) for each in leaves)
