"""One decode step of the selective scan, beside mamba_ssm's and plain PyTorch's."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu
from seqfuse.reference.selective_state_update import selective_state_update as reference


def _inputs(case: Case) -> tuple[Tensor, ...]:
    """With `heads`, the Mamba-2 form: the channels are split among them, and each shares delta, A, D and the bias."""
    batch, size, heads = case["batch"], case["state"], case["heads"]
    if heads and case["channels"] % heads:
        raise NotImplementedError(f"heads: got {heads}, expected a divisor of the {case['channels']} channels")
    channels = (heads, case["channels"] // heads) if heads else (case["channels"],)
    distinct = (heads, 1) if heads else channels
    state = case.randn(batch, *channels, size, dtype=torch.float32)
    A = (-size * torch.rand(*distinct, 1 if heads else size, device=case.device)).expand(*channels, size)
    D, bias = ((case.randn(*distinct, dtype=torch.float32) - shift).expand(channels) for shift in (0, 4))
    u, z, delta = case.randn(batch, *channels), case.randn(batch, *channels), case.randn(batch, *distinct)
    B, C = (case.randn(batch, 1, size) if heads else case.randn(batch, size) for _ in range(2))
    return state, u, delta.expand_as(u), A, B, C, D, z, bias


def _with_our_names(function: Callable[..., Tensor], case: Case, *inputs: Tensor) -> Run:
    *positional, D, z, bias = inputs
    return functools.partial(function, *positional, D=D, z=z, delta_bias=bias, delta_softplus=True)


def _mamba_ssm(case: Case, *inputs: Tensor) -> Run:
    require_gpu(case)
    module = import_peer("mamba_ssm.ops.triton.selective_state_update")
    return functools.partial(module.selective_state_update, *inputs, True)


OPERATOR = Operator(
    shape={"batch": 8, "channels": 5120, "state": 16, "heads": None},
    inputs=_inputs,
    ours=functools.partial(_with_our_names, seqfuse.selective_state_update),
    reference=functools.partial(_with_our_names, reference),
    peers={"mamba-ssm": _mamba_ssm, "torch-unfused": functools.partial(_with_our_names, reference)},
    bound="bytes",
    step=True,
)
