"""Watches plain PyTorch code: counts the bytes that it moves, and stops it before it runs out of memory."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from seqfuse._text import format_bytes
from seqfuse.cli.host import available_memory

_UNCHECKED_BYTES = 64 << 20  # allocated between two looks at the free memory
_HEADROOM = 2  # for an operator's own temporaries, and so as to leave the machine usable


class DoesNotFit(MemoryError):
    pass


class Meter(TorchDispatchMode):
    """Each operator counts as reading its inputs and writing its results once, as if no cache held them. A GPU's
    allocator raises when memory runs out. On a CPU the system would kill the process, so there this raises first."""

    def __init__(self, device: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.moved = 0
        self._guards = device == "cpu"
        self._unchecked = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and importing the compiler takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if func.is_view or name == "_unsafe_view":
            return func(*args, **kwargs or {})
        inputs = list(_tensors(args))
        if self._guards and not name.endswith("_"):
            self._expect(_result_bytes(func, name, args, inputs, (kwargs or {}).get("dtype")))
        result = func(*args, **kwargs or {})
        if "empty" not in name:
            self.moved += sum(map(_distinct_bytes, (*inputs[name in ("copy_", "fill_") :], *_tensors([result]))))
        return result

    def _expect(self, size: int) -> None:
        self._unchecked += size
        if self._unchecked > _UNCHECKED_BYTES:
            self._unchecked = 0
            if _HEADROOM * max(size, _UNCHECKED_BYTES) > (free := available_memory()):
                raise DoesNotFit(f"its next tensor is {format_bytes(size)}, and {format_bytes(free)} is free")


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _result_bytes(func: Any, name: str, args: Any, inputs: list[Tensor], dtype: torch.dtype | None) -> int:
    """Exact for the operators whose result can dwarf their inputs: factories, products and broadcasts."""
    size = dtype.itemsize if dtype else max((each.element_size() for each in inputs), default=4)
    if not inputs or name.startswith("new_"):
        return size * math.prod(next((each for each in args if isinstance(each, list | tuple)), ()))
    if name in ("mm", "bmm"):
        return size * math.prod(inputs[0].shape[:-1]) * inputs[1].shape[-1]
    if torch.Tag.pointwise in func.tags:
        axes = range(1, max(each.ndim for each in inputs) + 1)
        return size * math.prod(max(each.shape[-axis] for each in inputs if each.ndim >= axis) for axis in axes)
    return size * sum(each.numel() for each in inputs)
