"""Rotary position embedding of whole heads, beside FlashAttention's and plain PyTorch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu
from seqfuse.reference.rotary import rotary as reference


def _call(function: Callable[..., Tensor], case: Case, x: Tensor) -> Run:
    frequencies = 10000.0 ** -torch.linspace(0, 1, case["dim"] // 2, device=x.device)
    angles = torch.arange(case["seq"], device=x.device)[:, None] * frequencies
    cos, sin = (each.to(getattr(torch, case.dtype)).to(x.dtype) for each in (angles.cos(), angles.sin()))
    return functools.partial(function, x, cos, sin, interleaved=case["interleaved"])


def _flash_attn(case: Case, x: Tensor) -> Run:
    require_gpu(case)
    return _call(import_peer("flash_attn.layers.rotary").apply_rotary_emb, case, x)


OPERATOR = Operator(
    shape={"batch": 1, "seq": 2048, "heads": 32, "dim": 128, "interleaved": False},
    inputs=lambda case: (case.randn(case["batch"], case["seq"], case["heads"], case["dim"]),),
    ours=functools.partial(_call, seqfuse.rotary),
    reference=functools.partial(_call, reference),
    peers={"flash-attn-2": _flash_attn, "torch-unfused": functools.partial(_call, reference)},
    bound="bytes",
)
