"""The Mamba-2 layer as the paper draws it, over the other references."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.reference.causal_conv1d import causal_conv1d
from seqfuse.reference.norm import rms_norm
from seqfuse.reference.ssd import ssd


def mamba2(
    hidden_states: Tensor,
    parameters: Mapping[str, Tensor],
    *,
    headdim: int,
    ngroups: int = 1,
    norm_before_gate: bool = False,
    norm_eps: float = 1e-5,
    dt_limit: tuple[float, float] | None = None,
) -> Tensor:
    """What seqfuse.nn.Mamba2 computes, from its state_dict."""
    heads, conv, norm = len(parameters["A_log"]), parameters["conv1d.weight"][:, 0], parameters.get("norm.weight")
    d_ssm, D = heads * headdim, parameters["D"]
    d_mlp, d_state = parameters["out_proj.weight"].shape[1] - d_ssm, (len(conv) - d_ssm) // (2 * ngroups)

    projected = functional.linear(hidden_states, parameters["in_proj.weight"], parameters.get("in_proj.bias"))
    z0, x0, z, xBC, dt = projected.split([d_mlp, d_mlp, d_ssm, len(conv), heads], dim=2)
    xBC = causal_conv1d(xBC.mT, conv, parameters.get("conv1d.bias"), activation="silu").mT
    x, B, C = xBC.split([d_ssm, ngroups * d_state, ngroups * d_state], dim=2)
    y = ssd(
        x.unflatten(2, (heads, headdim)),
        dt,
        -parameters["A_log"].to(torch.promote_types(dt.dtype, torch.float32)).exp(),
        B.unflatten(2, (ngroups, d_state)),
        C.unflatten(2, (ngroups, d_state)),
        D=D if len(D) == heads else D.view(heads, headdim),
        dt_bias=parameters["dt_bias"],
        dt_softplus=True,
        dt_limit=dt_limit,
    ).flatten(2)
    if norm is None:
        y = y * functional.silu(z)
    else:
        y = rms_norm(y, norm, eps=norm_eps, group_size=d_ssm // ngroups, gate=z, gate_first=not norm_before_gate)
    y = torch.cat((functional.silu(z0) * x0, y), dim=2)
    return functional.linear(y, parameters["out_proj.weight"], parameters.get("out_proj.bias"))
