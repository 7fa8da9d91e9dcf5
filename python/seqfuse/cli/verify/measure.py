"""Measures one form of an operator: seqfuse's, the unfused one or one of PyTorch's. Public fields are JSON."""

import collections
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import seqfuse
from seqfuse._tracing.recording import Recording
from seqfuse._tracing.sites import find_sites
from seqfuse._tracing.steps import Span, steps_of
from seqfuse.cli.bench.operators import Case, Contender, Operator, Run
from seqfuse.cli.bench.timing import median_seconds
from seqfuse.cli.errors import first_line
from seqfuse.cli.verify.meter import DoesNotFit, Meter

_SLOW_S = 0.05  # a call that takes longer is timed twice, and the better counts
_SHRINKABLE = ("batch", "rows", "seq", "kv_seq")

# The relative errors that docs/delta-rule.md states for the chunked forms, whose sums are not a token loop's.
_CHUNKED_ERROR = {"bfloat16": 0.005, "float16": 0.00125, "float32": 2e-5}
_CHUNKED = ("gated_delta_rule", "ssd")


class Skipped(Exception):
    """A baseline cannot run this case. The message says why."""


@dataclasses.dataclass
class Amount:
    value: int
    basis: str  # "measured" or "estimated"


@dataclasses.dataclass
class Kernel:
    name: str
    calls: int
    seconds: float


@dataclasses.dataclass
class Form:
    by: str
    skipped: str | None = None
    seconds: float | None = None
    ratio: float | None = None  # these seconds over seqfuse's
    kernels: list[Kernel] = dataclasses.field(default_factory=list)  # as torch's profiler saw them
    peak_bytes: Amount | None = None
    moved_bytes: Amount | None = None
    _spans: list[Span] = dataclasses.field(default_factory=list)
    _unfused_sites: int = 0


@dataclasses.dataclass
class Error:
    """The largest difference from float64, over the largest value."""

    seqfuse: float | None  # None if it is not finite
    unfused: float
    bound: float
    shape: dict[str, Any]  # the case's, or a smaller one if float64 did not fit


def inputs_of(case: Case, operator: Operator) -> tuple[Tensor, ...]:
    """The same values each time, in fresh memory: a decode step overwrites its state."""
    with torch.random.fork_rng([torch.cuda.current_device()] if case.device == "cuda" else []), Meter(case.device):
        torch.manual_seed(0)
        return operator.inputs(case)


def first_call(case: Case, contender: Contender, inputs: tuple[Tensor, ...]) -> tuple[Run, Tensor, int]:
    """Runs a baseline once, within the free memory. Returns its call, its result and the bytes that it moved."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run = contender(case, *inputs)
            with Meter(case.device) as meter:
                return run, run(), meter.moved
    except (DoesNotFit, torch.cuda.OutOfMemoryError) as error:
        reason = f"it would not fit in memory: {first_line(error).partition('. GPU')[0]}"
    except NotImplementedError as error:
        reason = f"it would not fit in memory: {error}" if "GiB" in str(error) else first_line(error)
    raise Skipped(reason)  # outside the handlers, whose tracebacks hold the tensors


def smaller(case: Case) -> Iterator[Case]:
    """The case, then the same with its batch halved again and again, and then its length."""
    yield case
    for key in _SHRINKABLE:
        while (case.shape.get(key) or 0) > (1 if key == "batch" else 64):
            case = dataclasses.replace(case, shape={**case.shape, key: case[key] // 2})
            yield case


def seconds_of(run: Run, device: str) -> float:
    def once() -> float:
        wait: Callable[[], None] = torch.cuda.synchronize if device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - start

    first = once()
    best = min(first, once()) if first < 40 * _SLOW_S else first
    return best if best > _SLOW_S else median_seconds(run, device)


def profile(form: Form, run: Run, device: str) -> None:
    """Fills in what torch's profiler sees of one call."""
    with Recording(memory=True, gpu=device == "cuda") as recording:
        run()
    seen = recording.read()
    steps = (step for lane in seen.lanes() for step in steps_of(seen, lane) if step.works)
    form._spans = sorted((span for step in steps for span in step.spans(device == "cuda")), key=lambda s: s.start)
    form._unfused_sites = sum(not site.fused for site in find_sites(seen)) if form.by == "seqfuse" else 0
    times = collections.defaultdict(list)
    for span in form._spans:
        times[span.name].append(span.duration / 1e6)
    form.kernels = [Kernel(name, len(each), sum(each)) for name, each in times.items()]
    form.peak_bytes = Amount(seen.peak_bytes, "measured")


def error_of(case: Case, operator: Operator, unfused: Contender, device: str) -> Error:
    """At the case's shape, or else the largest of smaller() that fits in float64. seqfuse runs on `device`."""
    reason = ""
    for each in smaller(case):
        try:
            return _error_at(each, operator, unfused, device)
        except (Skipped, DoesNotFit, torch.cuda.OutOfMemoryError) as error:
            reason = first_line(error)
    raise Skipped(reason)


def _error_at(case: Case, operator: Operator, unfused: Contender, device: str) -> Error:
    inputs = inputs_of(case, operator)
    with Meter(case.device):
        wide = tuple(each.double() if each.is_floating_point() else each.clone() for each in inputs)
    exact = first_call(case, operator.reference, wide)[1]
    del wide
    plain = first_call(case, unfused, inputs)[1]
    moved = (each.to(device) for each in inputs_of(case, operator))
    ours = operator.ours(dataclasses.replace(case, device=device), *moved)().to(case.device)
    limits = torch.finfo(ours.dtype)
    with Meter(case.device):
        largest = max(float(exact.abs().max()), limits.smallest_normal)
        theirs = float((plain - exact).abs_().nan_to_num_(0, 0).max()) / largest  # an overflow earns no allowance
        error = float((ours - exact).abs_().max()) / largest if ours.shape == exact.shape else math.nan
    rounding = max(limits.eps, _CHUNKED_ERROR[case.dtype] if case.op in _CHUNKED else 0)
    return Error(error if math.isfinite(error) else None, theirs, 2 * theirs + rounding, dict(case.shape))


def calls_of(run: Run) -> list[seqfuse.Call]:
    with seqfuse.record_calls() as calls:
        run()
    return calls
