"""Exact attention. The library checks the arrays, so this file only allocates results and joins autograd."""

from typing import Any, Literal

from seqfuse import _native
from seqfuse.frameworks import Array, Framework, Rule, framework_of

_BSHD, _BHSD = 0, 1  # sf_attention_layout

# The fields that both passes share, in the binding's order: layout, causal, has_scale, scale.
Options = tuple[int, bool, bool, float | None]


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
) -> Any:
    """softmax(scale * q k^T) v, in memory linear in the lengths.

    Args:
        q: (batch, queries, heads, head_size) in bfloat16 or float16, or float32 on the CPU.
        k, v: (batch, keys, kv_heads, head_size). Query head h reads head h // (heads // kv_heads).
        causal: query i sees key j when j <= i + keys - queries. A query that sees no key gives zeros.
        scale: not negative; head_size ** -0.5 by default.
        layout: "bhsd" puts heads before length, in the inputs and the output.
        deterministic: the backward pass gives the same bits on every run, as it does in torch's deterministic mode.
        return_lse: also return the log of each softmax denominator, float32 (batch, heads, queries).

    Returns:
        An array with q's shape, dtype and memory order; with return_lse, (that array, lse).
    """
    if layout != "bshd" and layout != "bhsd":
        raise ValueError(f'layout: got {layout!r}, expected "bshd" or "bhsd"')
    options = (_BSHD if layout == "bshd" else _BHSD, causal, scale is not None, scale)
    framework = framework_of(q, "q")
    q, k, v = framework.autocast(q, k, v)
    if framework.needs_grad(q, k, v):
        results = framework.apply(_Attention, q, k, v, (framework, options, deterministic))
    else:
        results = attention_forward(framework, q, k, v, options, return_lse)
    return results if return_lse else results[0]


def attention_forward(
    framework: Framework, q: Array, k: Array, v: Array, options: Options, with_lse: bool
) -> tuple[Array, Array]:
    """Returns (out, lse or None)."""
    out = framework.empty_rows_like(q)
    lse = None
    if with_lse and len(shape := out.shape) == 4:  # the library refuses any other rank
        lse = framework.empty(q, (shape[0], shape[2], shape[1]) if options[0] == _BSHD else shape[:3], "float32")
    _native.attention_forward(framework, q, k, v, out, lse, *options)
    return out, lse


def attention_backward(
    framework: Framework, saved: tuple[Array, ...], dout: Array, options: Options, deterministic: bool
) -> tuple[Array, Array, Array]:
    """Returns (dq, dk, dv). `saved` is (q, k, v, out, lse)."""
    allocate = framework.empty_rows_like
    dq, dk, dv = allocate(saved[0]), allocate(saved[1]), allocate(saved[2])
    _native.attention_backward(framework, *saved, dout, dq, dk, dv, *options, deterministic)
    return dq, dk, dv


def _lse_backward(
    framework: Framework, saved: tuple[Array, ...], dlse: Array, options: Options, deterministic: bool
) -> tuple[Array, Array]:
    """What lse's gradient adds to (dq, dk), by one more pass each way.

    With g = scale * dlse, those are g * (p k) and p^T (g * q): the output of attention with k for values, and its dv
    when dout is g * q.
    """
    q, k, _, _, lse = saved
    layout, _, _, scale = options
    g = (dlse.transpose(1, 2) if layout == _BSHD else dlse)[..., None] * (
        q.shape[3] ** -0.5 if scale is None else scale
    )
    mean_k, _ = attention_forward(framework, q, k, k, options, False)
    dout = framework.empty_rows_like(q).copy_(g * q)
    _, _, dk = attention_backward(framework, (q, k, k, mean_k, lse), dout, options, deterministic)
    return mean_k.mul_(g), dk


class _Attention(Rule):
    name = "attention"

    @staticmethod
    def forward(ctx: Any, q: Array, k: Array, v: Array, call: tuple[Framework, Options, bool]) -> tuple[Array, Array]:
        framework, options, _ = ctx.call = call
        out, lse = attention_forward(framework, q, k, v, options, True)
        ctx.save_for_backward(q, k, v, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, saved: tuple[Array, ...], dout: Array, dlse: Array) -> tuple[Array, ...]:
        framework, options, deterministic = ctx.call
        deterministic = deterministic or framework.deterministic()
        dq = dk = dv = None
        if dout is not None:
            dq, dk, dv = attention_backward(framework, saved, dout, options, deterministic)
        if dlse is not None:
            more_dq, more_dk = _lse_backward(framework, saved, dlse, options, deterministic)
            if dout is None:
                return more_dq, more_dk, saved[2].new_zeros(saved[2].shape), None
            dq += more_dq
            dk += more_dk
        return dq, dk, dv, None
