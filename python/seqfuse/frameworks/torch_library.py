"""Operators as torch.ops.seqfuse, for torch.compile, torch.export and dispatch modes. Eager calls do not come here.

An Operator NAME becomes three torch operators, or just the first if it has no gradient:

    NAME(arrays, options) -> outputs                                     under autograd it turns into the next two
    NAME_forward(arrays, options) -> outputs, kept results
    NAME_backward(saved, gradients, wanted, options) -> a gradient for each array

A torch operator can return neither None nor one tensor twice. Empty uint8 tensors stand in for both.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqfuse.frameworks.base import Arrays, Framework, Operator
from seqfuse.frameworks.torch_autograd import differentiable

_LIBRARY = torch.library.Library("seqfuse", "DEF")

# Results take the memory order of arguments, so a compiler has to keep the order that it traced.
_TAGS = (getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order), torch.Tag.pt2_compliant_tag)


def call(operator: type[Operator], arrays: Arrays, options: tuple[Any, ...]) -> Arrays:
    """The operator's outputs, through the dispatcher. torch.compile traces this function."""
    left_out = (None,) * (operator.arrays.count(",") + 1 - len(arrays))
    return _unpack(getattr(torch.ops.seqfuse, operator.name).default(*arrays, *left_out, *options))


def register_all(real: Framework, shapes: Framework) -> None:
    """Registers every Operator that has been defined: importing seqfuse defines them."""
    refuse = _define("refuse_gradient", "Tensor gradient, SymInt[] shape, ScalarType dtype, str message", 1)
    _LIBRARY.impl(refuse, _refuse, "CompositeExplicitAutograd")
    torch.library.register_fake(refuse, lambda like, shape, dtype, _: like.new_empty(shape, dtype=dtype), lib=_LIBRARY)
    for operator in Operator.__subclasses__():
        if operator.arrays:
            _Registration(operator, real, shapes)


class _Registration:
    def __init__(self, operator: type[Operator], real: Framework, shapes: Framework) -> None:
        self.operator, self.real, self.shapes = operator, real, shapes
        declared = operator.arrays.split(",")
        self.count = len(declared)
        self.written = [index for index, each in enumerate(declared) if "!" in each]

        name, arguments = operator.name, _join(operator.arrays, operator.options)
        self.inference = self.add(name, arguments, operator.outputs, partial(self.forward, False))
        _LIBRARY.impl(name, self.under_autograd, "Autograd")
        if operator.no_gradient:
            return
        results = operator.outputs + operator.kept
        self.training = self.add(f"{name}_forward", arguments, results, partial(self.forward, True))
        arguments = _join("Tensor?[] saved, Tensor?[] gradients, bool[] wanted", operator.options)
        self.gradients = self.add(f"{name}_backward", arguments, self.count, self.backward)
        self.apply = differentiable(operator, real, self.dispatch_forward, self.dispatch_backward)

    def add(self, name: str, arguments: str, results: int, kernel: Callable[..., Any]) -> Any:
        overload = _define(name, arguments, results)
        _LIBRARY.impl(name, partial(kernel, self.real), "CompositeExplicitAutograd")
        torch.library.register_fake(overload, partial(kernel, self.shapes), lib=_LIBRARY)
        return overload

    # The kernels.

    def forward(self, training: bool, framework: Framework, *arguments: Any) -> Any:
        arrays = arguments[: self.count]
        for index in self.written:
            if arrays[index] is not None:
                framework.will_write(arrays[index], self.inference._schema.arguments[index].name)
        return _pack(self.operator.forward(framework, arrays, arguments[self.count :], training), arrays[0])

    def backward(self, framework: Framework, saved: Arrays, gradients: Arrays, wanted: Any, *options: Any) -> Any:
        results = self.operator.backward(framework, tuple(saved), tuple(gradients), options, tuple(wanted))
        like = next(each for each in (*saved, *gradients) if each is not None)
        return _pack((*results, *[None] * (self.count - len(results))), like)

    # Autograd, above the kernels.

    def under_autograd(self, *arguments: Any) -> Any:
        arrays, options = arguments[: self.count], arguments[self.count :]
        if not (self.operator.outputs and self.real.needs_grad(*arrays)):
            return _below_autograd(self.inference, *arguments)
        if not self.operator.no_gradient:
            return _pack(self.apply(options, *arrays), arrays[0])
        refusal: Any = _NoGradient
        return refusal.apply(self.inference, self.operator.no_gradient, *arguments)

    def dispatch_forward(self, _: Framework, arrays: Arrays, options: tuple[Any, ...], training: bool) -> Arrays:
        return _unpack(_below_autograd(self.training, *arrays, *options))

    def dispatch_backward(self, _: Framework, saved: Arrays, gradients: Arrays, options: Any, wanted: Any) -> Arrays:
        return _unpack(_below_autograd(self.gradients, saved, gradients, wanted, *options))


class _NoGradient(torch.autograd.Function):
    """A compiler traces the backward pass whether or not it will run, so the error is left to an operator in it."""

    @staticmethod
    def forward(ctx: Any, overload: Any, message: str, *arguments: Any) -> Any:
        ctx.message = message
        ctx.kinds = [(each.shape, each.dtype) if getattr(each, "requires_grad", False) else None for each in arguments]
        return _below_autograd(overload, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> Any:
        refuse = torch.ops.seqfuse.refuse_gradient
        return None, None, *(kind and refuse(gradient, *kind, ctx.message) for kind in ctx.kinds)


def _refuse(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, message: str) -> Tensor:
    raise NotImplementedError(message)


def _define(name: str, arguments: str, results: int) -> Any:
    _LIBRARY.define(f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})", tags=_TAGS)
    return getattr(torch.ops.seqfuse, name).default


def _join(*lists: str) -> str:
    return ", ".join(filter(None, lists))


def _below_autograd(overload: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return overload(*arguments)


def _pack(results: Arrays, like: Tensor) -> Any:
    """None becomes a uint8 tensor of shape (0,), and a repeat of result i one of shape (0, i)."""
    packed = []
    for position, result in enumerate(results):
        earlier = [index for index in range(position) if result is not None and results[index] is result]
        packed.append(like.new_empty(0, *earlier[:1], dtype=torch.uint8) if result is None or earlier else result)
    return tuple(packed) if len(packed) > 1 else packed[0] if packed else None


def _unpack(packed: Any) -> Arrays:
    results: list[Tensor | None] = []
    for each in () if packed is None else (packed,) if isinstance(packed, Tensor) else packed:
        results.append(each if each.dtype != torch.uint8 else results[each.shape[1]] if each.ndim == 2 else None)
    return tuple(results)
