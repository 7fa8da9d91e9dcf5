"""Mamba-2's scan, beside mamba_ssm's and transformers' chunked fallback."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu
from seqfuse.reference.ssd import ssd as reference


def _inputs(case: Case) -> tuple[Tensor, ...]:
    tokens, heads = (case["batch"], case["seq"]), case["heads"]
    x, dt = case.randn(*tokens, heads, case["dim"]), case.randn(*tokens, heads)
    B, C = (case.randn(*tokens, case["groups"], case["state"]) for _ in range(2))
    D, bias = (case.randn(heads, dtype=torch.float32) - shift for shift in (0, 4))
    return x, dt, -8 * torch.rand(heads, device=case.device), B, C, D, bias


def _with_keywords(function: Callable[..., Tensor], inputs: tuple[Tensor, ...], **others: int) -> Run:
    return functools.partial(function, *inputs[:5], D=inputs[5], dt_bias=inputs[6], dt_softplus=True, **others)


def _mamba_ssm(case: Case, *inputs: Tensor) -> Run:
    require_gpu(case)
    module = import_peer("mamba_ssm.ops.triton.ssd_combined")
    return _with_keywords(module.mamba_chunk_scan_combined, inputs, chunk_size=256)


def _transformers(case: Case, *inputs: Tensor) -> Run:
    if case.device != "cpu":
        raise ImportError("a peer for the CPU")
    fallback = getattr(import_peer("transformers.models.mamba2.modeling_mamba2"), "mamba2_chunk_scan", None)
    if fallback is None:
        raise NotImplementedError("this release has no separate fallback function")
    # Unwrapped, or it would hand the call to whatever is installed as mamba_ssm. Its memory grows with the chunk.
    return _with_keywords(inspect.unwrap(fallback), inputs, chunk_size=64)


OPERATOR = Operator(
    shape={"batch": 1, "seq": 1024, "heads": 16, "dim": 64, "state": 128, "groups": 1},
    inputs=_inputs,
    ours=lambda case, *inputs: _with_keywords(seqfuse.ssd, inputs),
    reference=lambda case, *inputs: _with_keywords(reference, inputs),
    peers={"mamba-ssm": _mamba_ssm, "transformers": _transformers},
    bound="bytes",
)
