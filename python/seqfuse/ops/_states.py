"""The states of the recurrent operators."""

from typing import Any

from seqfuse.frameworks import Array, Arrays, Framework, Operator


def empty_state(framework: Framework, values: Array, keys: Array, cu_seqlens: Array, values_first: bool) -> Array:
    """Float32 (sequences, heads, key size, value size), or with the last two exchanged. None for arguments that the
    library is about to refuse, with a better message than this could give."""
    try:
        (batch, _, heads, value_size), (_, _, _, key_size) = values.shape, keys.shape
        (boundaries,) = (batch + 1,) if cu_seqlens is None else cu_seqlens.shape
    except (AttributeError, ValueError):
        return None
    matrix = (value_size, key_size) if values_first else (key_size, value_size)
    return framework.empty(values, (boundaries - 1, heads, *matrix), "float32") if boundaries else None


def empty_checkpoints(framework: Framework, values: Array, keys: Array) -> Array:
    """What the binding would allocate, for a shape function: the plans' size, in a form that holds for symbols."""
    batch, length, heads, value_size = values.shape
    states = 0 if values.is_cuda else batch * (max(length - 1, 0) // 128)
    return framework.checkpoints(values, states * heads * keys.shape[3] * value_size)


class Snapshot(Operator):
    """A copy that a compiler has to make. Inductor drops a plain copy of a cache, keeps the cache itself for the
    backward pass, and then overwrites it."""

    name = "snapshot"
    arrays = "Tensor state"

    @staticmethod
    def forward(framework: Framework, arrays: Arrays, options: tuple[()], training: bool) -> Arrays:
        return (framework.copy(arrays[0]),)

    @classmethod
    def saved(cls, arrays: Arrays, results: Arrays) -> Arrays:
        return ()

    @staticmethod
    def backward(framework: Framework, saved: Arrays, gradients: Arrays, options: tuple[()], wanted: Any) -> Arrays:
        return (framework.copy(gradients[0]),)
