"""Exact attention. The library checks the arrays, so this file only allocates results and joins autograd."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

from seqfuse import _native
from seqfuse.frameworks import Array, Arrays, Framework, Operator, framework_of

_LAYOUTS = {"bshd": 0, "bhsd": 1}  # sf_attention_layout
_NO_WINDOW = (False, 0, 0)
_NO_TENSORS = (None,) * 12  # a call with q, k and v alone leaves the others out

# The operators' optional tensors and their options. Each starts with what both passes take, in the binding's order.
_TENSORS = (
    "Tensor? bias, Tensor? sinks, Tensor? mask, Tensor? alibi_slopes, Tensor? dropout_seed, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? query_lengths, Tensor? key_lengths, Tensor? key_starts"
)
_OPTIONS = (
    "int layout, bool causal, bool has_scale, float? scale, bool top_left, bool has_window, SymInt window_left, "
    "SymInt window_right, SymInt chunk, float softcap, float dropout, "
    "int splits, bool batch_invariant, bool deterministic, bool with_lse"
)
_SHARED_OPTIONS, _FORWARD_OPTIONS, _DETERMINISTIC, _WITH_LSE = slice(11), slice(13), 13, 14

Options = tuple[Any, ...]


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    deterministic: bool = False,
    return_lse: bool = False,
    window: int | Sequence[int] | None = None,
    chunk: int = 0,
    top_left: bool = False,
    softcap: float = 0.0,
    alibi_slopes: Array = None,
    sinks: Array = None,
    mask: Array = None,
    bias: Array = None,
    dropout: float = 0.0,
    dropout_seed: Array = None,
    cu_seqlens_q: Array = None,
    cu_seqlens_k: Array = None,
    query_lengths: Array = None,
    key_lengths: Array = None,
    key_starts: Array = None,
    cache_rows: Array = None,
    page_table: Array = None,
    splits: int = 0,
    batch_invariant: bool = False,
) -> Any:
    """softmax(scale * q k^T) v, in memory linear in the lengths.

    In a sequence of n queries and m keys, query i stands at p = i + m - n. A query that sees no key gives zeros, and so
    does a row that no sequence uses. Index arrays are int32 or int64.

    Args:
        q: (batch, queries, heads, head_size) in bfloat16, float16 or float32.
        k: (batch, keys, kv_heads, head_size). Query head h reads head h // (heads // kv_heads).
        v: (batch, keys, kv_heads, value_size).
        causal: only keys j <= p.
        scale: not negative; head_size ** -0.5 by default.
        layout: "bhsd" puts heads before length, in q, k, v and the output.
        deterministic: the backward pass gives the same bits on every run, as it does in torch's deterministic mode.
        return_lse: also return the log of each softmax denominator, float32 (batch, heads, queries).
        window: (left, right) leaves keys p - left <= j <= p + right. A negative side is unbounded, and w is (w, w).
        chunk: if not 0, only keys with j // chunk == p // chunk.
        top_left: p = i, as in PyTorch.
        softcap: if not 0, a scaled score s becomes softcap * tanh(s / softcap).
        alibi_slopes: float32 (heads) or (sequences, heads). Scores lose slope * |p - j|. It has no gradient.
        sinks: (heads), one more score in each softmax, which has no value.
        mask: bool, true where a key is seen. It broadcasts to (batch, heads, queries, keys).
        bias: added to the scores, in q's dtype or float32. It broadcasts like mask.
        dropout: the share of probabilities that are set to zero, in [0, 1).
        dropout_seed: int64 (1). For torch tensors it is by default drawn from their device's generator.
        cu_seqlens_q, cu_seqlens_k: (sequences + 1), the boundaries of sequences that are packed in a batch of 1.
        query_lengths, key_lengths: (sequences), the row of its batch item or packed run at which each one ends.
        key_starts: (sequences), the row at which each one's keys start.
        cache_rows: (sequences), the batch item of k and v that each sequence reads. There is then no gradient.
        page_table: (sequences, pages), the batch items that make up each one's keys. There is then no gradient.
        splits: with few queries, the number of parts that the keys are shared out in; 0 lets the library choose.
        batch_invariant: a sequence's output bits depend neither on the other sequences nor on their number.

    Returns:
        (batch, queries, heads, value_size) in q's dtype; with return_lse, (that array, lse).
    """
    if layout != "bshd" and layout != "bhsd":
        raise ValueError(f'layout: got {layout!r}, expected "bshd" or "bhsd"')
    framework = framework_of(q, "q")
    arrays = framework.autocast(q, k, v)
    if dropout and dropout_seed is None:
        dropout_seed = draw_seed(q)
    if not (
        bias is sinks is mask is alibi_slopes is dropout_seed is cu_seqlens_q is cu_seqlens_k is None
        and query_lengths is key_lengths is key_starts is cache_rows is page_table is None
    ):
        if alibi_slopes is not None and framework.needs_grad(alibi_slopes):
            raise NotImplementedError("alibi_slopes: got a tensor that requires grad, expected a constant")
        if not (bias is sinks is mask is None):
            bias, sinks, mask = _with_four_axes(bias), _in_float32(sinks), _with_four_axes(mask)
        arrays += (
            bias, sinks, mask, alibi_slopes, dropout_seed,
            cu_seqlens_q, cu_seqlens_k, query_lengths, key_lengths, key_starts, cache_rows, page_table,
        )  # fmt: skip
    has_window, left, right = _NO_WINDOW if window is None else _sides(window)
    options = (
        _LAYOUTS[layout], causal, scale is not None, scale, top_left, has_window, left, right, chunk, softcap, dropout,
        splits, batch_invariant, deterministic, return_lse,
    )  # fmt: skip
    results = framework.run(_Attention, arrays, options)
    return results if return_lse else results[0]


def stacked_attention(
    stack: Array,
    q: Array,
    kv_heads: int,
    *,
    causal: bool,
    scale: float | None,
    deterministic: bool,
    window: int | Sequence[int] | None,
    chunk: int = 0,
    softcap: float,
    alibi_slopes: Array = None,
    dropout: float = 0.0,
    dropout_seed: Array = None,
    cu_seqlens_q: Array = None,
    cu_seqlens_k: Array = None,
) -> Arrays:
    """attention's (out, lse) for torch tensors, where the heads of `stack` are q's, unless q is given, then k's, then
    v's. The gradient of `stack` is written in one piece, where autograd would join three."""
    framework = framework_of(stack, "qkv")
    stack, q = framework.autocast(stack, q)
    arrays = (stack, q, None, None, None, alibi_slopes, dropout_seed, cu_seqlens_q, cu_seqlens_k, None, None, None)
    options = (
        0, causal, scale is not None, scale, False, *(_NO_WINDOW if window is None else _sides(window)), chunk, softcap,
        dropout, 0, False, deterministic, True, kv_heads,
    )  # fmt: skip
    return framework.run(_StackedAttention, arrays, options)


