"""The results as a picture: a panel per pass, a line per case, and on it a mark for each contender."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from seqfuse._text import format_seconds
from seqfuse.cli.bench.measure import OURS, PASSES, Result

_STYLE: dict[Any, Any] = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "seqfuse"}  # text stays text
_PEER_SHAPES = "sD^v<>ph"  # so that no contender is known by its colour alone


@dataclasses.dataclass(frozen=True)
class Line:
    """One pass of one case."""

    floor: float  # the seconds that it would take at the ceiling
    seconds: Mapping[str, float]  # by contender


Cases = Mapping[str, Mapping[str, Line]]  # by the case's label, then by pass


def plot(results: Sequence[Result], machine: str, path: Path) -> None:
    several_dtypes = len({result.case.dtype for result in results}) > 1
    cases = {
        f"{result.case.name} {result.case.dtype}" if several_dtypes else result.case.name: _lines(result)
        for result in results
        if result.entries[0].passes
    }
    title = machine if several_dtypes else f"{machine}, {results[0].case.dtype}"
    draw(cases, title, "share of the measured ceiling", path)


def _lines(result: Result) -> dict[str, Line]:
    return {
        which: Line(
            ours.seconds * ours.share_of_ceiling,
            {entry.by: entry.passes[which].seconds for entry in result.entries if which in entry.passes},
        )
        for which, ours in result.entries[0].passes.items()
    }


def draw(cases: Cases, title: str, axis: str, path: Path) -> None:
    passes = [which for which in PASSES if any(which in lines for lines in cases.values())] or ["forward"]
    names = dict.fromkeys(name for lines in cases.values() for line in lines.values() for name in line.seconds)
    names.pop(OURS, None)
    marks: dict[str, dict[str, Any]] = {OURS: {"marker": "o", "color": "C0", "markersize": 6, "zorder": 3}}
    for index, (name, shape) in enumerate(zip(names, itertools.cycle(_PEER_SHAPES))):
        marks[name] = {"marker": shape, "color": f"C{index % 9 + 1}", "markersize": 6, "fillstyle": "none"}

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(2 + 4 * len(passes), 1.7 + 0.18 * len(cases)), layout="constrained")
        figure.suptitle(title)
        panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
        for panel, which in zip(panels, passes, strict=True):
            _fill(panel, {row: lines[which] for row, lines in enumerate(cases.values()) if which in lines}, marks)
            panel.set(title=which, xlabel=f"{axis}: further right is faster")
        panels[0].set_yticks(range(len(cases)), list(cases))
        panels[0].set(xlim=(0, None), ylim=(max(len(cases), 1) - 0.3, -0.7))
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def _fill(panel: Axes, lines: Mapping[int, Line], marks: Mapping[str, Mapping[str, Any]]) -> None:
    """The marks, and beside each line seqfuse's time and its ratio to the fastest peer's."""
    panel.axvline(1, color="0.5", linewidth=0.8)
    for name, mark in marks.items():
        shares = {row: line.floor / line.seconds[name] for row, line in lines.items() if name in line.seconds}
        panel.plot(list(shares.values()), list(shares), linestyle="none", label=name, clip_on=False, **mark)
    for row, line in lines.items():
        ours, peers = line.seconds[OURS], [seconds for name, seconds in line.seconds.items() if name != OURS]
        note = format_seconds(ours) + (f", {min(peers) / ours:.2f}x" if peers else "")
        panel.text(1.02, row, note, transform=panel.get_yaxis_transform(), va="center", fontsize=8)
    panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panel.grid(axis="y", color="0.9")
    panel.tick_params(axis="y", length=0)
    panel.spines[["left", "top", "right"]].set_visible(False)
