"""Verifies one case: takes the measurements and judges them. Public fields are JSON."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import torch

import seqfuse
from seqfuse._calls import FORM
from seqfuse._text import format_seconds
from seqfuse.cli.bench import operators
from seqfuse.cli.bench.operators import Case, Contender, Operator
from seqfuse.cli.bench.timing import Ceilings
from seqfuse.cli.errors import UsageError, first_line
from seqfuse.cli.verify import measure
from seqfuse.cli.verify.measure import Amount, Error, Form, Skipped

OWN_DEVICES = ("cpu", "cuda")  # those that seqfuse has kernels for
LEAST_SPEEDUP = 2
_REPRESENTATIVE_S = 10e-6  # work that would take less at the device's ceilings is mostly the launch


@dataclasses.dataclass
class Check:
    status: Literal["pass", "fail", "skipped"]
    reason: str | None = None  # why it did not pass


@dataclasses.dataclass
class Result:
    case: Case
    passed: bool = False
    checks: dict[str, Check] = dataclasses.field(default_factory=dict)  # run, error, kernels and speed
    error: Error | None = None
    seqfuse: Form | None = None
    unfused: Form | None = None
    pytorch_best: Form | None = None
    bound: str | None = None
    flops: float | None = None
    rate: float | None = None
    share_of_ceiling: float | None = None
    reason: str | None = None  # why the plan did not take the device's fastest kernel


def verify(case: Case, ceilings: Ceilings, may_shrink: bool, progress: Callable[[str], None]) -> Result:
    """With `may_shrink`, the case is made smaller until its unfused form fits on the device."""
    operator = operators.find(case.op)
    result = Result(case, bound=operator.bound, checks={"run": Check("pass")})
    result.checks |= {name: Check("skipped", "seqfuse did not run") for name in ("error", "kernels", "speed")}
    try:
        _Verifier(result, operator, ceilings, lambda step: progress(f"{case.op}: {step}")).run(may_shrink)
    except Exception as error:  # one operator's failure is a result, and the others still run
        if not may_shrink and _is_the_shapes_fault(error):
            raise UsageError(f"--shape: {case.op} cannot take it: {first_line(error)}") from None
        result.checks["run"] = Check("fail", f"{type(error).__name__}: {first_line(error)}")
    result.passed = all(check.status != "fail" for check in result.checks.values())
    if case.device == "cuda":
        torch.cuda.empty_cache()
    return result


def _is_the_shapes_fault(error: Exception) -> bool:
    if isinstance(error, NotImplementedError):  # one that names no argument is about the build or the device
        return re.match(r"\w+: got ", str(error)) is not None
    return isinstance(error, (ValueError, MemoryError, torch.cuda.OutOfMemoryError))


@dataclasses.dataclass
class _Verifier:
    result: Result
    operator: Operator
    ceilings: Ceilings
    progress: Callable[[str], None]

    @property
    def case(self) -> Case:
        return self.result.case

    def run(self, may_shrink: bool) -> None:
        result, operator = self.result, self.operator
        name = operator.unfused if operator.unfused in operator.peers else "reference"
        contender = operator.peers.get(name, operator.reference)
        if self.case.device not in OWN_DEVICES:
            self._on_another_device(contender)
            return
        if may_shrink:
            result.case = next((each for each in measure.smaller(self.case) if self._fits(each, contender)), self.case)

        self.progress("seqfuse")
        ours, calls = self._ours()
        self.progress("the unfused form")
        result.unfused = unfused = self._baseline(name, contender, ours, profiled=True)
        self.progress("PyTorch's best")
        rivals = [form for form in (unfused, *self._rivals(ours)) if form.seconds is not None]
        result.pytorch_best = min(rivals, key=lambda form: form.seconds or 0, default=None)
        result.checks["kernels"] = judge_kernels(self.case, ours, calls)
        result.checks["speed"] = judge_speed(self.case, ours, unfused, calls, self.ceilings.measured)
        self._judge_error(self.case, contender)

    def _on_another_device(self, unfused: Contender) -> None:
        """Nothing is timed. The references run on the CPU, since the device may lack float64."""
        result, case = self.result, self.case
        on_cpu = dataclasses.replace(case, device="cpu")
        self.progress("seqfuse")
        inputs = [each.to(case.device) for each in measure.inputs_of(on_cpu, self.operator)]
        calls = measure.calls_of(self.operator.ours(case, *inputs))
        result.reason = "; ".join(dict.fromkeys(f"{call.kernel}, because {call.reason}" for call in calls)) or None
        result.checks["kernels"] = judge_kernels(case, Form("seqfuse"), calls)
        result.checks["speed"] = Check("skipped", "nothing is timed on this device")
        self._judge_error(on_cpu, unfused)

    def _judge_error(self, case: Case, unfused: Contender) -> None:
        result = self.result
        self.progress("float64")
        try:
            result.error = measure.error_of(case, self.operator, unfused, self.case.device)
            result.checks["error"] = judge_error(result.error)
        except Skipped as reason:
            result.checks["error"] = Check("fail", f"there is no float64 result to compare with: {reason}")

    def _fits(self, case: Case, contender: Contender) -> bool:
        try:
            measure.first_call(case, contender, measure.inputs_of(case, self.operator))
        except (Skipped, MemoryError, torch.cuda.OutOfMemoryError):
            return False
        return True

    def _ours(self) -> tuple[Form, list[seqfuse.Call]]:
        result, device = self.result, self.case.device
        run = self.operator.ours(self.case, *measure.inputs_of(self.case, self.operator))
        calls = measure.calls_of(run)
        seconds = measure.seconds_of(run, device)
        result.seqfuse = form = Form("seqfuse", seconds=seconds, ratio=1)
        measure.profile(form, run, device)
        # A GPU's workspace is written once and read once. A CPU's is a few tiles for each thread, and stays in cache.
        moved = sum(call.bytes + 2 * call.workspace_bytes * (device == "cuda") for call in calls)
        form.moved_bytes = Amount(int(moved), "estimated")
        result.flops = sum(call.flops for call in calls)
        result.rate = sum(getattr(call, self.operator.bound) for call in calls) / seconds
        result.share_of_ceiling = result.rate / self.ceilings[self.operator.bound]
        result.reason = "; ".join(dict.fromkeys(call.reason for call in calls if call.reason)) or None
        return form, calls

    def _baseline(self, name: str, contender: Contender, ours: Form, profiled: bool) -> Form:
        try:
            run, _, moved = measure.first_call(self.case, contender, measure.inputs_of(self.case, self.operator))
        except Skipped as reason:
            return Form(name, skipped=str(reason))
        seconds = measure.seconds_of(run, self.case.device)
        form = Form(name, seconds=seconds, ratio=seconds / (ours.seconds or 1))
        if profiled:
            form.moved_bytes = Amount(moved, "estimated")
            measure.profile(form, run, self.case.device)
        return form

    def _rivals(self, ours: Form) -> list[Form]:
        """The other ways to run the case with PyTorch's own operators. One that refuses it is no rival."""
        forms = []
        for name, peer in self.operator.peers.items():
            if name.startswith(("torch", "transformers")) and name != self.operator.unfused:
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")
                        forms.append(self._baseline(name, peer, ours, profiled=False))
                except (ImportError, RuntimeError, TypeError):  # the last from a torch too old for an option
                    continue
        return forms


