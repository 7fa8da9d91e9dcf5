"""Attention over packed sequences, beside FlashAttention's and one call for each sequence of PyTorch's back ends.

`lengths` lists the sequences' lengths. One number is their sum, and it is cut into four unequal parts.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu
from seqfuse.cli.bench.operators._sdpa import sdpa_with
from seqfuse.reference.attention import attention as reference


def _lengths(case: Case) -> list[int]:
    given = case["lengths"]
    if not isinstance(given, int):
        return list(given)
    parts = [given // 16, given // 2, given // 8]
    return [each for each in (*parts, given - sum(parts)) if each > 0]


def _inputs(case: Case) -> tuple[Tensor, ...]:
    boundaries = torch.tensor([0, *itertools.accumulate(_lengths(case))], dtype=torch.int32, device=case.device)
    heads = [case["heads"], *[case["kv_heads"] or case["heads"]] * 2]
    return *(case.randn(1, sum(_lengths(case)), count, case["dim"]) for count in heads), boundaries


def _ours(case: Case, q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor) -> Run:
    return lambda: seqfuse.attention(q, k, v, causal=case["causal"], cu_seqlens_q=boundaries, cu_seqlens_k=boundaries)


def _flash_attn(module: str, case: Case, q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor) -> Run:
    require_gpu(case)
    function, longest = import_peer(module).flash_attn_varlen_func, max(_lengths(case))
    arguments = (q.squeeze(0), k.squeeze(0), v.squeeze(0), boundaries, boundaries, longest, longest)
    return lambda: function(*arguments, causal=case["causal"])[None]


def _one_by_one(attend: Callable[..., Tensor], case: Case, *tensors: Tensor) -> Run:
    lengths = _lengths(case)
    return lambda: torch.cat(list(map(attend, *(each.split(lengths, dim=1) for each in tensors))), dim=1)


def _sdpa(backend: SDPBackend, case: Case, q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor) -> Run:
    return _one_by_one(functools.partial(sdpa_with(backend, case), is_causal=case["causal"]), case, q, k, v)


def _reference(case: Case, q: Tensor, k: Tensor, v: Tensor, boundaries: Tensor) -> Run:
    return _one_by_one(functools.partial(reference, causal=case["causal"]), case, q, k, v)


OPERATOR = Operator(
    shape={"lengths": 4096, "heads": 8, "kv_heads": None, "dim": 64, "causal": False},
    inputs=_inputs,
    ours=_ours,
    reference=_reference,
    peers={
        "flash-attn-3": functools.partial(_flash_attn, "flash_attn_interface"),
        "flash-attn-2": functools.partial(_flash_attn, "flash_attn"),
        "torch-cudnn": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "torch-flash": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    },
    bound="flops",
)
