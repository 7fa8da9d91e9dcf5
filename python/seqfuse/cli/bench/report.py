"""The results as text, a case at a time."""

import statistics
from collections.abc import Mapping
from typing import Any

from seqfuse._text import format_rate, format_seconds
from seqfuse.cli.bench.measure import OURS, PASSES, Entry, Result
from seqfuse.cli.bench.operators import Case
from seqfuse.cli.machine import machine_line
from seqfuse.cli.output import Output

_NOTABLE_DIFFERENCE = 0.05  # beyond any rounding: the two do not compute the same thing
_ROW = "  {:<9} {:<22} {:>10} {:>14} {:>8} {:>8}  {}"


def heading(case: Case) -> str:
    return f"{case.name}  {case.dtype}  {case.op} {shape_text(case.shape)}"


def shape_text(shape: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}".lower().replace(" ", "") for key, value in shape.items() if value is not None)


class Table:
    def __init__(self, output: Output, machine: dict[str, Any], total: int) -> None:
        self._print = output.print
        self.total = total
        self.started = 0
        self._print(machine_line(machine))
        self._print("ratio: the time over seqfuse's, so above 1 seqfuse is the faster")

    def start(self, case: Case) -> None:
        self.started += 1
        self._print(f"\n[{self.started}/{self.total}] {heading(case)}")

    def add(self, result: Result) -> None:
        if result.entries[0].passes:
            self._print(_ROW.format("pass", "by", "time", "rate", "ceiling", "ratio", "kernel"))
        for which in PASSES:
            for entry in result.entries:
                if which in entry.passes:
                    self._print(_row(which, entry, result.bound))
        peaks = [f"{each.by} {each.peak_bytes / 2**20:.0f}" for each in result.entries if each.peak_bytes is not None]
        if peaks:
            self._print(f"  peak MiB: {', '.join(peaks)}")
        for entry in result.entries:
            if entry.status != "ok":
                self._print(f"  {entry.by}: {'FAILED' if entry.status == 'failed' else 'skipped'}: {entry.reason}")
            if (entry.difference or 0) > _NOTABLE_DIFFERENCE:
                self._print(f"  {entry.by}: its output differs from seqfuse's by {entry.difference:.0%}")

    def finish(self, results: list[Result], ceilings: dict[str, float]) -> None:
        self._print()
        for key, rate in ceilings.items():
            bound = key.partition("_")[0]
            self._print(
                f"ceiling: {format_rate(rate, bound)}, a large {'copy' if bound == 'bytes' else 'matmul'} in torch"
            )
        for op in dict.fromkeys(result.case.op for result in results):
            for which in PASSES:
                ratios = [ratio for each in results if each.case.op == op and (ratio := each.speedup(which))]
                if ratios:
                    spread = f" (geometric mean of {len(ratios)}; worst {min(ratios):.2f}x)" if ratios[1:] else ""
                    self._print(f"{op} {which}: {statistics.geometric_mean(ratios):.2f}x the fastest peer{spread}")


def _row(which: str, entry: Entry, bound: str) -> str:
    timing = entry.passes[which]
    return _ROW.format(
        which if entry.by == OURS else "",
        entry.by,
        format_seconds(timing.seconds),
        format_rate(timing.rate, bound),
        f"{timing.share_of_ceiling:.0%}",
        "" if entry.by == OURS else f"{timing.ratio:.2f}x",
        ", ".join(dict.fromkeys(timing.kernels)),
    ).rstrip()
