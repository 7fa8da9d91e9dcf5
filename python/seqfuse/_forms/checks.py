"""The library's own checks, for tensors that it cannot read: it plans a call on CPU tensors of the same geometry.

A plan never reads values, so those of index tensors are checked here, in the library's words.
"""

import collections
import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqfuse import _native
from seqfuse.frameworks import Array, Framework
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops._states import empty_checkpoints
from seqfuse.ops.selective_scan import checkpoint_elements


def check(op: str, device: torch.device, fields: dict[str, Any]) -> tuple[float, float]:
    """Raises what a CPU call would, and returns (flops, bytes)."""
    outlines = _Outlines(device)
    if isinstance(fields.get("checkpoints"), Tensor):
        shapes = {name: each.to("meta") for name, each in fields.items() if isinstance(each, Tensor)}
        fields = fields | {"checkpoints": outlines.own(checkpoints(outlines, shapes))}
    return _native.work_of(op, outlines, *fields.values())


def checkpoints(framework: Framework, fields: dict[str, Any]) -> Array:
    """Of the size that the library's plan of a scan asks for."""
    if "u" in fields:
        return framework.checkpoints(fields["u"], checkpoint_elements(fields["u"], fields["A"]))
    values, keys = ("v", "k") if "v" in fields else ("x", "B")
    return empty_checkpoints(framework, fields[values], fields[keys])


def boundaries(name: str, tensor: Tensor, tokens: int) -> list[int]:
    values: list[int] = tensor.tolist()
    if values[0] != 0:
        raise ValueError(f"{name}: got {values[0]} at position 0, expected 0")
    for position, (before, value) in enumerate(itertools.pairwise(values), 1):
        if value < before:
            raise ValueError(
                f"{name}: got {value} after {before} at position {position}, expected values that never fall"
            )
    if values[-1] > tokens:
        raise ValueError(f"{name}: got {values[-1]} at the end, expected at most the {tokens} tokens given")
    return values


def slots(name: str, tensor: Tensor, count: int) -> list[int]:
    values: list[int] = tensor.tolist()
    if (last := max(values, default=-1)) >= count:
        raise ValueError(f"{name}: got slot {last}, expected one under {count}, or a negative one for padding")
    if twice := [slot for slot, times in collections.Counter(values).items() if slot >= 0 and times > 1]:
        raise ValueError(f"{name}: got slot {min(twice)} twice, expected each at most once")
    return values


def between(name: str, value: int, position: int | tuple[int, int], least: int, most: int, meaning: str = "") -> int:
    if not least <= value <= most:
        place = f"position {position}" if isinstance(position, int) else position
        raise ValueError(f"{name}: got {value} at {place}, expected {least} to {most}{meaning}")
    return value


class _DLTensor(ctypes.Structure):
    """DLPack's DLManagedTensor, with its inner structs laid out flat."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_CPU = 1
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_OPAQUE = 3
_CAPSULE_NAME = b"dltensor"  # a capsule keeps the pointer, so this must stay alive
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class _Outlines(Framework):
    """Describes tensors of one device to the binding as if they were on the CPU. It serves one call."""

    array_type = Tensor

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._own: list[Tensor] = []  # meta tensors, in place of copies and checkpoints
        self._described: list[_DLTensor] = []

    def own(self, tensor: Tensor) -> Tensor:
        self._own.append(tensor)
        return tensor

    def export(self, array: Array, name: str, written: bool) -> object:
        if not any(array is each for each in self._own):
            FRAMEWORK.check(array, name)
            if array.device != self._device:
                raise ValueError(f"{name}: got device {array.device}, expected {self._device} like the others")
        try:
            address = array.data_ptr() or id(array)  # compared, to find outputs that are inputs too, but never read
        except RuntimeError:  # inside torch.vmap
            raise ValueError(f"{name}: got a tensor without storage, expected an ordinary one") from None
        sizes = ctypes.c_int64 * array.ndim
        described = _DLTensor(
            data=address,
            device_type=_CPU,
            ndim=array.ndim,
            code=_CODES.get(str(array.dtype).removeprefix("torch.").rstrip("0123456789"), _OPAQUE),
            bits=8 * array.itemsize,
            lanes=1,
            shape=sizes(*array.shape),
            strides=sizes(*array.stride()),
        )
        self._described.append(described)
        return _new_capsule(ctypes.addressof(described), _CAPSULE_NAME, None)

    def empty(self, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
        return torch.empty(tuple(shape), dtype=getattr(torch, dtype) if dtype else like.dtype, device="meta")

    def copy(self, array: Array) -> Array:
        return self.own(self.empty(array, array.shape))

    def dense_copy(self, array: Array, op: str, reason: str) -> Array:
        return self.copy(array)  # in silence, since the forms read any layout
