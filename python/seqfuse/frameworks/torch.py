"""PyTorch 2.4 and newer. Small calls are won or lost here, so hot methods are torch's own C functions if possible."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack, is_grad_enabled
from torch.amp.autocast_mode import is_autocast_available
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from seqfuse import _forms, _native
from seqfuse.frameworks import torch_library
from seqfuse.frameworks.base import Array, Arrays, Framework, Operator
from seqfuse.frameworks.torch_autograd import differentiable

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

_NO_DISPATCH = Tensor.__torch_dispatch__


def _any_tensor_requires_grad(*arrays: Array) -> bool:
    return any(isinstance(array, Tensor) and array.requires_grad for array in arrays)


_any_requires_grad = getattr(torch._C, "_any_requires_grad", _any_tensor_requires_grad)  # torch 2.4 lacks it


def _is_autocast_enabled_on_a_mac() -> bool:
    return torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")  # "any" leaves MPS out


_mps_autocasts = torch.backends.mps.is_built() and is_autocast_available("mps")
_is_any_autocast_enabled = _is_autocast_enabled_on_a_mac if _mps_autocasts else torch._C._is_any_autocast_enabled


def _increment_one_version(tensors: tuple[Tensor]) -> None:
    if not tensors[0].is_inference():
        torch.autograd.graph.increment_version(tensors[0])


_increment_versions: Any = torch._C._increment_version if torch.__version__ >= "2.10" else _increment_one_version


def _empty(like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
    return like.new_empty(shape, dtype=None if dtype is None else _DTYPES[dtype])


def _empty_rows_like(array: Tensor) -> Tensor:
    result = torch.empty_like(array)
    return result if result.stride()[-1:] == (1,) else array.new_empty(array.shape)


# Inductor's allocators parse no arguments and enter no dispatcher, so they take about half the time.
_allocators: Any = _native.allocators(
    (Tensor, torch.nn.Parameter),
    getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None),
    getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None),
    torch.cuda.device_count,
    getattr(torch._C, "_cuda_getDevice", None),
    _DTYPES,
    (_empty, torch.empty_like, _empty_rows_like),
)


class Torch(Framework):
    array_type = Tensor

    is_negated = staticmethod(Tensor.is_neg)
    threads = staticmethod(torch.get_num_threads)
    empty, empty_like, empty_rows_like = _allocators
    deterministic = staticmethod(torch._C._get_deterministic_algorithms)
    if hasattr(torch._C, "_cuda_getCurrentRawStream"):
        stream = staticmethod(torch._C._cuda_getCurrentRawStream)  # type: ignore[assignment]
    if hasattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc"):
        raw_allocator = (
            torch._C._cuda_getDevice,
            torch._C._cuda_cudaCachingAllocator_raw_alloc,
            torch._C._cuda_cudaCachingAllocator_raw_delete,
        )

    def export(self, array: Array, name: str, written: bool) -> object:
        self.check(array, name)
        if array.is_neg() or array.is_conj():
            if written:
                raise ValueError(f"{name}: got a lazily negated or conjugated view, expected one that can be written")
            array = array.resolve_conj().resolve_neg()
        try:
            return torch._C._to_dlpack(array)
        except (BufferError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{name}: got a tensor that DLPack refuses ({reason}), expected an ordinary one") from None

    def check(self, array: Array, name: str) -> None:
        if not isinstance(array, Tensor):
            super().check(array, name)
        if not (array.is_cuda or array.is_cpu):
            if array.is_meta:
                raise ValueError(f"{name}: got device meta, expected cpu or cuda, or another device that holds values")
            _forms.admit_other_devices()
        if array.layout is not torch.strided or array.is_nested:
            kind = "a nested tensor" if array.is_nested else f"layout {array.layout}"
            raise ValueError(f"{name}: got {kind}, expected a dense (strided) tensor")

    def copy(self, array: Array) -> Array:
        return array.detach().clone(memory_format=torch.contiguous_format)

    def will_write(self, array: Array, name: str) -> None:
        if type(array) is not Tensor:  # the binding refuses what else is wrong with a tensor
            self.check(array, name)
        if not self.is_traced(array):
            _increment_versions((array,))

    def autocast(self, *arrays: Array) -> tuple[Array, ...]:
        if is_dynamo_compiling() or _is_any_autocast_enabled():
            return tuple([_autocast(array) for array in arrays])
        return arrays

    def is_traced(self, array: Array) -> bool:
        """Whether a compiler, a dispatch mode or a tensor subclass has to see calls on `array` as torch operators."""
        return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0 or array.__torch_dispatch__ is not _NO_DISPATCH

    def run(self, operator: type[Operator], arrays: Arrays, options: tuple[Any, ...]) -> Arrays:
        if operator.arrays and self.is_traced(arrays[0]):
            return torch_library.call(operator, arrays, options)
        if (is_grad_enabled() and _any_requires_grad(*arrays)) or forward_ad._current_level >= 0:
            if _are_functorch_transforms_active():
                raise NotImplementedError(
                    f"{operator.name}: torch.func transforms are not supported; use torch.autograd"
                )
            return _under_autograd(operator)(options, *arrays)  # type: ignore[arg-type]
        return operator.forward(self, arrays, options, False)

    def needs_grad(self, *arrays: Array) -> bool:
        if is_dynamo_compiling():
            return torch.is_grad_enabled() and _any_tensor_requires_grad(*arrays)
        if is_grad_enabled() and _any_requires_grad(*arrays):
            return True
        return forward_ad._current_level >= 0  # autograd refuses a tangent that a direct call would drop


@functools.cache
def _under_autograd(operator: type[Operator]) -> Callable[..., Arrays]:
    return differentiable(operator, FRAMEWORK, operator.forward, None if operator.no_gradient else operator.backward)


def _autocast(array: Array) -> Array:
    if not isinstance(array, Tensor) or not array.is_floating_point() or array.dtype is torch.float64:
        return array
    device = "cuda" if array.is_cuda else "cpu" if array.is_cpu or array.is_meta else array.device.type
    is_on = (device in ("cuda", "cpu") or is_autocast_available(device)) and torch.is_autocast_enabled(device)
    return array.to(torch.get_autocast_dtype(device)) if is_on else array


class _Dispatched(Torch):
    """For a pass inside torch.ops.seqfuse, on real tensors or on fake ones."""

    def __init__(self, shapes_only: bool) -> None:
        self.shapes_only = shapes_only

    def checkpoints(self, like: Array, size: int) -> Array:
        return super().checkpoints(like, size + 2)  # a size that may be 0 or 1 makes a compiler specialise on it


if torch.version.hip:  # ROCm's tensors say "cuda", so check() cannot tell them from NVIDIA's
    _forms.admit_other_devices()

FRAMEWORK = Torch()
torch_library.register_all(_Dispatched(shapes_only=False), _Dispatched(shapes_only=True))
