"""Mamba's selective scan. The library checks the arrays, so this file only allocates results and joins autograd."""

import math
from typing import Any

from seqfuse import _native
from seqfuse.frameworks import Array, Arrays, Framework, Operator, framework_of

# u, delta, A, B, C, D, z, delta_bias, initial_state, cu_seqlens. From D on, each may be None.
Inputs = tuple[Array, ...]

# delta_softplus, reverse.
Options = tuple[bool, bool]


def selective_scan(
    u: Array,
    delta: Array,
    A: Array,
    B: Array,
    C: Array,
    *,
    D: Array = None,
    z: Array = None,
    delta_bias: Array = None,
    delta_softplus: bool = False,
    initial_state: Array = None,
    return_final_state: bool = False,
    cu_seqlens: Array = None,
    reverse: bool = False,
) -> Any:
    """Token by token, with t = delta + delta_bias: h = exp(t A) h + t B u, and out = (sum(C h) + D u) silu(z).

    Args:
        u, delta, z: (batch, channels, length) in float32, float16 or bfloat16, with any strides.
        A: float32 or complex64 (channels, state), state being 1 to 256. If complex, out takes 2 Re(sum(C h)).
        B, C: each (batch, state, length) or (batch, groups, state, length) in u's dtype, or constant, like A. With a
            complex A the first two interleave real and imaginary parts over 2 * length.
        D, delta_bias: float32 (channels).
        delta_softplus: t goes through softplus.
        initial_state: h before the first token, (sequences, channels, state) in A's dtype; zeros by default.
        return_final_state: also return h after the last token. Both states are differentiable.
        cu_seqlens: int32 (sequences + 1), the boundaries of sequences packed into a batch of 1. Tokens past the last
            boundary give zeros. Without it, each batch item is a sequence.
        reverse: each sequence runs from its last token to its first.

    Returns:
        An array with u's shape, dtype and memory order; with return_final_state, (that array, the final state).
    """
    framework = framework_of(u, "u")
    u, delta, B, C, z = autocast(framework, u, delta, B, C, z)
    inputs = (u, delta, A, B, C, D, z, delta_bias, initial_state, cu_seqlens)
    results = framework.run(SelectiveScan, inputs, (delta_softplus, reverse, return_final_state))
    return results if return_final_state else results[0]


def autocast(framework: Framework, u: Array, delta: Array, B: Array, C: Array, z: Array) -> Arrays:
    """A constant B or C is a weight, and stays in A's dtype."""
    u, delta, z, cast_B, cast_C = framework.autocast(u, delta, z, B, C)
    return u, delta, B if cast_B is B or B.ndim <= 2 else cast_B, C if cast_C is C or C.ndim <= 2 else cast_C, z


def differentiable_scan(framework: Framework, inputs: Inputs, options: Options, with_final_state: bool) -> Any:
    """selective_scan without autocast."""
    results = framework.run(SelectiveScan, inputs, (*options, with_final_state))
    return results if with_final_state else results[0]


def selective_scan_forward(
    framework: Framework,
    inputs: Inputs,
    options: Options,
    *,
    with_final_state: bool = False,
    with_checkpoints: bool = False,
) -> tuple[Array, Array, Array]:
    """Returns (out, the final state or None, the checkpoints or None). The backward pass needs only the last."""
    out = framework.empty_like(inputs[0])
    final_state = _empty_state(framework, out, inputs[2], inputs[9]) if with_final_state else None
    checkpoints = _native.selective_scan_forward(framework, inputs, out, final_state, with_checkpoints, options)
    if with_checkpoints and framework.shapes_only:
        checkpoints = framework.checkpoints(out, checkpoint_elements(out, inputs[2]))
    return out, final_state, checkpoints


def selective_scan_backward(
    framework: Framework,
    inputs: Inputs,
    checkpoints: Array,
    dout: Array,
    dfinal_state: Array,
    options: Options,
    *,
    du: Array = None,
    ddelta: Array = None,
    dB: Array = None,
    dC: Array = None,
    dz: Array = None,
    out: Array = None,
) -> tuple[Array, ...]:
    """Returns the gradients of the first nine inputs, with None for each that is None. dfinal_state may be None.

    A gradient that is given, with any strides, is written in place. `out`, if given, gets the forward result again.
    """
    u, delta, A, B, C, D, z, delta_bias, initial_state, _ = inputs
    allocate = framework.empty_like
    gradients = (
        allocate(u) if du is None else du,
        allocate(delta) if ddelta is None else ddelta,
        allocate(A),
        allocate(B) if dB is None else dB,
        allocate(C) if dC is None else dC,
        None if D is None else allocate(D),
        allocate(z) if dz is None and z is not None else dz,
        None if delta_bias is None else allocate(delta_bias),
        None if initial_state is None else allocate(initial_state),
    )
    _native.selective_scan_backward(framework, inputs, checkpoints, dout, dfinal_state, gradients, out, options)
    return gradients


def _empty_state(framework: Framework, tokens: Array, A: Array, cu_seqlens: Array) -> Array:
    """Works for inputs of any rank, so that the library gets to name the one at fault."""
    framework.check(A, "A")
    if cu_seqlens is None:
        return framework.empty(A, (*tokens.shape[:1], *A.shape))
    framework.check(cu_seqlens, "cu_seqlens")
    return framework.empty(A, (max(math.prod(cu_seqlens.shape) - 1, 0), *A.shape))


def checkpoint_elements(u: Array, A: Array) -> int:
    """What the plans ask for, in a form that holds for symbolic sizes: a state after every so many tokens."""
    batch, _, length = u.shape
    parts = 2 if A.is_complex() else 1
    interval = (128 if u.itemsize == 2 and parts == 1 else 64) if u.is_cuda else 64
    return math.prod((batch, max(length - 1, 0) // interval, *A.shape, parts))


class SelectiveScan(Operator):
    name = "selective_scan"
    arrays = (
        "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? delta_bias, "
        "Tensor? initial_state, Tensor? cu_seqlens"
    )
    options = "bool delta_softplus, bool reverse, bool with_final_state"
    outputs = 2
    kept = 1

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Any, training: bool) -> Arrays:
        results = selective_scan_forward(
            framework, arrays, options[:2], with_final_state=options[2], with_checkpoints=training
        )
        return results if training else results[:2]

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: Any, wanted: Any) -> Arrays:
        dout, dfinal_state = gradients
        if dout is None:
            dout = framework.empty_like(saved[0]).zero_()
        return selective_scan_backward(framework, saved[:-1], saved[-1], dout, dfinal_state, options[:2])
