"""The interface between operators and array libraries."""

import abc
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from seqfuse._calls import report_copy

Array: TypeAlias = Any  # a torch.Tensor, a numpy.ndarray, or anything else that speaks DLPack
Arrays: TypeAlias = tuple[Array, ...]


def wrong_type(value: object, name: str, expected: str) -> TypeError:
    kind = type(value)
    given = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    return TypeError(f"{name}: got {given}, expected {expected}")


class Operator:
    """An operator's passes, written once for eager calls, autograd and torch.ops.seqfuse.<name>. Call Framework.run.

    The passes are static methods that allocate through `framework` and call the binding. They are their own shape
    functions: run on fake tensors with a framework that the binding skips. So they may read shapes, which can be
    symbols, but never values, and they return no argument and no view of one.
    """

    name: ClassVar[str]

    # In torch's schema language. A node of autograd that is only for eager calls leaves both out.
    arrays: ClassVar[str] = ""  # "Tensor x, Tensor? bias, Tensor(a!) state"
    options: ClassVar[str] = ""  # "int mode, bool causal, float? scale, SymInt longest"

    outputs: ClassVar[int] = 1
    kept: ClassVar[int] = 0  # further results that only the backward pass reads
    no_gradient: ClassVar[str] = ""  # in place of `backward`, the error that it would raise

    # (framework, arrays, options, training) -> the outputs, then in training the kept results. Any may be None.
    forward: ClassVar[Callable[..., Arrays]]

    # (framework, saved, gradients, options, wanted) -> a gradient or None for each array; trailing ones may be left
    # out. The gradient of an output that the loss did not use is None. `wanted` has a bool for each array.
    backward: ClassVar[Callable[..., Arrays]]

    @classmethod
    def saved(cls, arrays: Arrays, results: Arrays) -> Arrays:
        """What the backward pass reads."""
        return () if cls.no_gradient else arrays + results[cls.outputs :]


class Framework(abc.ABC):
    """One array library. The defaults suit a library with no autograd and no streams."""

    array_type: type

    # What the binding calls (python/bindings/entry.hpp).

    shapes_only = False  # the arrays hold no values: the binding returns None and does nothing

    # Whether an array is a lazily negated view. With this the binding may use DLPack's C exchange table, not export().
    is_negated: Callable[[Array], bool] | None = None

    # Cheaper than workspace() on the current GPU: (its index(), allocate(size, stream) -> address, free(address)).
    raw_allocator: tuple[Callable[[], int], Callable[[int, int], int], Callable[[int], None]] | None = None

    @abc.abstractmethod
    def export(self, array: Array, name: str, written: bool) -> object:
        """A DLPack capsule of `array`, ready for use on stream(). Raises an error that names the argument."""

    def stream(self, device_index: int) -> int:
        return 0

    def threads(self) -> int:
        torch = sys.modules.get("torch")
        return 0 if torch is None else int(torch.get_num_threads())

    def workspace(self, like: Array, size: int) -> Array:
        return self.empty(like, (size,), "uint8")

    def checkpoints(self, like: Array, size: int) -> Array:
        return self.empty(like, (size,), "float32")

    def dense_copy(self, array: Array, op: str, reason: str) -> Array:
        report_copy(op, reason)
        return self.copy(array)

    # What operators call. New arrays are on the device of `like`, and a dtype is a name such as "float32".

    def check(self, array: Array, name: str) -> None:
        """Raises unless `array` is of a kind that the methods below can take."""
        if not isinstance(array, self.array_type):
            raise wrong_type(array, name, f"a {self.array_type.__module__}.{self.array_type.__name__} like the others")

    @abc.abstractmethod
    def empty(self, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        """A row-major array, by default of like's dtype."""

    @abc.abstractmethod
    def copy(self, array: Array) -> Array:
        """A row-major copy in fresh memory."""

    def empty_like(self, array: Array) -> Array:
        """A dense array with the shape, the dtype and, if the library has strides, the memory order of `array`."""
        return self.empty(array, array.shape)

    def empty_rows_like(self, array: Array) -> Array:
        """As empty_like, but row-major where the last axis would not be the innermost."""
        return self.empty(array, array.shape)

    def will_write(self, array: Array, name: str) -> None:
        """Call before updating a caller's array in place: tells autograd, and refuses an immutable array."""
        self.check(array, name)

    def autocast(self, *arrays: Array) -> tuple[Array, ...]:
        """The arrays in autocast's dtype if it is on. None and whatever else it does not apply to pass through."""
        return arrays

    def run(self, operator: type[Operator], arrays: Arrays, options: tuple[Any, ...]) -> Arrays:
        """The operator's outputs, under autograd or a compiler if the library has one at work. Autograd takes time
        over each None, so optional arrays at the end may be left out if the passes allow for it."""
        return operator.forward(self, arrays, options, False)

    def needs_grad(self, *arrays: Array) -> bool:
        """Whether autograd must see a call on these arguments, any of which may be None."""
        return False

    def deterministic(self) -> bool:
        """Whether the library's own switch asks for the same bits on every run."""
        return False
