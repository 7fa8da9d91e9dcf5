"""The results as text and as a page."""

import textwrap
from collections.abc import Mapping, Sequence

from seqfuse._text import counted, format_bytes, format_rate, format_seconds, shortened
from seqfuse._tracing.report import short_name
from seqfuse.cli import page
from seqfuse.cli.bench.report import shape_text
from seqfuse.cli.verify.checks import Result
from seqfuse.cli.verify.measure import Form

_WIDTH = 116


def text(result: Result, ceilings: Mapping[str, float]) -> str:
    lines = [f"{result.case.op}  {result.case.dtype}  {shape_text(result.case.shape)}"]
    for label, words in (*_findings(result, ceilings), ("verdict", _verdict(result))):
        lines += textwrap.wrap(words, _WIDTH, initial_indent=f"  {label:<9}", subsequent_indent=" " * 11)
    return "\n".join(lines)


def html(results: Sequence[Result], machine: str, verdict: str, ceilings: Mapping[str, float]) -> str:
    rows, points = [], []
    timelines = [page.tag("p", "One call under the profiler. Each pair has one scale.", class_="faint")]
    for number, result in enumerate(results, 1):
        case, title = result.case, f"{number}. {result.case.op}"
        cells = str(number), case.op, page.judged(_verdict(result), result.passed), case.dtype, shape_text(case.shape)
        rows.append((cells, _findings(result, ceilings)))
        if result.seqfuse is None or result.unfused is None:
            continue
        ours, unfused = page.Timeline("seqfuse", result.seqfuse._spans), page.Timeline("unfused", result.unfused._spans)
        timelines += [page.tag("h3", title), page.side_by_side([ours], [unfused])]
        for form in (result.seqfuse, result.unfused):
            if form.moved_bytes and form.seconds:
                work = result.flops or 0, form.moved_bytes.value, form.seconds
                points.append(page.Point(number, f"{title}, {form.by}", form is result.seqfuse, *work))
    sections = {
        "Verdicts": [page.verdict_table(("#", "operator", "verdict", "dtype", "shape"), rows)],
        "Timelines": timelines,
        "Roofline": page.roofline(points, ceilings),
    }
    return page.document("seqfuse verify", machine, verdict, all(result.passed for result in results), sections)


def _verdict(result: Result) -> str:
    failures = [check.reason or name for name, check in result.checks.items() if check.status == "fail"]
    return f"FAIL: {'; '.join(failures)}" if failures else "PASS"


def _findings(result: Result, ceilings: Mapping[str, float]) -> list[tuple[str, str]]:
    ours, unfused = result.seqfuse, result.unfused
    if ours is None or unfused is None:
        return [(label, words) for label, words in (("error", _error(result)), ("ran", result.reason)) if words]
    ceiling = format_rate(ceilings[f"{result.bound}_per_second"], result.bound)
    rate = format_rate(result.rate or 0, result.bound)
    yardstick = "copy" if result.bound == "bytes" else "matrix product"
    findings = [
        ("error", _error(result)),
        ("kernels", _kernels(ours, unfused, result.case.device)),
        ("why", result.reason),
        ("memory", f"{_amounts('peak', ours, unfused)}; {_amounts('moved', ours, unfused)}"),
        ("speed", _speed(result, ours, unfused)),
        ("ceiling", f"{rate}, {result.share_of_ceiling:.0%} of the {ceiling} of a large {yardstick}"),
    ]
    return [(label, words) for label, words in findings if words]


def _error(result: Result) -> str | None:
    if (error := result.error) is None:
        return None
    ours = "not finite" if error.seqfuse is None else f"{error.seqfuse:.1e}"
    shrunk = {key: value for key, value in error.shape.items() if value != result.case[key]}
    where = f"; at {shape_text(shrunk)}, for float64 to fit" if shrunk else ""
    return f"{ours} against float64 (unfused {error.unfused:.1e}, bound {error.bound:.1e}){where}"


def _kernels(ours: Form, unfused: Form, device: str) -> str:
    launched = [kernel.name for kernel in ours.kernels if not kernel.name.startswith("Memset")]
    names = ", ".join(shortened(short_name(name), 60) for name in launched[:6]) or "none"
    count = counted(sum(kernel.calls for kernel in unfused.kernels), "kernel" if device == "cuda" else "operator")
    return f"{names}, by torch's profiler" + f" (unfused: {count})" * (unfused.skipped is None)


def _amounts(which: str, ours: Form, unfused: Form) -> str:
    first, second = (getattr(form, f"{which}_bytes") for form in (ours, unfused))
    against = f" against {format_bytes(second.value)} unfused" if second else ""
    return f"{which} {format_bytes(first.value)}{against} ({first.basis})"


def _speed(result: Result, ours: Form, unfused: Form) -> str:
    best, check = result.pytorch_best, result.checks["speed"]
    if unfused.skipped:
        parts = [f"the unfused form was skipped, as {unfused.skipped}"]
    else:
        parts = [f"{_times(unfused)} the unfused form ({format_seconds(unfused.seconds or 0)})"]
    if best is unfused:
        parts[0] += ", which is PyTorch's best"
    elif best is not None:
        parts.append(f"{_times(best)} PyTorch's best ({best.by}, {format_seconds(best.seconds or 0)})")
    if check.status == "skipped" and result.case.device != "cpu" and not unfused.skipped:
        parts.append(check.reason or "")
    return f"{format_seconds(ours.seconds or 0)}: {'; '.join(parts)}"


def _times(form: Form) -> str:
    ratio = form.ratio or 0
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"
