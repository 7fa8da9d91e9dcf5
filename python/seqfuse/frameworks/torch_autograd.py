"""Operators as nodes of torch's autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from seqfuse.frameworks.base import Arrays, Framework, Operator


def differentiable(
    operator: type[Operator],
    framework: Framework,
    forward_pass: Callable[..., Arrays],
    backward_pass: Callable[..., Arrays] | None,
) -> Callable[..., Arrays]:
    """A function from (options, *arrays) to the operator's outputs that runs the two passes under autograd."""
    outputs, select = operator.outputs, operator.saved

    def forward(ctx: Any, options: tuple[Any, ...], *arrays: Any) -> Arrays:
        ctx.set_materialize_grads(False)
        ctx.options = options
        results = forward_pass(framework, arrays, options, True)
        ctx.save_for_backward(*select(arrays, results))
        return results[:outputs]

    def backward(ctx: Any, *gradients: Tensor | None) -> Arrays:
        if backward_pass is None:
            raise NotImplementedError(operator.no_gradient)
        saved = ctx.saved_tensors  # activation checkpointing lets them be read only once
        wanted = ctx.needs_input_grad[1:]
        arguments = framework, saved, gradients, ctx.options, wanted
        if is_grad_enabled():
            guard: Any = _FirstDerivative
            results = guard.apply(operator.name, lambda: backward_pass(*arguments), *saved, *gradients)
        else:
            results = backward_pass(*arguments)
        return (None, *results) + (None,) * (len(wanted) - len(results))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("Seqfuse" + operator.name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # Function.apply is a Python wrapper that serves torch.func and costs microseconds; this is the C function below.
    apply: Callable[..., Arrays] = super(torch.autograd.Function, function).apply
    return apply


class _FirstDerivative(torch.autograd.Function):
    """A backward pass under create_graph=True. Its results hang from all that they depend on, so that asking for a
    second derivative raises, where detached results would count as constants."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *dependencies: Tensor | None) -> Any:
        ctx.operator = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(f"{ctx.operator}: double backward is not supported")
