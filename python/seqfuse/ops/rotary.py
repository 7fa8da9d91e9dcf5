"""Rotary position embedding."""

from typing import Any

from seqfuse import _native
from seqfuse.frameworks import Array, Arrays, Framework, Operator, framework_of

_CONSTANTS = "Tensor cos, Tensor sin, Tensor? offsets, Tensor? cu_seqlens"
_OPTIONS = "SymInt offset, bool interleaved, bool inverse"

Options = tuple[int, bool, bool]


def rotary(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: bool = False,
    offsets: Array | int = 0,
    cu_seqlens: Array = None,
    inverse: bool = False,
    in_place: bool = False,
) -> Array:
    """Turns each pair (a, b) of a head into (a cos - b sin, a sin + b cos), with the angles of the token's position.

    Args:
        x: (batch, length, heads, head_size) in bfloat16, float16 or float32.
        cos, sin: (positions, pairs) in any of those dtypes. They have no gradient. Elements past the pairs are kept.
        interleaved: pair m is elements (2m, 2m + 1), and not (m, m + pairs).
        offsets: the position of each sequence's first token: an integer, or int32 or int64 (sequences).
        cu_seqlens: (sequences + 1), the boundaries of sequences that are packed in a batch of 1.
        inverse: turn the other way.
        in_place: write the result over x. There is then no gradient.

    Returns:
        An array like x, or with in_place x itself.
    """
    framework = framework_of(x, "x")
    offsets, offset = (offsets, 0) if getattr(offsets, "ndim", 0) else (None, offsets)
    if framework.needs_grad(cos, sin):
        raise NotImplementedError("cos: got tables that require grad, expected constants")
    arrays, options = (x, cos, sin, offsets, cu_seqlens), (offset, interleaved, inverse)
    if not in_place:
        return framework.run(_Rotary, arrays, options)[0]
    if framework.needs_grad(x):
        raise NotImplementedError("in_place: got True, expected False for an x that requires grad")
    framework.will_write(x, "x")
    framework.run(_RotaryInPlace, arrays, options)
    return x


class _Rotary(Operator):
    name = "rotary"
    arrays = f"Tensor x, {_CONSTANTS}"
    options = _OPTIONS

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Options, training: bool) -> Arrays:
        out = framework.empty_rows_like(arrays[0])
        _native.rotary(framework, arrays, out, options)
        return (out,)

    @classmethod
    def saved(cls, arrays: Arrays, results: Arrays) -> Arrays:
        return arrays[1:]

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: Options, _: Any) -> Arrays:
        if gradients[0] is None:
            return (None,)
        return _Rotary.forward(framework, gradients + saved, (*options[:2], not options[2]), False)


class _RotaryInPlace(Operator):
    name = "rotary_in_place"
    arrays = f"Tensor(a!) x, {_CONSTANTS}"
    options = _OPTIONS
    outputs = 0
    no_gradient = "rotary has no gradient with in_place"

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: Options, training: bool) -> Arrays:
        _native.rotary(framework, arrays, arrays[0], options)
        return ()
