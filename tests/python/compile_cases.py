"""Checks of an operator under torch.compile and torch.library.opcheck, from a call of its public function."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from helpers import assert_same_bits


class Dispatched(TorchDispatchMode):
    """Lists the calls of torch.ops.seqfuse as (overload, copies of the arguments)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "seqfuse":
            self.calls.append((func, copies(args)))
        return func(*args, **(kwargs or {}))


def copies(arguments):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments)


def opcheck(function, *arguments):
    """Runs torch.library.opcheck on each operator that function(*arguments) calls, and returns their names."""
    with torch.no_grad(), Dispatched() as dispatched:
        function(*copies(arguments))
    assert dispatched.calls
    for overload, given in dispatched.calls:
        torch.library.opcheck(overload, given)
    return [overload._opname for overload, _ in dispatched.calls]


def observe(function, arguments):
    """The outputs, the arguments after the call, and the gradients of those that require one."""
    arguments = copies(arguments)
    outputs = [each for each in tree_leaves(function(*arguments)) if each is not None]
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    leaves = [each for each in tensors if each.requires_grad]
    if isinstance(function, torch.nn.Module):
        leaves += function.parameters()
    used = [each for each in outputs if each.requires_grad]
    torch.manual_seed(1)
    upstream = [torch.randn(each.shape, dtype=each.dtype, device=each.device) for each in used]
    return [*outputs, *tensors, *(torch.autograd.grad(used, leaves, upstream) if used else ())]


def assert_compiles(function, *calls, backend=None, compare=assert_same_bits):
    """One graph with no break serves all the calls, each a tuple of arguments, and observe() finds what it finds in
    eager mode. The back end is Inductor on a GPU, and aot_eager on the CPU."""
    on_gpu = any(getattr(each, "is_cuda", False) for each in tree_leaves(calls))
    backend = backend or ("inductor" if on_gpu else "aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=len(calls) > 1, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for arguments in calls:
            pairs = zip(observe(compiled, arguments), observe(function, arguments), strict=True)
            for actual, expected in pairs:
                compare(actual, expected)
