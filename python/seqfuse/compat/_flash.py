"""What the FlashAttention 2 and 3 adapters share: their packed layouts, as seqfuse.attention's."""

from typing import Any

from seqfuse.compat._options import not_built
from seqfuse.frameworks import Array, Arrays
from seqfuse.frameworks.base import wrong_type
from seqfuse.ops._head_padding import attention_for, needs_padding
from seqfuse.ops.attention import is_tensor, stacked_attention


def attend_to_stack(stack: Array, q: Array, kv_heads: int, **options: Any) -> Arrays:
    """stacked_attention for any head size, where `stack` may also be (batch, length, 2 or 3, heads, head_size)."""
    has_parts = stack.ndim == 5
    if not needs_padding(stack) and not (has_parts and stack.stride(2) != kv_heads * stack.stride(3)):
        return stacked_attention(stack.flatten(2, 3) if has_parts else stack, q, kv_heads, **options)
    parts = stack.unbind(2) if has_parts else stack.split((stack.shape[2] - 2 * kv_heads, kv_heads, kv_heads), dim=2)
    q, k, v = parts[0] if q is None else q, parts[-2], parts[-1]
    return tuple(attention_for(q, v)(q, k, v, return_lse=True, **options))


def expect_axes(array: Array, name: str, *axes: str | int) -> None:
    """`array` has these axes. One that is given as a number has that size."""
    if not (is_tensor(array) or hasattr(array, "shape")):
        raise wrong_type(array, name, "a tensor")
    if len(array.shape) == len(axes):
        for index, axis in enumerate(axes):
            if not isinstance(axis, str) and array.shape[index] != axis:
                break
        else:
            return
    raise ValueError(f"{name}: got shape {tuple(array.shape)}, expected ({', '.join(map(str, axes))})")


def stacked_heads(qkv: Array, num_heads_q: int | None) -> tuple[int, int]:
    """The query and the key heads of (batch, length, 3, heads, size), or with num_heads_q of all on one axis."""
    if num_heads_q is None or len(getattr(qkv, "shape", ())) == 5:
        expect_axes(qkv, "qkv", "batch", "length", 3, "heads", "head_size")
        return qkv.shape[3], qkv.shape[3]
    expect_axes(qkv, "qkv", "batch", "length", "num_heads_q + 2 * kv_heads", "head_size")
    kv_heads = (qkv.shape[2] - num_heads_q) // 2
    if min(num_heads_q, kv_heads) < 1 or num_heads_q + 2 * kv_heads != qkv.shape[2]:
        raise ValueError(f"num_heads_q: got {num_heads_q}, expected qkv's {qkv.shape[2]} heads less 2 * kv_heads")
    return num_heads_q, kv_heads


def as_batch(array: Array, name: str, cu_seqlens: Array) -> Array:
    """Packed rows as a batch of 1. Without boundaries, `array` is a batch already."""
    if cu_seqlens is None:
        return array
    expect_axes(array, name, "total", "heads", "head_size")
    return array[None]


def refuse_fp8(q: Array, qv: Array, q_descale: Array, k_descale: Array, v_descale: Array) -> None:
    """Raises for FlashAttention 3's FP8 inputs and its qv."""
    if is_tensor(q) and q.element_size() == 1 and q.is_floating_point():
        raise NotImplementedError(f"q: got dtype {q.dtype}, expected 16 or 32 bits; seqfuse does not have FP8 yet")
    if qv is None and q_descale is None and k_descale is None and v_descale is None:
        return
    for name, tensor in (("qv", qv), ("q_descale", q_descale), ("k_descale", k_descale), ("v_descale", v_descale)):
        if tensor is not None:
            raise not_built(name, tensor, None)
