"""Dense attention beside PyTorch's back ends and FlashAttention 2 and 3."""

import functools
import os

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import seqfuse
from seqfuse.cli.bench.operators import Case, Operator, Run, import_peer, require_gpu
from seqfuse.reference.attention import attention as reference

_UNFUSED_SCORE_COPIES = 4  # of the score matrix, alive at once in the unfused backward pass


def _inputs(case: Case) -> tuple[Tensor, ...]:
    keys = (case["batch"], case["kv_seq"] or case["seq"], case["kv_heads"] or case["heads"], case["dim"])
    return case.randn(case["batch"], case["seq"], case["heads"], case["dim"]), case.randn(*keys), case.randn(*keys)


def _ours(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Run:
    if "window" in case.shape:
        raise NotImplementedError("sliding windows are not built yet")
    return functools.partial(seqfuse.attention, q, k, v, causal=case["causal"])


def _flash_attn(module: str, case: Case, q: Tensor, k: Tensor, v: Tensor) -> Run:
    require_gpu(case)
    return functools.partial(import_peer(module).flash_attn_func, q, k, v, causal=case["causal"])


def _sdpa(backend: SDPBackend, case: Case, q: Tensor, k: Tensor, v: Tensor) -> Run:
    if backend == SDPBackend.CUDNN_ATTENTION:
        require_gpu(case)
    if case["causal"] and q.shape[1] != k.shape[1]:
        raise NotImplementedError("its causal mask is aligned to the first key, not the last")
    options = {"is_causal": case["causal"]}
    if q.shape[2] != k.shape[2]:
        options["enable_gqa"] = True

    def run() -> Tensor:
        with sdpa_kernel(backend):
            heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)

    return run


def _unfused(case: Case, q: Tensor, k: Tensor, v: Tensor) -> Run:
    # 16-bit products are very slow on most CPUs, so there it widens, as PyTorch's math back end does.
    dtype = q.dtype if q.is_cuda else torch.float32
    needed = _UNFUSED_SCORE_COPIES * q[..., 0].numel() * k.shape[1] * dtype.itemsize
    total = torch.cuda.mem_get_info()[1] if q.is_cuda else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > total // 2:
        raise NotImplementedError(f"its scores need {needed / 2**30:.0f} GiB")
    return lambda: reference(q.to(dtype), k.to(dtype), v.to(dtype), causal=case["causal"]).to(q.dtype)


OPERATOR = Operator(
    shape={"batch": 1, "seq": 2048, "kv_seq": None, "heads": 8, "kv_heads": None, "dim": 64, "causal": False},
    inputs=_inputs,
    ours=_ours,
    reference=lambda case, q, k, v: functools.partial(reference, q, k, v, causal=case["causal"]),
    peers={
        "flash-attn-3": functools.partial(_flash_attn, "flash_attn_interface"),
        "flash-attn-2": functools.partial(_flash_attn, "flash_attn"),
        "torch-cudnn": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        "torch-flash": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
        "torch-unfused": _unfused,
    },
    bound="flops",
)
