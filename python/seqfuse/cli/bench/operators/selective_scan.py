"""The gated selective scan, beside mamba_ssm and two loops over tokens: transformers' fallback and our reference."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu, require_memory
from seqfuse.reference.selective_scan import selective_scan as reference

_LOOP_STATE_COPIES = 10  # of every token's state, alive at once in a loop's backward pass


def _inputs(case: Case) -> tuple[Tensor, ...]:
    batch, channels, length, state = case["batch"], case["channels"], case["seq"], case["state"]

    def by_token(rows: int) -> Tensor:
        return case.randn(batch, length, rows).mT if case["channel_last"] else case.randn(batch, rows, length)

    A = -state * torch.rand(channels, state, device=case.device)
    D, bias = case.randn(channels, dtype=torch.float32), case.randn(channels, dtype=torch.float32) - 4
    return by_token(channels), by_token(channels), A, by_token(state), by_token(state), D, by_token(channels), bias


def _with_keywords(function: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Run:
    *first, D, z, bias = inputs
    return functools.partial(function, *first, D=D, z=z, delta_bias=bias, delta_softplus=True)


def _ours(case: Case, *inputs: Tensor) -> Run:
    return _with_keywords(seqfuse.selective_scan, inputs)


def _mamba_ssm(case: Case, *inputs: Tensor) -> Run:
    require_gpu(case)
    return _with_keywords(import_peer("mamba_ssm.ops.selective_scan_interface").selective_scan_fn, inputs)


def _transformers(case: Case, *inputs: Tensor) -> Run:
    # Unwrapped, or it would hand the call to whatever is installed as mamba_ssm.
    fallback = getattr(import_peer("transformers.models.mamba.modeling_mamba"), "mamba_selective_scan", None)
    if fallback is None:
        raise NotImplementedError("this release has no separate fallback function")
    if inputs[0].requires_grad:
        raise NotImplementedError("its backward pass takes time quadratic in the length")
    _require_room(case, inputs[0])
    return _with_keywords(inspect.unwrap(fallback), inputs)


def _torch_loop(case: Case, *inputs: Tensor) -> Run:
    _require_room(case, inputs[0])
    return _with_keywords(reference, inputs)


def _require_room(case: Case, u: Tensor) -> None:
    require_memory(case, "states", _LOOP_STATE_COPIES * u.numel() * case["state"] * torch.float32.itemsize)


OPERATOR = Operator(
    shape={"batch": 1, "channels": 1536, "seq": 512, "state": 16, "channel_last": False},
    inputs=_inputs,
    ours=_ours,
    reference=lambda case, *inputs: _with_keywords(reference, inputs),
    peers={"mamba-ssm": _mamba_ssm, "transformers": _transformers, "torch-loop": _torch_loop},
    unfused="torch-loop",
    bound="bytes",
)
