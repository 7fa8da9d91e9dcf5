"""A few queries over a full cache, beside PyTorch's back ends and FlashAttention 2 and 3.

With `page_size`, seqfuse and FlashAttention read shuffled pages of that many tokens.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu
from seqfuse.cli.bench.operators._sdpa import sdpa_with
from seqfuse.reference.attention import attention as reference


def _inputs(case: Case) -> tuple[Tensor, ...]:
    like_k = (case["batch"], case["seq"], case["kv_heads"], case["dim"])
    return (
        case.randn(case["batch"], case["queries"], case["heads"], case["dim"]),
        case.randn(*like_k),
        case.randn(*like_k),
    )


def _cache(case: Case, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns (k_cache, v_cache, lengths, page table)."""
    lengths = torch.full((case["batch"],), case["seq"], dtype=torch.int32, device=k.device)
    if not (size := case["page_size"]):
        return k, v, lengths, None
    padded = [torch.nn.functional.pad(each, (0, 0, 0, 0, 0, -case["seq"] % size)) for each in (k, v)]
    k, v = (each.reshape(-1, size, *each.shape[2:]) for each in padded)
    order = torch.randperm(len(k), device=k.device)
    return k[order], v[order], lengths, order.argsort().int().view(case["batch"], -1)


def _ours(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Run:
    k, v, lengths, pages = _cache(case, k, v)
    return functools.partial(seqfuse.attention_with_cache, q, k, v, cache_lengths=lengths, page_table=pages)


def _flash_attn(module: str, table: str, case: Case, q: Tensor, k: Tensor, v: Tensor) -> Run:
    require_gpu(case)
    function = import_peer(module).flash_attn_with_kvcache
    if table == "block_table" and (case["page_size"] or 0) % 256:
        raise NotImplementedError("its pages are multiples of 256 tokens")
    k, v, lengths, pages = _cache(case, k, v)
    options: dict[str, Any] = {"cache_seqlens": lengths, table: pages}
    return functools.partial(function, q, k, v, **options)


def _sdpa(backend: SDPBackend, case: Case, *inputs: Tensor) -> Run:
    return functools.partial(sdpa_with(backend, case), *inputs)


OPERATOR = Operator(
    shape={"batch": 4, "seq": 2048, "queries": 1, "heads": 32, "kv_heads": 8, "dim": 128, "page_size": None},
    inputs=_inputs,
    ours=_ours,
    reference=lambda case, *inputs: functools.partial(reference, *inputs),
    peers={
        "flash-attn-3": functools.partial(_flash_attn, "flash_attn_interface", "page_table"),
        "flash-attn-2": functools.partial(_flash_attn, "flash_attn", "block_table"),
        "torch-cudnn": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "torch-flash": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    },
    bound="bytes",
    step=True,
)
