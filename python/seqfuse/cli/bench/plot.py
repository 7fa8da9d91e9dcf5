"""The results as a picture: a panel per pass, a group of bars per case."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from seqfuse._text import format_seconds
from seqfuse.cli.bench.measure import PASSES, Result


def plot(results: list[Result], machine: str, path: Path) -> None:
    results = [result for result in results if result.entries[0].passes]
    passes = [which for which in PASSES if any(which in each.entries[0].passes for each in results)] or ["forward"]
    groups = [[entry for entry in result.entries if entry.passes] for result in results]
    names = list(dict.fromkeys(entry.by for group in groups for entry in group))
    tops = [sum(len(group) + 1 for group in groups[:index]) for index in range(len(groups) + 1)]

    figure = Figure(figsize=(3 + 4.5 * len(passes), 1.6 + 0.17 * tops[-1]), layout="constrained")
    figure.suptitle(machine)
    panels = figure.subplots(1, len(passes), sharey=True, squeeze=False)[0]
    legend = {}
    for panel, which in zip(panels, passes, strict=True):
        for top, group in zip(tops, groups, strict=False):
            for row, entry in enumerate(group, top):
                if timing := entry.passes.get(which):
                    bar = panel.barh(row, timing.share_of_ceiling, height=0.9, color=f"C{names.index(entry.by)}")
                    panel.bar_label(bar, [format_seconds(timing.seconds)], padding=2, fontsize=7)
                    legend[entry.by] = bar
        panel.set(title=which, xlabel="share of the measured ceiling")
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.margins(x=0.15)
    centres = [top + (len(group) - 1) / 2 for top, group in zip(tops, groups, strict=False)]
    panels[0].set_yticks(centres, [f"{result.case.name} {result.case.dtype}" for result in results], fontsize=8)
    panels[0].set_ylim(max(tops[-1] - 1, 0), -1)
    if legend:
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=min(len(legend), 5))
    figure.savefig(path, dpi=150)
