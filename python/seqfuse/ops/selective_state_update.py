"""One token of the selective scan, for decoding. The library checks the arrays."""

from seqfuse import _native
from seqfuse.frameworks import Array, Arrays, Framework, Operator, framework_of


def selective_state_update(
    state: Array,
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
    state_indices: Array = None,
) -> Array:
    """Continues selective_scan from `state` by one token, and moves the state on in place. It has no gradient.

    "channels" below is one axis, or the two axes heads, head_size; what a head shares is given with stride 0. A is
    float32, and each of the others float32, float16 or bfloat16.

    Args:
        state: (slots, channels, state).
        u, delta, z: (batch, channels).
        A: (channels, state).
        B, C: (batch, state), or (batch, groups, state) with each group serving consecutive channels or heads.
        D, delta_bias: (channels).
        delta_softplus: delta + delta_bias goes through softplus.
        state_indices: int32 or int64 (batch), the slot of each item, none of them twice. An item with a negative one
            gives zeros and changes no state. Without it slots is batch.

    Returns:
        An array with u's shape and dtype.
    """
    framework = framework_of(u, "u")
    framework.will_write(state, "state")
    arrays = (state, u, delta, A, B, C, D, z, delta_bias, state_indices)
    return framework.run(_Update, arrays, (delta_softplus,))[0]


class _Update(Operator):
    name = "selective_state_update"
    arrays = (
        "Tensor(a!) state, Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
        "Tensor? delta_bias, Tensor? state_indices"
    )
    options = "bool delta_softplus"
    no_gradient = "selective_state_update has no gradient; selective_scan with an initial_state has"

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: tuple[bool], training: bool) -> Arrays:
        out = framework.empty_rows_like(arrays[1])
        _native.selective_state_update(framework, arrays, out, options)
        return (out,)
