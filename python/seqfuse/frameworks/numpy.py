"""NumPy, and what CuPy has in common with it."""

from collections.abc import Sequence
from typing import Any

import numpy

from seqfuse.frameworks.base import Array, Framework, wrong_type
from seqfuse.frameworks.dlpack import capsule_of


class NumPy(Framework):
    array_type: type = numpy.ndarray
    module: Any = numpy

    def check(self, array: Array, name: str) -> None:
        super().check(array, name)
        if hasattr(array, "mask"):
            raise wrong_type(array, name, "an array without a mask")

    def export(self, array: Array, name: str, written: bool) -> object:
        self.check(array, name)
        if not array.flags.writeable:
            if written:
                raise ValueError(f"{name}: got a read-only array, expected one that can be written")
            array = _writable_alias(array)
        return capsule_of(array, name)

    def empty(self, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        return self.module.empty(shape, dtype or like.dtype)

    def copy(self, array: Array) -> Array:
        return array.copy(order="C")

    def empty_like(self, array: Array) -> Array:
        return self.module.empty_like(array)

    def empty_rows_like(self, array: Array) -> Array:
        result = self.empty_like(array)
        return result if result.strides[-1:] == (result.itemsize,) else self.empty(array, array.shape)


def _writable_alias(array: Array) -> Array:
    """The same memory without the read-only flag, because NumPy before 2.1 exports no read-only array."""
    interface = {**array.__array_interface__, "data": (array.__array_interface__["data"][0], False)}
    return numpy.asarray(_Alias(array, interface))


class _Alias:
    def __init__(self, owner: Array, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


FRAMEWORK = NumPy()