def is_tensor(value: object) -> bool:
    """Whether `value` is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def attention_gradients(
    framework: Framework,
    saved: Arrays,
    gradients: Arrays,
    causal: bool,
    scale: float | None,
    softcap: float,
    deterministic: bool,
) -> Arrays:
    """(dq, dk, dv) from (q, k, v, out, lse) and (dout, dlse). If out and lse are those of a softmax over further keys
    too, these are the shares of the keys that are given."""
    options = (0, causal, scale is not None, scale, False, *_NO_WINDOW, 0, softcap, 0.0, 0, False, deterministic, True)
    return _Attention.backward(framework, saved, gradients, options, (True,) * 3)


def draw_seed(like: Array) -> Array:
    """A dropout seed from the generator of a torch tensor's device. It is drawn there, so a CUDA graph draws a new one
    on each replay, and activation checkpointing the same one again. None for another library's array."""
    return sys.modules["torch"].randint(2**63 - 1, (1,), device=like.device) if is_tensor(like) else None


def _sides(window: Any) -> tuple[bool, int, int]:
    """Returns (has_window, left, right)."""
    if not isinstance(window, (tuple, list)):
        sides = (window, window)
    elif len(window) == 2:
        sides = (window[0], window[1])
    else:
        sides = (None, None)
    for side in sides:
        if isinstance(side, bool) or not (isinstance(side, int) or hasattr(side, "__index__")):
            raise TypeError(f"window: got {window!r}, expected an integer or a pair of them")
    return True, sides[0], sides[1]


