"""The depthwise causal convolution and its update step. The library checks the arrays."""

from typing import Any, Literal

from seqfuse import _native
from seqfuse.frameworks import Array, Arrays, Framework, Operator, framework_of

IDENTITY, SILU = 0, 1  # sf_conv_activation

# What both passes read, in the binding's order: x, weight, bias, initial_state, cu_seqlens, seq_idx.
Inputs = tuple[Array, ...]


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    activation: Literal["silu"] | None = None,
    initial_state: Array = None,
    cu_seqlens: Array = None,
    seq_idx: Array = None,
    return_final_state: bool = False,
) -> Any:
    """out[t] = activation(bias + sum over w of weight[w] * x[t - (width - 1) + w]), for each channel.

    Args:
        x: (batch, channels, length) in float32, float16 or bfloat16, channel-first or channel-last in memory.
        weight: (channels, width), with a width of 2 to 8. It and the bias may have any of those dtypes.
        bias: (channels).
        initial_state: (sequences, channels, width - 1) in x's dtype: the inputs before each sequence, oldest first.
        cu_seqlens: int32 or int64 (sequences + 1), the boundaries of the sequences packed in a batch of 1. Tokens past
            the last one give zeros. Without it each batch item is one sequence.
        seq_idx: int32 (batch, length). A token sees only tokens of its own id, and a negative id gives zeros. It
            excludes cu_seqlens and states.
        return_final_state: also return the state from which a later call continues.

    Returns:
        An array with x's shape, dtype and memory order; with return_final_state, (that array, the final state).
    """
    code = _activation_code(activation)
    framework = framework_of(x, "x")
    x, initial_state = framework.autocast(x, initial_state)
    return causal_conv1d_call(
        framework, (x, weight, bias, initial_state, cu_seqlens, seq_idx), code, return_final_state
    )


def causal_conv1d_update(
    x: Array,
    state: Array,
    weight: Array,
    bias: Array = None,
    *,
    activation: Literal["silu"] | None = None,
    state_indices: Array = None,
    cache_seqlens: Array = None,
) -> Array:
    """Continues causal_conv1d from `state` by a few tokens, and moves the state on in place. It has no gradient.

    Args:
        x: (batch, channels) or (batch, channels, length).
        state: (slots, channels, columns) in x's dtype, with at least width - 1 columns. They shift left, so that the
            newest token is in the last one.
        state_indices: int32 or int64 (batch), the slot of each item, none of them twice. An item with a negative one
            gives zeros and changes no state. Without it slots is batch.
        cache_seqlens: int32 or int64 (batch), the tokens that each item has seen. The state is then a ring that keeps
            token t in column t % columns. The caller advances it.

    Returns:
        An array with x's shape, dtype and memory order.
    """
    code = _activation_code(activation)
    framework = framework_of(x, "x")
    framework.will_write(state, "state")
    return framework.run(_Update, (x, state, weight, bias, state_indices, cache_seqlens), (code,))[0]


def causal_conv1d_call(framework: Framework, inputs: Inputs, activation: int, with_final_state: bool) -> Any:
    """causal_conv1d without autocast."""
    results = framework.run(_CausalConv1d, inputs, (activation, with_final_state))
    return results if with_final_state else results[0]


def causal_conv1d_forward(
    framework: Framework, inputs: Inputs, activation: int, with_final_state: bool = False
) -> tuple[Array, Array]:
    """Returns (out, the final state or None)."""
    out = framework.empty_like(inputs[0])
    final_state = _empty_state(framework, out, inputs[1], inputs[4]) if with_final_state else None
    _native.causal_conv1d_forward(framework, inputs, out, final_state, activation)
    return out, final_state


def causal_conv1d_backward(
    framework: Framework, inputs: Inputs, activation: int, dout: Array, dfinal_state: Array = None, dx: Array = None
) -> tuple[Array, Array, Array, Array]:
    """Returns the gradients of (x, weight, bias, initial_state). A given `dx`, of any strides, is written in place."""
    x, weight, bias, initial_state = inputs[:4]
    allocate = framework.empty_like
    gradients = (
        allocate(x) if dx is None else dx,
        allocate(weight),
        None if bias is None else allocate(bias),
        None if initial_state is None else allocate(initial_state),
    )
    _native.causal_conv1d_backward(framework, inputs, (dout, dfinal_state), gradients, activation)
    return gradients


def _activation_code(activation: object) -> int:
    if activation is None:
        return IDENTITY
    if activation == "silu":
        return SILU
    raise ValueError(f'activation: got {activation!r}, expected None or "silu"')


def _empty_state(framework: Framework, out: Array, weight: Array, cu_seqlens: Array) -> Array:
    """None for arguments that the library is about to refuse, with a better message than this could give."""
    for name, array in (("weight", weight), ("cu_seqlens", cu_seqlens)):
        if hasattr(array, "__dlpack__") and not hasattr(array, "shape"):
            raise TypeError(f"{name}: got a {type(array).__name__} without a shape, expected one for a final state")
    try:
        batch, channels, _ = out.shape
        (_, width), (boundaries,) = weight.shape, (batch + 1,) if cu_seqlens is None else cu_seqlens.shape
    except (AttributeError, ValueError):
        return None
    return framework.empty(out, (boundaries - 1, channels, width - 1)) if min(boundaries, width) > 0 else None


class _CausalConv1d(Operator):
    name = "causal_conv1d"
    arrays = "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? seq_idx"
    options = "int activation, bool with_final_state"
    outputs = 2

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: tuple[int, bool], training: bool) -> Arrays:
        return causal_conv1d_forward(framework, arrays, *options)

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: tuple[int, bool], _: Any) -> Arrays:
        dout, dfinal_state = gradients
        if dout is None:
            dout = framework.empty_like(saved[0]).zero_()
        return causal_conv1d_backward(framework, saved, options[0], dout, dfinal_state)


class _Update(Operator):
    name = "causal_conv1d_update"
    arrays = "Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? state_indices, Tensor? cache_seqlens"
    options = "int activation"
    no_gradient = "causal_conv1d_update has no gradient; causal_conv1d with an initial_state has"

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: tuple[int], training: bool) -> Arrays:
        out = framework.empty_like(arrays[0])
        _native.causal_conv1d_update(framework, arrays, out, options)
        return (out,)
