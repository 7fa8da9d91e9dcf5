"""Attention over a batch, beside PyTorch's back ends and FlashAttention 2 and 3.

`window` is the number of earlier keys that a query sees, and of later ones unless it is causal. `bias` adds a dense one
with its gradient. `mask_block` is the side of the blocks of a block-diagonal boolean mask.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu, require_memory
from seqfuse.cli.bench.operators._sdpa import sdpa_with
from seqfuse.reference.attention import attention as reference

_UNFUSED_SCORE_COPIES = 4  # of the score matrix, alive at once in the unfused backward pass


def _inputs(case: Case) -> tuple[Tensor, ...]:
    batch, queries, keys = case["batch"], case["seq"], case["kv_seq"] or case["seq"]
    like_k = (batch, keys, case["kv_heads"] or case["heads"], case["dim"])
    inputs = case.randn(batch, queries, case["heads"], case["dim"]), case.randn(*like_k), case.randn(*like_k)
    return (*inputs, case.randn(batch, case["heads"], queries, keys)) if case["bias"] else inputs


def _positions(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Of the queries as a column, and of the keys as a row."""
    keys = k.shape[1]
    return torch.arange(keys - q.shape[1], keys, device=q.device)[:, None], torch.arange(keys, device=q.device)


def _options(case: Case, q: Tensor, k: Tensor, bias: Tensor | None) -> dict[str, Any]:
    options = {"causal": case["causal"], "window": case["window"], "bias": bias, "mask": None}
    if block := case["mask_block"]:
        p, j = _positions(q, k)
        options["mask"] = p // block == j // block
    return options


def _calling(function: Any, case: Case, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Run:
    return functools.partial(function, q, k, v, **_options(case, q, k, bias))


def _flash_attn(module: str, case: Case, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Run:
    require_gpu(case)
    function = import_peer(module).flash_attn_func
    if bias is not None or case["mask_block"]:
        raise NotImplementedError("it takes no mask or bias")
    return functools.partial(function, q, k, v, causal=case["causal"], window_size=(case["window"] or -1,) * 2)


def _sdpa(backend: SDPBackend, case: Case, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Run:
    """What is_causal cannot say goes into a dense mask."""
    attend = sdpa_with(backend, case)
    mask = _options(case, q, k, None)["mask"]
    if mask is None and bias is None and not case["window"] and not (case["causal"] and q.shape[1] != k.shape[1]):
        return functools.partial(attend, q, k, v, is_causal=case["causal"])
    p, j = _positions(q, k)
    for seen in ([j <= p] if case["causal"] else []) + ([(p - j).abs() <= case["window"]] if case["window"] else []):
        mask = seen if mask is None else mask & seen
    if bias is None or mask is None:
        return functools.partial(attend, q, k, v, attn_mask=mask if bias is None else bias)
    return lambda: attend(q, k, v, attn_mask=torch.where(mask, bias, -torch.inf))


def _unfused(case: Case, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Run:
    # 16-bit products are very slow on most CPUs, so there it widens, as PyTorch's math back end does.
    dtype = q.dtype if q.is_cuda else torch.float32
    require_memory(case, "scores", _UNFUSED_SCORE_COPIES * q[..., 0].numel() * k.shape[1] * dtype.itemsize)
    options = _options(case, q, k, bias)
    return lambda: reference(q.to(dtype), k.to(dtype), v.to(dtype), **options).to(q.dtype)


OPERATOR = Operator(
    shape={
        "batch": 1,
        "seq": 2048,
        "kv_seq": None,
        "heads": 8,
        "kv_heads": None,
        "dim": 64,
        "causal": False,
        "window": None,
        "bias": False,
        "mask_block": None,
    },
    inputs=_inputs,
    ours=functools.partial(_calling, seqfuse.attention),
    reference=functools.partial(_calling, reference),
    peers={
        "flash-attn-3": functools.partial(_flash_attn, "flash_attn_interface"),
        "flash-attn-2": functools.partial(_flash_attn, "flash_attn"),
        "torch-cudnn": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "torch-flash": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
        "torch-efficient": functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
        "torch-unfused": _unfused,
    },
    bound="flops",
)
