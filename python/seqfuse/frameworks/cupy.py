"""CuPy. Calls run on the current stream of the arrays' device, and memory comes from CuPy's pool."""

from collections.abc import Sequence

import cupy

from seqfuse.frameworks.base import Array
from seqfuse.frameworks.dlpack import capsule_of
from seqfuse.frameworks.numpy import NumPy

_NO_SYNCHRONISATION = -1  # DLPack's word for it: the call runs on the stream that CuPy itself would use


class CuPy(NumPy):
    array_type = cupy.ndarray
    module = cupy

    def export(self, array: Array, name: str, written: bool) -> object:
        self.check(array, name)
        return capsule_of(array, name, stream=_NO_SYNCHRONISATION)

    def stream(self, device_index: int) -> int:
        with cupy.cuda.Device(device_index):
            return int(cupy.cuda.get_current_stream().ptr)

    def empty(self, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        with like.device:
            return super().empty(like, shape, dtype)

    def copy(self, array: Array) -> Array:
        with array.device:
            return super().copy(array)

    def empty_like(self, array: Array) -> Array:
        with array.device:
            return super().empty_like(array)


FRAMEWORK = CuPy()