def _with_four_axes(array: Array) -> Array:
    missing = 4 - array.ndim if is_tensor(array) or hasattr(array, "ndim") else 0
    return array[(*(None,) * missing, ...)] if missing > 0 else array


def _in_float32(array: Array) -> Array:
    """A model in 16 bits holds its sinks in them too."""
    return array.float() if is_tensor(array) and array.is_floating_point() and array.element_size() == 2 else array


def _backward(
    framework: Framework, saved: Arrays, gradients: Arrays, targets: Arrays, options: Options, wanted: Sequence[bool]
) -> Arrays:
    """Writes `targets`, which are (dq, dk, dv), and returns (dbias, dsinks) as far as they are `wanted`.

    `saved` is (q, k, v, out, lse), then _TENSORS.
    """
    dout, dlse = gradients
    if dout is None:
        dout = framework.empty_like(saved[3]).zero_()
    dbias = framework.empty(saved[5], saved[5].shape) if wanted[0] else None
    dsinks = framework.empty_like(saved[6]) if wanted[1] else None
    deterministic = options[_DETERMINISTIC] or framework.deterministic()
    tensors, shared = (dout, dlse, *targets, dbias, dsinks), options[_SHARED_OPTIONS]
    _native.attention_backward(framework, saved[:5], tensors, saved[5:15], shared, deterministic)
    return dbias, dsinks


class _Attention(Operator):
    name = "attention"
    arrays = f"Tensor q, Tensor k, Tensor v, {_TENSORS}, Tensor? cache_rows, Tensor? page_table"
    options = _OPTIONS
    outputs = 2

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Options, training: bool) -> Arrays:
        q, v = arrays[0], arrays[2]
        try:
            like_q = q.shape[3] == v.shape[3]
        except (AttributeError, IndexError, RuntimeError):  # a bare DLPack array, or one that will be refused
            like_q = True
        out = framework.empty_rows_like(q) if like_q else framework.empty(q, (*q.shape[:3], v.shape[3]))
        lse = None
        if (training or options[_WITH_LSE]) and len(shape := out.shape) == 4:
            lse = framework.empty(q, shape[:3] if options[0] else (shape[0], shape[2], shape[1]), "float32")
        _native.attention_forward(framework, arrays[:3], out, lse, arrays[3:] or _NO_TENSORS, options[_FORWARD_OPTIONS])
        return out, lse

    @classmethod
    def saved(cls, arrays: Arrays, results: Arrays) -> Arrays:
        return arrays[:3] + results + arrays[3:]

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: Options, wanted: Any) -> Arrays:
        allocate = framework.empty_rows_like
        targets = allocate(saved[0]), allocate(saved[1]), allocate(saved[2])
        if len(wanted) == len(targets):
            _backward(framework, saved + _NO_TENSORS, gradients, targets, options, (False, False))
            return targets
        # A compiler asks for this pass's shapes whether or not it will run.
        if not (saved[-2] is saved[-1] is None or framework.shapes_only):
            raise NotImplementedError("attention has no gradient with cache_rows or page_table; gather k and v instead")
        return targets + _backward(framework, saved, gradients, targets, options, wanted[3:5])


class _StackedAttention(Operator):
    name = "stacked_attention"
    arrays = f"Tensor stack, Tensor? q, {_TENSORS}"
    options = f"{_OPTIONS}, SymInt kv_heads"
    outputs = 2

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Options, training: bool) -> Arrays:
        unstacked = (*_unstack(arrays[0], arrays[1], options[-1]), *arrays[2:], None, None)
        return _Attention.forward(framework, unstacked, options, training)

    @classmethod
    def saved(cls, arrays: Arrays, results: Arrays) -> Arrays:
        return arrays[:2] + results + arrays[2:]

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: Options, wanted: Any) -> Arrays:
        stack, q = saved[:2]
        dstack, dq = framework.empty_rows_like(stack), None if q is None else framework.empty_rows_like(q)
        saved, targets = _unstack(stack, q, options[-1]) + saved[2:], _unstack(dstack, dq, options[-1])
        return dstack, dq, *_backward(framework, saved, gradients, targets, options, wanted[2:4])


def _unstack(stack: Array, q: Array, kv_heads: int) -> Arrays:
    first, k, v = stack.split_with_sizes((stack.shape[2] - 2 * kv_heads, kv_heads, kv_heads), 2)
    return first if q is None else q, k, v
