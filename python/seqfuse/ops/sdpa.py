"""PyTorch's scaled_dot_product_attention on seqfuse's kernels. Importing this file does not import torch."""

import contextlib
import math
import sys
import threading
from collections.abc import Iterator
from typing import Any

from seqfuse.frameworks import Array, Arrays, framework_of
from seqfuse.frameworks.base import wrong_type
from seqfuse.ops._head_padding import attention_for
from seqfuse.ops.attention import is_tensor


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """torch.nn.functional.scaled_dot_product_attention, for float32, bfloat16 and float16 tensors.

    Args:
        query: (..., queries, head_size). The leading axes of the three tensors broadcast.
        key: (..., keys, head_size).
        value: (..., keys, value_size).
        attn_mask: broadcasts to (..., queries, keys). A bool tensor is true where a key is seen, and a floating one is
            added to the scores. It may also be a torch.nn.attention.bias.CausalBias.
        dropout_p: the share of probabilities that are set to zero.
        is_causal: query i sees the keys j <= i.
        scale: head_size ** -0.5 by default.
        enable_gqa: axis -3 holds heads, of which key and value may have a divisor of query's number.

    Returns:
        (..., queries, value_size). A query that sees no key gives zeros.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not is_tensor(tensor):
            raise wrong_type(tensor, name, "a torch.Tensor")
        framework = framework_of(tensor, name)
        if tensor.ndim < 2:
            raise ValueError(f"{name}: got shape {tuple(tensor.shape)}, expected (..., length, size)")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p: got {dropout_p}, expected 0 to 1")
    if scale is not None and scale < 0:
        query, scale = -query, -scale

    leading = None
    is_plain = query.ndim == key.ndim == value.ndim == 4 and key.shape[:2] == value.shape[:2]
    if not (is_plain and key.shape[0] == query.shape[0] and (enable_gqa or key.shape[1] == query.shape[1])):
        leading, (query, key, value) = _as_heads_of_one_batch(query, key, value, enable_gqa)

    mask = bias = None
    top_left = is_causal
    if attn_mask is not None and _is_causal_bias(attn_mask):
        is_causal, top_left = True, _is_top_left(attn_mask, is_causal, query.shape[2], key.shape[2])
    elif attn_mask is not None:
        given = _over_scores(attn_mask, query.shape[:2] if leading is None else leading, query.shape[2], key.shape[2])
        if given.is_floating_point():
            bias = given if given.element_size() == 4 else framework.autocast(given)[0]
        else:
            mask = given

    out = attention_for(query, value)(
        query,
        key,
        value,
        causal=is_causal,
        scale=scale,
        layout="bhsd",
        return_lse=False,
        top_left=top_left,
        mask=mask,
        bias=bias,
        dropout=dropout_p if dropout_p < 1 else 0.0,
    )
    if dropout_p == 1:
        out = out * 0
    return out if leading is None else out.reshape(*leading, *out.shape[2:])


def _as_heads_of_one_batch(query: Array, key: Array, value: Array, grouped: bool) -> tuple[list[int], Arrays]:
    """Returns the output's leading axes, and the tensors as (batch, heads, length, size)."""
    rank = max(query.ndim, key.ndim, value.ndim)
    tensors = [_with_rank(each, max(rank, 3)) for each in (query, key, value)]
    leading = list(tensors[0].shape[:-2])
    for name, given, tensor in (("key", key, tensors[1]), ("value", value, tensors[2])):
        for axis, size in enumerate(tensor.shape[:-2]):
            is_group = grouped and axis == len(leading) - 1 and size > 0 and leading[axis] % size == 0
            if leading[axis] == 1:
                leading[axis] = size
            elif size != 1 and size != leading[axis] and not is_group:
                hint = "" if grouped or axis < len(leading) - 1 else "; fewer heads need enable_gqa=True"
                raise ValueError(
                    f"{name}: got shape {tuple(given.shape)}, expected leading axes that broadcast with "
                    f"{tuple(leading)}{hint}"
                )

    *batch, heads = leading
    key_heads, value_heads = tensors[1].shape[-3], tensors[2].shape[-3]
    kv_heads = key_heads if value_heads in (1, key_heads) else value_heads if key_heads == 1 else heads
    flat = []
    for tensor, count in zip(tensors, (heads, kv_heads, kv_heads), strict=True):
        if tensor.shape[-3] not in (1, count):
            tensor = tensor.repeat_interleave(count // tensor.shape[-3], dim=-3)
        tail = (count, *tensor.shape[-2:])
        flat.append(tensor.expand(*batch, *tail).reshape(math.prod(batch), *tail))
    return leading if rank > 2 else [], tuple(flat)


def _over_scores(mask: Array, leading: Any, queries: int, keys: int) -> Array:
    """The mask as (batch, heads, queries, keys), with 1 for the axes along which it is broadcast."""
    if not is_tensor(mask):
        raise wrong_type(mask, "attn_mask", "a torch.Tensor")
    scores = (*leading, queries, keys)
    fits = mask.ndim <= len(scores)
    for axis in range(-mask.ndim, 0):
        fits = fits and (mask.shape[axis] == 1 or mask.shape[axis] == scores[axis])
    if not fits:
        raise ValueError(f"attn_mask: got shape {tuple(mask.shape)}, expected one that broadcasts to {scores}")
    if len(scores) <= 4:
        return _with_rank(mask, 4)
    mask = _with_rank(mask, len(scores))
    if math.prod(mask.shape[:-3]) != 1:
        mask = mask.expand(*scores[:-3], *mask.shape[-3:])
    return mask.flatten(0, -4)


def _with_rank(tensor: Array, rank: int) -> Array:
    return tensor[(None,) * (rank - tensor.ndim)] if tensor.ndim < rank else tensor


def _is_causal_bias(mask: Array) -> bool:
    module = sys.modules.get("torch.nn.attention.bias")  # which is slow to import
    return module is not None and isinstance(mask, module.CausalBias)


def _is_top_left(bias: Any, is_causal: bool, queries: int, keys: int) -> bool:
    if is_causal:
        raise ValueError("is_causal: got True with a CausalBias, expected one of them")
    # Torch never reads the lengths of a bias that it can express by is_causal.
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return True
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(f"attn_mask: got lengths {(bias.seq_len_q, bias.seq_len_kv)}, expected {(queries, keys)}")
    return False


class _Routing:
    """The changes to torch that are in force while any route_sdpa block is open."""

    lock = threading.Lock()
    blocks = 0
    undo = contextlib.ExitStack()


@contextlib.contextmanager
def route_sdpa() -> Iterator[None]:
    """Makes torch's scaled_dot_product_attention run seqfuse's on CPU and CUDA tensors, in all threads.

    That holds under whatever name it is called, and inside nn.MultiheadAttention and nn.Transformer. A call that
    seqfuse cannot take raises.
    """
    with _Routing.lock:
        if _Routing.blocks == 0:
            _Routing.undo = _reroute()
        _Routing.blocks += 1
    try:
        yield
    finally:
        with _Routing.lock:
            _Routing.blocks -= 1
            if _Routing.blocks == 0:
                _Routing.undo.close()


def _reroute() -> contextlib.ExitStack:
    import torch
    from torch._functorch import config
    from torch.nn.attention import sdpa_kernel

    with contextlib.ExitStack() as undo:
        # The dispatcher sees every call, and prefers a device's own kernel to torch's composite one.
        library = torch.library.Library("aten", "IMPL")
        forget = torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear  # which compilers consult
        forget()
        undo.callback(forget)
        undo.callback(library._destroy)
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutogradNestedTensor"):
            library.impl("scaled_dot_product_attention", scaled_dot_product_attention, key)

        # Three ways around it: calls of a back end by name, the modules' fused inference, and graphs cached on disk.
        undo.enter_context(sdpa_kernel([]))
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if hasattr(config, "enable_autograd_cache"):  # torch 2.4 has no such cache
            undo.enter_context(config.patch(enable_autograd_cache=False))
        return undo.pop_all()
