"""The fused norm, beside mamba_ssm's and PyTorch's own with the sum and the gate as separate steps."""

import functools
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu
from seqfuse.reference import norm as reference

_EPS = 1e-5


def _inputs(case: Case) -> tuple[Tensor, ...]:
    """x, the weight, and then a float32 residual, a gate, or both, if the case has them."""
    shape = case["rows"], case["features"]
    residual = [case.randn(*shape, dtype=torch.float32)] if case["residual"] else []
    gate = [case.randn(*shape)] if case["gate"] else []
    return case.randn(*shape), case.randn(case["features"]), *residual, *gate


def _residual_and_gate(case: Case, rest: tuple[Tensor, ...]) -> tuple[Tensor | None, Tensor | None]:
    return rest[0] if case["residual"] else None, rest[-1] if case["gate"] else None


def _call(module: ModuleType, case: Case, x: Tensor, weight: Tensor, *rest: Tensor) -> Run:
    residual, gate = _residual_and_gate(case, rest)
    norm = module.layer_norm if case["centred"] else module.rms_norm
    return lambda: norm(x, weight, eps=_EPS, residual=residual, gate=gate, return_sum=True)[0]


def _torch(case: Case, x: Tensor, weight: Tensor, *rest: Tensor) -> Run:
    residual, gate = _residual_and_gate(case, rest)
    norm = functional.layer_norm if case["centred"] else functional.rms_norm

    def run() -> Tensor:
        out = norm(x if residual is None else (x + residual).to(x.dtype), weight.shape, weight, eps=_EPS)
        return out if gate is None else out * functional.silu(gate)

    return run


def _mamba_ssm(case: Case, x: Tensor, weight: Tensor, *rest: Tensor) -> Run:
    require_gpu(case)
    residual, gate = _residual_and_gate(case, rest)
    options = {"eps": _EPS, "is_rms_norm": not case["centred"]}
    if gate is None:
        norm = import_peer("mamba_ssm.ops.triton.layer_norm").layer_norm_fn
        return lambda: norm(x, weight, None, residual, prenorm=True, **options)[0]
    norm = import_peer("mamba_ssm.ops.triton.layernorm_gated").layernorm_fn
    if residual is not None:
        raise NotImplementedError("it has no norm with both a residual and a gate")
    return functools.partial(norm, x, weight, None, gate, **options)


OPERATOR = Operator(
    shape={"rows": 4096, "features": 2048, "centred": False, "residual": False, "gate": False},
    inputs=_inputs,
    ours=functools.partial(_call, seqfuse),
    reference=functools.partial(_call, reference),
    peers={"mamba-ssm": _mamba_ssm, "torch": _torch},
    bound="bytes",
)
