"""Mamba-2's state space duality scan. The library checks the arrays."""

from typing import Any

from seqfuse import _native
from seqfuse.frameworks import Array, Arrays, Framework, Operator, framework_of
from seqfuse.ops._states import empty_checkpoints, empty_state

# x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens, seq_idx. From D on, each may be None.
Inputs = tuple[Array, ...]

# dt_softplus, dt_clamp, dt_min, dt_max.
Options = tuple[bool, bool, float, float]


def ssd(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    *,
    D: Array = None,
    z: Array = None,
    dt_bias: Array = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    initial_state: Array = None,
    return_final_state: bool = False,
    cu_seqlens: Array = None,
    seq_idx: Array = None,
) -> Any:
    """Token by token, for each head, with t = dt + dt_bias: h = exp(t A) h + t x B', and out = (h C + D x) silu(z).

    Args:
        x, z: (batch, length, heads, head_size) in float32, float16 or bfloat16.
        B, C: (batch, length, groups, state_size) in that dtype. Each group serves consecutive heads.
        dt: (batch, length, heads). It, A, D and dt_bias may each have any of those dtypes.
        A, dt_bias: (heads).
        D: (heads) or (heads, head_size).
        dt_softplus: t goes through softplus.
        dt_limit: t is then clamped to (least, most), either of which may be infinite.
        initial_state: float32 (sequences, heads, head_size, state_size); zeros by default.
        return_final_state: also return h after the last token. Both states are differentiable.
        cu_seqlens: int32 or int64 (sequences + 1), the boundaries of sequences packed into a batch of 1. Tokens past
            the last boundary give zeros. Without it, each batch item is a sequence.
        seq_idx: int32 (batch, length). Where it changes within a sequence, h starts again from zero.

    Returns:
        A row-major array with x's shape and dtype; with return_final_state, (that array, the final state).
    """
    options = options_for(dt_softplus, dt_limit)
    framework = framework_of(x, "x")
    x, B, C, z = framework.autocast(x, B, C, z)
    inputs = (x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens, seq_idx)
    results = framework.run(Ssd, inputs, options + (return_final_state,))
    return results if return_final_state else results[0]


def options_for(dt_softplus: bool, dt_limit: tuple[float, float] | None) -> Options:
    if dt_limit is None:
        return dt_softplus, False, 0.0, 0.0
    try:
        least, most = dt_limit
        if least <= most:
            return dt_softplus, True, least, most
    except (TypeError, ValueError):
        pass
    raise ValueError(f"dt_limit: got {dt_limit!r}, expected two numbers (least, most) with least <= most")


def differentiable_ssd(framework: Framework, inputs: Inputs, options: Options, with_final_state: bool) -> Any:
    """ssd without autocast. Returns (out, the final state or None)."""
    return framework.run(Ssd, inputs, options + (with_final_state,))


def ssd_forward(
    framework: Framework, inputs: Inputs, options: Options, with_final_state: bool, with_checkpoints: bool
) -> tuple[Array, Array, Array]:
    """Returns (out, the final state or None, the checkpoints or None). The backward pass needs only the last."""
    out = framework.empty(inputs[0], inputs[0].shape)
    final_state = empty_state(framework, out, inputs[3], inputs[9], True) if with_final_state else None
    checkpoints = _native.ssd_forward(framework, inputs, out, final_state, with_checkpoints, options)
    if with_checkpoints and framework.shapes_only:
        checkpoints = empty_checkpoints(framework, out, inputs[3])
    return out, final_state, checkpoints


def ssd_backward(
    framework: Framework,
    inputs: Inputs,
    checkpoints: Array,
    dout: Array,
    dfinal_state: Array,
    options: Options,
    dxBC: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, ...]:
    """Returns the gradients of the first nine inputs, with None for each that is None. dfinal_state may be None.

    If dxBC is given, the gradients of x, B and C are written into it.
    """
    x, dt, A, B, C, D, z, dt_bias, initial_state, _, _ = inputs
    rows, allocate = framework.empty_rows_like, framework.empty_like
    dx, dB, dC = dxBC or (rows(x), rows(B), rows(C))
    gradients = (
        dx,
        allocate(dt),
        allocate(A),
        dB,
        dC,
        None if D is None else allocate(D),
        None if z is None else rows(z),
        None if dt_bias is None else allocate(dt_bias),
        None if initial_state is None else framework.empty(initial_state, initial_state.shape),
    )
    _native.ssd_backward(framework, inputs, checkpoints, dout, dfinal_state, gradients, options)
    return gradients


class Ssd(Operator):
    name = "ssd"
    arrays = (
        "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias, "
        "Tensor? initial_state, Tensor? cu_seqlens, Tensor? seq_idx"
    )
    options = "bool dt_softplus, bool dt_clamp, float dt_min, float dt_max, bool with_final_state"
    outputs = 2
    kept = 1

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Any, training: bool) -> Arrays:
        results = ssd_forward(framework, arrays, options[:4], options[4], training)
        return results if training else results[:2]

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: Any, wanted: Any) -> Arrays:
        dout, dfinal_state = gradients
        if dout is None:
            dout = framework.empty_rows_like(saved[0]).zero_()
        return ssd_backward(framework, saved[:-1], saved[-1], dout, dfinal_state, options[:4])
