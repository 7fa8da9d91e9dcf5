"""The Mamba layer as the paper draws it, over the other references."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.nn._mamba_inner import Options, Selection, Weights
from seqfuse.reference.causal_conv1d import causal_conv1d
from seqfuse.reference.norm import rms_norm
from seqfuse.reference.selective_scan import selective_scan


def mamba(hidden_states: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
    """What seqfuse.nn.Mamba computes, from its state_dict."""
    wide = torch.promote_types(hidden_states.dtype, torch.float32)
    weights = Weights(
        conv=parameters["conv1d.weight"][:, 0],
        conv_bias=parameters.get("conv1d.bias"),
        x_proj=parameters["x_proj.weight"],
        A=-parameters["A_log"].to(wide).exp(),
        D=parameters["D"].to(wide),
        delta_bias=parameters["dt_proj.bias"],
        out_proj=parameters["out_proj.weight"],
        out_bias=parameters.get("out_proj.bias"),
    )
    xz = functional.linear(hidden_states, parameters["in_proj.weight"], parameters.get("in_proj.bias"))
    return mamba_inner(xz.transpose(1, 2), weights, Selection(parameters["dt_proj.weight"]), Options())


def mamba_inner(xz: Tensor, weights: Weights, selection: Selection, options: Options) -> Tensor:
    """The layer after its input projection. The projections are in xz's dtype."""

    def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(tokens, weight.to(xz.dtype), None if bias is None else bias.to(xz.dtype))

    def normalised(tokens: Tensor, weight: Tensor | None) -> Tensor:
        result: Tensor = tokens if weight is None else rms_norm(tokens, weight, eps=options.norm_eps)
        return result

    def coupling(values: Tensor, bias: Tensor | None, norm: Tensor | None) -> Tensor:
        values = normalised(values if bias is None else values + bias.to(values.dtype), norm)
        if weights.A.is_complex():  # real and imaginary parts move from the state's axis to the length's
            pairs: Tensor = torch.unflatten(values, 2, (-1, 2))
            return pairs.transpose(1, 2).flatten(2)
        return values.transpose(1, 2)

    x, z = xz.chunk(2, dim=1)
    u = causal_conv1d(x, weights.conv, weights.conv_bias, activation="silu").to(xz.dtype)
    projected = linear(u.transpose(1, 2), weights.x_proj)
    rank = selection.delta_proj.shape[1]
    size = weights.A.shape[1] * (2 if weights.A.is_complex() else 1)
    delta = normalised(linear(projected[..., :rank], selection.delta_proj), selection.delta_norm)
    B, C = selection.B, selection.C
    if B is None:
        B = coupling(projected[..., rank : rank + size], selection.B_bias, selection.B_norm)
    if C is None:
        C = coupling(projected[..., -size:], selection.C_bias, selection.C_norm)
    y = selective_scan(
        u,
        delta.transpose(1, 2),
        weights.A,
        B,
        C,
        D=weights.D,
        z=z,
        delta_bias=weights.delta_bias,
        delta_softplus=options.delta_softplus,
    )
    return linear(y.transpose(1, 2), weights.out_proj, weights.out_bias)