def judge_error(error: Error) -> Check:
    if error.seqfuse is None:
        return Check("fail", "the result has the wrong shape, or a value that is not finite")
    if error.seqfuse > error.bound:
        return Check("fail", f"the result is wrong: its error is {error.seqfuse / error.bound:.3g} times the bound")
    return Check("pass")


def judge_kernels(case: Case, ours: Form, calls: Sequence[seqfuse.Call]) -> Check:
    """What seqfuse says that it ran must be what the profiler saw."""
    seen = {kernel.name for kernel in ours.kernels}
    if not calls:
        return Check("fail", "no kernel of seqfuse's ran")
    if form := next((call for call in calls if call.kernel == FORM), None):
        return Check("fail", f"it ran unfused, because {form.reason}")
    if case.device not in OWN_DEVICES:
        return Check("skipped", "the vendor's operator ran, and the profiler is not read on this device")
    if not seen and case.device == "cuda":
        return Check("fail", "torch's profiler saw no kernel at all: another profiler may be attached")
    if missing := [call.kernel for call in calls if call.kernel not in seen]:
        return Check("fail", f"the plan names {missing[0]}, which the profiler did not see")
    if ours._unfused_sites:
        return Check("fail", "the profiler saw an unfused form run as well")
    return Check("pass")


def judge_speed(
    case: Case, ours: Form, unfused: Form, calls: Sequence[seqfuse.Call], ceilings: Mapping[str, float]
) -> Check:
    if case.device == "cpu":
        return Check("skipped", "only an accelerator's speed is judged")
    if unfused.ratio is None:
        return Check("skipped", "the unfused form was skipped")
    if unfused.ratio >= LEAST_SPEEDUP:
        return Check("pass")
    least = max(sum(getattr(call, key) for call in calls) / ceilings[f"{key}_per_second"] for key in ("flops", "bytes"))
    if calls and least < _REPRESENTATIVE_S:
        return Check("skipped", f"too small to judge: {format_seconds(least)} of work at the device's ceilings")
    return Check("fail", f"under {LEAST_SPEEDUP}x the unfused form, likely because {_why_slow(ours, calls)}")


def _why_slow(ours: Form, calls: Sequence[seqfuse.Call]) -> str:
    busy = sum(kernel.seconds for kernel in ours.kernels)
    if not calls:
        return "no kernel of seqfuse's ran"
    if copied := [name for call in calls for name in call.copied]:
        return f"each call copies {', '.join(copied)} into a layout that the kernel can read"
    if seqfuse.get_setting("check") == "1" or seqfuse.get_setting("trace") == "1":
        return "SEQFUSE_CHECK or SEQFUSE_TRACE is set, which slows every call"
    if busy < (ours.seconds or 0) / 2:
        return f"its kernels take only {format_seconds(busy)}: the host is slow, or another process shares the GPU"
    if reason := next((call.reason for call in calls if call.reason), None):
        return f"the fastest kernel was ruled out: {reason}"
    return "another process shares the GPU, or this shape leaves most of it idle"
