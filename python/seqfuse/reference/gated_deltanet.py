"""The Gated DeltaNet layer as the paper draws it, over the other references."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from seqfuse.reference.causal_conv1d import causal_conv1d
from seqfuse.reference.gated_delta_rule import gated_delta_rule
from seqfuse.reference.norm import rms_norm


def gated_deltanet(
    hidden_states: Tensor,
    parameters: Mapping[str, Tensor],
    *,
    head_dim: int,
    allow_neg_eigval: bool = False,
    norm_eps: float = 1e-5,
) -> Tensor:
    """What seqfuse.nn.GatedDeltaNet computes, from its state_dict."""

    def projected(name: str) -> Tensor:
        return functional.linear(hidden_states, parameters[f"{name}_proj.weight"])

    def heads(name: str, size: int) -> Tensor:
        x = projected(name)
        if f"{name}_conv1d.weight" in parameters:
            weight, bias = parameters[f"{name}_conv1d.weight"][:, 0], parameters.get(f"{name}_conv1d.bias")
            x = causal_conv1d(x.mT, weight, bias).mT
        return functional.silu(x).reshape(*x.shape[:2], x.shape[2] // size, size)

    norm = parameters["o_norm.weight"]
    mixed = gated_delta_rule(
        heads("q", head_dim),
        heads("k", head_dim),
        heads("v", len(norm)),
        projected("a"),
        projected("b"),
        normalize_qk=True,
        A_log=parameters["A_log"],
        dt_bias=parameters["dt_bias"],
        beta_activation="double_sigmoid" if allow_neg_eigval else "sigmoid",
    )
    gate = projected("g").view_as(mixed) if "g_proj.weight" in parameters else None
    return functional.linear(rms_norm(mixed, norm, eps=norm_eps, gate=gate).flatten(2), parameters["o_proj.weight"])
