"""RMS norm and layer norm, fused with a residual sum and a gate. The library checks the arrays."""

from typing import Any, Literal

from seqfuse import _native
from seqfuse.frameworks import Array, Arrays, Framework, Operator, framework_of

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
    residual_dtype = None
    if residual is None:
        with_sum = return_sum and float32_sum and getattr(x, "itemsize", 0) < 4  # the array API has no itemsize
    else:
        framework.check(residual, "residual")
        with_sum, residual_dtype = return_sum, residual.dtype
        float32_sum = float32_sum or residual_dtype != x.dtype
    dtype = x.dtype if with_sum or residual is not None else None
    out, total = framework.run(_Norm, inputs, options + (with_sum, float32_sum, dtype, residual_dtype))
    return (out, total if with_sum else x) if return_sum else out


class _Norm(Operator):
    name = "norm"
    arrays = "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate"
    # Where there is a sum, the backward pass keeps it in place of x and the residual, and so is told their dtypes.
    options = (
        "int kind, int? group_size, int gate_activation, bool gate_first, float eps, bool with_sum, bool float32_sum, "
        "ScalarType? dtype, ScalarType? residual_dtype"
    )
    outputs = 2

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Any, training: bool) -> Arrays:
        x = arrays[0]
        out, total = framework.empty(x, x.shape), None
        if options[5] or (training and arrays[3] is not None):
            total = framework.empty(x, x.shape, "float32" if options[6] else None)
        _native.norm_forward(framework, arrays, out, total, options[:5])
        return out, total

    @classmethod
    def saved(cls, arrays: Arrays, results: Arrays) -> Arrays:
        x, weight, bias, _, gate = arrays
        return x if results[1] is None else results[1], weight, bias, gate

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: Any, wanted: Any) -> Arrays:
        (total, weight, bias, gate), (dout, dsum), (dtype, residual_dtype) = saved, gradients, options[7:]
        _, wants_dweight, wants_dbias, wants_dresidual, _ = wanted
        if dout is None:
            dout = total.new_zeros(total.shape, dtype=dtype)
        dx = framework.empty(dout, dout.shape)
        dweight = framework.empty_like(weight) if wants_dweight else None
        dbias = framework.empty_like(bias) if wants_dbias else None
        dgate = None if gate is None else framework.empty(gate, gate.shape)
        dresidual = None
        if wants_dresidual and residual_dtype != dtype:
            dresidual = framework.empty(dout, dout.shape, str(residual_dtype).removeprefix("torch."))
        _native.norm_backward(framework, saved, dout, dsum, dx, dweight, dbias, dresidual, dgate, options[:5])
        return dx, dweight, dbias, dx if wants_dresidual and dresidual is None else dresidual, dgate
