"""RMS norm and layer norm, fused with a residual sum and a gate. The library checks the arrays."""

from typing import Any, Literal

from seqfuse import _native
from seqfuse.frameworks import Array, Framework, Rule, framework_of

_RMS, _LAYER = 0, 1  # sf_norm_kind
_SILU, _SIGMOID = 0, 1  # sf_norm_activation

GateActivation = Literal["silu", "sigmoid"]

# x, weight, bias, residual, gate. All but x may be None.
Inputs = tuple[Array, Array, Array, Array, Array]

# The fields that both passes share, in the binding's order: kind, group_size, gate_activation, gate_first, eps.
Options = tuple[int, int | None, int, bool, float]


def rms_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    group_size: int | None = None,
    residual: Array = None,
    gate: Array = None,
    gate_activation: GateActivation = "silu",
    gate_first: bool = False,
    return_sum: bool = False,
    float32_sum: bool = False,
) -> Any:
    """With s = x + residual: (s / sqrt(mean(s^2) + eps) * weight + bias) * activation(gate), along the last axis.

    Args:
        x: (..., features) in float32, float16 or bfloat16. Autocast changes nothing: the arithmetic is float32.
        weight, bias: (features), in any of those dtypes.
        group_size: each run of this many features has a mean of its own. By default they are all one group.
        residual: x's shape, in any of those dtypes.
        gate: x's shape and dtype.
        gate_first: the gate multiplies s before the norm, instead of the result.
        return_sum: also return s, the next block's residual. It is x itself if nothing is added or converted.
        float32_sum: s is float32, as it is anyway when x and the residual differ in dtype.

    Returns:
        An array with x's shape and dtype; with return_sum, (that array, s).
    """
    options = _options(_RMS, group_size, gate_activation, gate_first, eps)
    return _norm((x, weight, bias, residual, gate), options, return_sum, float32_sum)


def layer_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    group_size: int | None = None,
    residual: Array = None,
    gate: Array = None,
    gate_activation: GateActivation = "silu",
    gate_first: bool = False,
    return_sum: bool = False,
    float32_sum: bool = False,
) -> Any:
    """As rms_norm, but the norm first takes each group's mean from it."""
    options = _options(_LAYER, group_size, gate_activation, gate_first, eps)
    return _norm((x, weight, bias, residual, gate), options, return_sum, float32_sum)


def _options(kind: int, group_size: int | None, gate_activation: str, gate_first: bool, eps: float) -> Options:
    if gate_activation != "silu" and gate_activation != "sigmoid":
        raise ValueError(f'gate_activation: got {gate_activation!r}, expected "silu" or "sigmoid"')
    if group_size == 0:
        raise ValueError("group_size: got 0, expected a divisor of the features, or None for all of them")
    return kind, group_size, _SILU if gate_activation == "silu" else _SIGMOID, gate_first, eps


def _norm(inputs: Inputs, options: Options, return_sum: bool, float32_sum: bool) -> Any:
    x, residual = inputs[0], inputs[3]
    framework = framework_of(x, "x")
    needs_grad = framework.needs_grad(*inputs)
    if residual is None:
        with_sum = return_sum and float32_sum and x.itemsize < 4
    else:
        framework.check(residual, "residual")
        with_sum = return_sum or needs_grad
        float32_sum = float32_sum or residual.dtype != x.dtype
    call = (framework, options, with_sum, float32_sum)
    out, total = framework.apply(_Norm, *inputs, call) if needs_grad else _forward(inputs, *call)
    return (out, total if with_sum else x) if return_sum else out


def _forward(
    inputs: Inputs, framework: Framework, options: Options, with_sum: bool, float32_sum: bool
) -> tuple[Array, Array]:
    x = inputs[0]
    out = framework.empty(x, x.shape)
    total = framework.empty(x, x.shape, "float32" if float32_sum else None) if with_sum else None
    _native.norm_forward(framework, *inputs, out, total, *options)
    return out, total


class _Norm(Rule):
    name = "norm"

    @staticmethod
    def forward(ctx: Any, x: Array, weight: Array, bias: Array, residual: Array, gate: Array, call: Any) -> Any:
        out, total = _forward((x, weight, bias, residual, gate), *call)
        ctx.call = call
        ctx.dtypes = x.dtype, None if residual is None else residual.dtype
        ctx.save_for_backward(x if total is None else total, weight, bias, gate)
        return out, total

    @staticmethod
    def backward(ctx: Any, saved: tuple[Array, ...], dout: Array, dsum: Array) -> tuple[Array, ...]:
        framework, options = ctx.call[:2]
        dtype, residual_dtype = ctx.dtypes
        total, weight, bias, gate = saved
        _, wants_dweight, wants_dbias, wants_dresidual = ctx.needs_input_grad[:4]
        if dout is None:
            dout = total.new_zeros(total.shape, dtype=dtype)
        dx = framework.empty(dout, dout.shape)
        dweight = framework.empty_like(weight) if wants_dweight else None
        dbias = framework.empty_like(bias) if wants_dbias else None
        dgate = None if gate is None else framework.empty(gate, gate.shape)
        dresidual = None
        if wants_dresidual and residual_dtype != dtype:
            dresidual = framework.empty(dout, dout.shape, str(residual_dtype).removeprefix("torch."))
        _native.norm_backward(framework, *saved, dout, dsum, dx, dweight, dbias, dresidual, dgate, *options)
        return dx, dweight, dbias, dx if wants_dresidual and dresidual is None else dresidual, dgate, None
