"""What every operator's tests share: the error bound, gradients, and memory that shows stray reads and writes."""

import dataclasses
import importlib
import inspect
import os

import pytest
import torch

import references
from seqfuse.frameworks.torch import FRAMEWORK


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str  # an instruction set, or "cuda"
    device: str  # "cpu" or "cuda"

    @property
    def is_cuda(self):
        return self.device == "cuda"


def randn(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, device=device, dtype=torch.complex64 if dtype.is_complex else torch.float32).to(dtype)


def widen(value):
    """A floating-point tensor in float64 (or complex128); anything else as it is."""
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.detach().to(torch.complex128 if value.is_complex() else torch.float64)
    return value


def all_changed(arguments, change):
    """The dict with change() applied to every tensor, index tensors too."""
    return {name: change(each) if torch.is_tensor(each) else each for name, each in arguments.items()}


def on_device(arguments, device):
    return all_changed(arguments, lambda each: each.to(device))


def changed(tensors, change, names=None):
    """The dict with change() applied to the tensors that it has of `names`, or to all but the int32 ones."""
    if names is None:
        names = [name for name, each in tensors.items() if torch.is_tensor(each) and each.dtype != torch.int32]
    return {name: change(each) if name in names else each for name, each in tensors.items()}


def assert_within_bound(actual, exact, plain, name="result", *, floor=0.0):
    """The library's error bound: against `exact` (float64), at most twice the largest error of `plain` (PyTorch in the
    same dtype), plus output rounding, taken as the dtype's epsilon times the largest value. Infinities must match.

    `floor` is added to the bound. It is for sums that cancel exactly on paper; say at the call where it comes from.
    """
    assert actual.shape == exact.shape, f"{name}: shape {tuple(actual.shape)}, expected {tuple(exact.shape)}"
    if actual.numel() == 0:
        return
    limits = torch.finfo(actual.dtype)
    actual, exact, plain = (widen(each).to(exact.device) for each in (actual, exact, plain))
    infinite = exact.isinf()
    errors = torch.where(infinite & (actual == exact), 0, actual - exact).abs()
    plain_errors = (plain - exact).abs().nan_to_num(nan=0, posinf=0)  # where plain overflows, it earns no allowance
    sizes = exact.abs().masked_fill(infinite, 0)
    error, plain_error, size = torch.stack([each.max() for each in (errors, plain_errors, sizes)]).tolist()
    bound = 2 * plain_error + limits.eps * max(size, limits.smallest_normal) + floor
    if not error <= bound:
        worst = tuple(int(i) for i in torch.unravel_index(errors.nan_to_num(nan=torch.inf).argmax(), errors.shape))
        raise AssertionError(
            f"{name}: error {error:.3g} exceeds {bound:.3g} (plain PyTorch's is {plain_error:.3g}) in "
            f"{int((~(errors <= bound)).sum())} of {errors.numel()} values; at {worst} of {tuple(errors.shape)} "
            f"got {actual[worst].item():.6g}, expected {exact[worst].item():.6g}"
        )


def assert_same_bits(actual, expected, name="result"):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    actual, expected = (
        each.detach().flatten().clone(memory_format=torch.contiguous_format) for each in (actual, expected)
    )
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)), f"{name}: the bits differ"


def assert_same_results(actual, expected):
    for name, value in expected.items():
        assert_same_bits(actual[name], value, name)


def assert_threads_change_no_bit(run):
    """`run` returns a dict of results on the CPU."""
    before, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 3, 5):
            torch.set_num_threads(count)
            results.append(run())
    finally:
        torch.set_num_threads(before)
    for each in results[1:]:
        assert_same_results(each, results[0])


def run_with_gradients(function, inputs, upstream):
    """Calls function(**inputs) and backpropagates `upstream`, a dict from each output's name to its gradient or None.

    Returns a dict of the outputs, and of the gradient "d<name>" of each floating-point tensor among the inputs.
    """
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    }
    outputs = function(**{**inputs, **leaves})
    outputs = dict(zip(upstream, outputs if isinstance(outputs, tuple) else (outputs,), strict=True))
    used = [name for name, gradient in upstream.items() if gradient is not None]
    gradients = torch.autograd.grad(
        [outputs[name] for name in used],
        list(leaves.values()),
        [upstream[name].to(outputs[name].dtype) for name in used],
        materialize_grads=True,
    )
    results = {name: output.detach() for name, output in outputs.items()}
    return results | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def run_reference(reference, inputs, upstream):
    """run_with_gradients, once for all instruction sets."""
    return references.once(run_with_gradients, reference, inputs, upstream)


def assert_matches_reference(function, reference, inputs, upstream, floors=None):
    """Holds every result of run_with_gradients to the error bound, and returns them."""
    actual = run_with_gradients(function, inputs, upstream)
    plain = run_reference(reference, inputs, upstream)
    exact = run_reference(reference, {name: widen(value) for name, value in inputs.items()}, upstream)
    for name, value in actual.items():
        assert_within_bound(value, exact[name], plain[name], name, floor=(floors or {}).get(name, 0.0))
    return actual


def found_in(package, path):
    """What a dotted path names below a package, as the package is importable now."""
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def signature_of(function):
    """Its parameters' names, each with its default unless that is None."""
    parameters = inspect.signature(function).parameters.values()
    return " ".join(p.name if p.default in (None, p.empty) else f"{p.name}={p.default}" for p in parameters)


def require_memory(device, gib):
    """Skips the test on a device that is too small for it."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (torch.cuda.mem_get_info()[1] if device == "cuda" else host) < gib << 30:
        pytest.skip(f"needs {gib} GiB of memory")


class PoisonedAllocator:
    """Stands in for the allocations that operators make for torch tensors. All bits set is NaN in every float type."""

    HELD_BYTES = 1 << 28

    def __init__(self, guard_bytes):
        self.guard_bytes = guard_bytes
        self.buffers = []

    def install(self, monkeypatch):
        monkeypatch.setattr(FRAMEWORK, "raw_allocator", None)  # workspaces then come from empty()
        for method in ("empty", "empty_like", "empty_rows_like"):
            allocate = getattr(FRAMEWORK, method)
            monkeypatch.setattr(
                FRAMEWORK, method, lambda *args, f=allocate, **kwargs: self.poisoned(f(*args, **kwargs))
            )

    def poisoned(self, tensor):
        """A tensor with the geometry of the dense `tensor`, full of NaN, between two guard bands."""
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return tensor
        if sum(len(buffer) for buffer in self.buffers) > self.HELD_BYTES:
            self.check(keep=16)  # the latest may belong to a call that is yet to run
        buffer = torch.full((tensor.nbytes + 2 * self.guard_bytes,), 0xFF, dtype=torch.uint8, device=tensor.device)
        self.buffers.append(buffer)
        offset = self.guard_bytes // tensor.element_size()
        return tensor.new_empty(0).set_(buffer.untyped_storage(), offset, tensor.shape, tensor.stride())

    def check(self, keep=0):
        count = max(len(self.buffers) - keep, 0)
        done, self.buffers = self.buffers[:count], self.buffers[count:]
        for device in {buffer.device for buffer in done} if self.guard_bytes else ():
            here = [buffer for buffer in done if buffer.device == device]
            bands = [band for buffer in here for band in (buffer[: self.guard_bytes], buffer[-self.guard_bytes :])]
            assert bool((torch.cat(bands) == 0xFF).all()), "a kernel wrote outside an output or its workspace"
