"""Times one case for seqfuse and each peer. These dataclasses are the JSON schema: fields are only ever added."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

import seqfuse
from seqfuse.cli.bench import operators
from seqfuse.cli.bench.operators import Case, Contender, Operator, Run
from seqfuse.cli.bench.timing import Ceilings, as_graph, median_seconds
from seqfuse.cli.errors import first_line

OURS = "seqfuse"
PASSES = ("forward", "backward")


@dataclasses.dataclass
class Timing:
    seconds: float
    rate: float  # seqfuse's count of FLOPs or bytes for the pass, over these seconds
    share_of_ceiling: float
    ratio: float  # these seconds over seqfuse's: above 1, seqfuse is the faster
    kernels: list[str]  # seqfuse's that ran; empty for a peer


@dataclasses.dataclass
class Entry:
    by: str
    status: Literal["ok", "unsupported", "failed"] = "ok"
    reason: str | None = None
    passes: dict[str, Timing] = dataclasses.field(default_factory=dict)
    peak_bytes: int | None = None  # GPU memory beyond the inputs, over a forward and a backward pass
    difference: float | None = None  # from seqfuse's output, relative, in the 2-norm


@dataclasses.dataclass
class Result:
    case: Case
    bound: str
    entries: list[Entry]  # seqfuse's is first

    @property
    def failed(self) -> bool:
        return self.entries[0].status == "failed"

    def speedup(self, which: str) -> float | None:
        """Over the fastest peer."""
        return min((entry.passes[which].ratio for entry in self.entries[1:] if which in entry.passes), default=None)


def measure(
    case: Case, ceilings: Ceilings, peers: list[str] | None, backward: bool, progress: Callable[[str], None]
) -> Result:
    operator = operators.find(case.op)
    contest = _Contest(case, operator, ceilings, backward and not operator.step, progress)
    entries = [contest.enter(OURS, operator.ours)]
    if entries[0].status == "ok":
        for name, peer in operator.peers.items():
            if peers is None or name in peers:
                entry = contest.enter(name, peer)
                if entry.reason != _ABSENT or peers is not None:
                    entries.append(entry)
    return Result(case, operator.bound, entries)


_ABSENT = "not installed, or not for this device"


@dataclasses.dataclass
class _Contest:
    """One case's contenders, on the same inputs. seqfuse goes first and sets what the others are compared with."""

    case: Case
    operator: Operator
    ceilings: Ceilings
    backward: bool
    progress: Callable[[str], None]
    output: Tensor | None = None
    work: dict[str, float] = dataclasses.field(default_factory=dict)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    def enter(self, name: str, contender: Contender) -> Entry:
        entry = Entry(name)
        try:
            with warnings.catch_warnings():
                if name != OURS:
                    warnings.simplefilter("ignore")
                self._measure(entry, contender)
        except (NotImplementedError, torch.cuda.OutOfMemoryError) as error:
            entry.status, entry.reason = "unsupported", first_line(error)
        except Exception as error:  # one contender's failure is a result, and the others still run
            absent = name != OURS and isinstance(error, ImportError)
            entry.status = "unsupported" if absent else "failed"
            entry.reason = _ABSENT if absent else f"{type(error).__name__}: {first_line(error)}"
        if self.case.device == "cuda":
            torch.cuda.empty_cache()
        return entry

    def _measure(self, entry: Entry, contender: Contender) -> None:
        torch.manual_seed(0)
        inputs = self.operator.inputs(self.case)
        run = contender(self.case, *inputs)
        for which, call in self._passes(entry, contender, run, inputs):
            self.progress(f"{entry.by} {which}")
            entry.passes[which] = self._time(which, call, entry.by == OURS)

    def _passes(
        self, entry: Entry, contender: Contender, run: Run, inputs: tuple[Tensor, ...]
    ) -> Iterator[tuple[str, Callable[[], Any]]]:
        self.progress(f"{entry.by} first call")
        entry.difference = self._compare(run())
        yield "forward", run
        if not self.backward:
            return
        leaves = [each.requires_grad_() for each in inputs if each.is_floating_point()]
        run = contender(self.case, *inputs)
        outputs = [run()]
        upstream = torch.randn_like(outputs[0])
        yield "backward", lambda: torch.autograd.grad(outputs, leaves, upstream, retain_graph=True)
        outputs.clear()
        if self.case.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            torch.autograd.grad(run(), leaves, upstream)
            entry.peak_bytes = torch.cuda.max_memory_allocated() - before

    def _compare(self, output: Tensor) -> float | None:
        if self.output is None:
            self.output = output.detach().to(torch.float32, copy=True)
            return None
        difference = float((output.detach().float() - self.output).norm() / self.output.norm())
        return difference if math.isfinite(difference) else 1.0

    def _time(self, which: str, call: Callable[[], Any], ours: bool) -> Timing:
        calls: list[seqfuse.Call] = []
        if ours:
            with seqfuse.record_calls() as calls:
                call()
            self.work[which] = sum(getattr(each, self.operator.bound) for each in calls)
        if self.operator.step and self.case.device == "cuda":
            call = as_graph(call)
        seconds = median_seconds(call, self.case.device)
        rate = self.work[which] / seconds
        ratio = seconds / self.seconds.setdefault(which, seconds)
        return Timing(seconds, rate, rate / self.ceilings[self.operator.bound], ratio, [each.kernel for each in calls])
