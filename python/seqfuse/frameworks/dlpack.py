"""Arrays of any other library, through the DLPack protocol and the array API standard."""

from collections.abc import Sequence
from typing import Any

from seqfuse.frameworks.base import Array, Framework

_HOST_DEVICES = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost


def capsule_of(array: Array, name: str, **options: int) -> object:
    try:
        try:
            return array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # a library from before DLPack 1.0
            return array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError) as error:
        given = f"an array of dtype {array.dtype}" if hasattr(array, "dtype") else "an array"
        raise ValueError(f"{name}: got {given} that DLPack refuses ({error}), expected one that it can lend") from None


class ArrayApi(Framework):
    """A library with the standard's namespace. The standard has no streams, so its arrays must be on the host."""

    def __init__(self, array_type: type, namespace: Any) -> None:
        self.array_type = array_type
        self.namespace = namespace

    def check(self, array: Array, name: str) -> None:
        super().check(array, name)
        _expect_host(array, name)

    def export(self, array: Array, name: str, written: bool) -> object:
        self.check(array, name)
        return capsule_of(array, name)

    def empty(self, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        element = like.dtype if dtype is None else getattr(self.namespace, dtype)
        return self.namespace.empty(tuple(shape), dtype=element, device=like.device)

    def copy(self, array: Array) -> Array:
        flat = self.namespace.asarray(self.namespace.reshape(array, (-1,)), copy=True)
        return self.namespace.reshape(flat, array.shape)


class Bare(Framework):
    """A library that lends arrays and offers no way to make one. Results are NumPy arrays."""

    def __init__(self, array_type: type) -> None:
        import numpy

        self.array_type = array_type
        self.numpy = numpy

    def check(self, array: Array, name: str) -> None:
        if not isinstance(array, self.numpy.ndarray):
            super().check(array, name)
        _expect_host(array, name)

    def export(self, array: Array, name: str, written: bool) -> object:
        self.check(array, name)
        return capsule_of(array, name)

    def empty(self, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        return self.numpy.empty(shape, dtype or self.numpy.from_dlpack(like).dtype)

    def empty_like(self, array: Array) -> Array:
        return self.empty(array, self.numpy.from_dlpack(array).shape)

    empty_rows_like = empty_like

    def copy(self, array: Array) -> Array:
        return self.numpy.from_dlpack(array).copy(order="C")


def framework_for(array: Array) -> Framework:
    if hasattr(array, "__array_namespace__"):
        return ArrayApi(type(array), array.__array_namespace__())
    return Bare(type(array))


def _expect_host(array: Array, name: str) -> None:
    device_type = int(array.__dlpack_device__()[0])
    if device_type not in _HOST_DEVICES:
        raise NotImplementedError(
            f"{name}: got DLPack device type {device_type}, expected the CPU; on a GPU, pass the array through "
            "torch.from_dlpack or cupy.from_dlpack, whose streams and allocators seqfuse can use"
        )
