"""The HTML page: verdicts, timelines and a roofline plot, in one file with no script and nothing to fetch.

Every string reaches the page through tag(), which escapes all that is not already Markup.
"""

import collections
import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from seqfuse._text import counted, format_rate, format_seconds, printable, shortened
from seqfuse._tracing.report import short_name
from seqfuse._tracing.steps import Span

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --faint: #636c76; --rule: #d8dee4; --paper: #fff; --well: #f3f5f7;
  --good: #1a7f37; --bad: #cf222e }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --faint: #9198a1; --rule: #3d444d; --paper: #0d1117;
  --well: #1b212a; --good: #3fb950; --bad: #ff7b72 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1100px;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin: 0 } h3 { font-size: 1rem; margin: 1.5rem 0 .3rem }
h2 { font-size: 1.2rem; margin: 2.2rem 0 .5rem; border-bottom: 1px solid var(--rule) }
p { margin: .3rem 0 } .faint, th { color: var(--faint); font-weight: normal }
.good { color: var(--good); font-weight: 600 } .bad { color: var(--bad); font-weight: 600 }
.scroll { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem 1rem .25rem 0; vertical-align: top; overflow-wrap: normal }
tr.row td { border-top: 1px solid var(--rule) }
tr.detail td { font-size: .87rem; padding: 0 1rem .2rem 0; overflow-wrap: anywhere }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 0 2rem } .pair > * { min-width: 0 }
.timeline { display: block; width: 100%; height: 30px; background: var(--well) }
ul { list-style: none; padding: 0; margin: .3rem 0 .8rem; font-size: .8rem }
li { white-space: nowrap; overflow: hidden; text-overflow: ellipsis } li svg { margin-right: .4rem }
.roofline { width: 100%; max-width: 860px; font-size: 12px } .roofline text { fill: var(--ink) }
.roofline .grid { stroke: var(--rule) } .roofline .roof { stroke: var(--ink); stroke-width: 2; fill: none }
.roofline .good { fill: var(--good) } .roofline .bad { fill: var(--bad) } .roofline .key { fill: var(--paper) }
"""
_PALETTE = ("#3b82f6", "#f59e0b", "#10b981", "#a855f7", "#ec4899")
_REST = "#8b949e"
_MOST_BARS = 1500
_TIMELINE_WIDTH = 1000


class Markup(str):
    """HTML that tag() has made."""


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """In an attribute's name, "_" stands for "-", and a last one is dropped."""
    spelled = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(v))}"' for key, v in attributes.items())
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    return Markup(f"<{name}{spelled}>{''.join(map(_escaped, parts))}</{name}>")


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))


def document(title: str, subtitle: str, verdict: str, passed: bool, sections: Mapping[str, Iterable[Markup]]) -> str:
    top = tag("h1", title), tag("p", subtitle, class_="faint"), tag("p", judged(verdict, passed))
    body = tag("body", top, *((tag("h2", heading), *content) for heading, content in sections.items()))
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"{tag('title', title)}<style>{_STYLE}</style></head>{body}</html>\n"
    )


def judged(text: str, good: bool) -> Markup:
    return tag("span", text, class_="good" if good else "bad")


def verdict_table(columns: Sequence[str], rows: Iterable[tuple[Sequence[str], Sequence[tuple[str, str]]]]) -> Markup:
    """Each row is its cells, and labelled details to go beneath them. The first column numbers the rows."""
    lines = [tag("tr", (tag("th", column) for column in columns))]
    for cells, details in rows:
        lines.append(tag("tr", (tag("td", cell) for cell in cells), class_="row"))
        for label, text in details:
            detail = tag("td"), tag("td", label, class_="faint"), tag("td", text, colspan=len(columns) - 2)
            lines.append(tag("tr", detail, class_="detail"))
    return tag("div", tag("table", lines), class_="scroll")


class Timeline(NamedTuple):
    title: str
    spans: Sequence[Span]

    @property
    def extent(self) -> float:
        return max(span.start + span.duration for span in self.spans) - min(span.start for span in self.spans)


def side_by_side(fused: Sequence[Timeline], unfused: Sequence[Timeline]) -> Markup:
    """Two columns of timelines, all on one scale."""
    fused, unfused = ([each for each in column if each.spans] for column in (fused, unfused))
    scale = _TIMELINE_WIDTH / (max((each.extent for each in (*fused, *unfused)), default=0) or 1)
    columns = (
        tag("div", [_timeline(each, scale, good) for each in column] or tag("p", nothing, class_="faint"))
        for column, good, nothing in ((fused, True, "Nothing ran fused."), (unfused, False, "Nothing ran unfused."))
    )
    return tag("div", columns, class_="pair")


def _timeline(timeline: Timeline, scale: float, good: bool) -> Markup:
    times: dict[str, float] = collections.defaultdict(float)
    for span in timeline.spans:
        times[short_name(span.name)] += span.duration
    longest = sorted(times, key=times.__getitem__, reverse=True)[: len(_PALETTE)]
    colours = dict(zip(longest, _PALETTE, strict=False))

    origin, bars = min(span.start for span in timeline.spans), []
    for span in timeline.spans[:: math.ceil(len(timeline.spans) / _MOST_BARS)]:
        name = short_name(span.name)
        place = {"x": f"{(span.start - origin) * scale:.2f}", "width": f"{max(span.duration * scale, 1):.2f}"}
        tip = tag("title", f"{shortened(name, 120)}: {format_seconds(span.duration / 1e6)}")
        bars.append(tag("rect", tip, **place, height=1, fill=colours.get(name, _REST)))
    legend = (
        tag("li", _swatch(colours[name]), f"{format_seconds(times[name] / 1e6)}: {shortened(name, 160)}")
        for name in longest
    )
    summary = f"{format_seconds(timeline.extent / 1e6)} in {counted(len(timeline.spans), 'step')}"
    return tag(
        "div",
        tag("p", judged(timeline.title, good), " ", tag("span", summary, class_="faint")),
        tag("svg", bars, viewBox=f"0 0 {_TIMELINE_WIDTH} 1", preserveAspectRatio="none", class_="timeline"),
        tag("ul", legend),
    )


def _swatch(colour: str) -> Markup:
    return tag("svg", tag("rect", width=10, height=10, fill=colour), width=10, height=10)


class Point(NamedTuple):
    number: int  # of its row in the table
    title: str
    fused: bool
    flops: float
    bytes: float
    seconds: float


def roofline(points: Sequence[Point], ceilings: Mapping[str, float]) -> list[Markup]:
    """FLOP/s against FLOPs per byte, both logarithmic, under the two ceilings if they were measured."""
    points = [point for point in points if min(point.flops, point.bytes, point.seconds) > 0]
    if not points:
        return [tag("p", "No site has the shapes that it takes to count its work.", class_="faint")]
    logs = [(math.log10(p.flops) - math.log10(p.bytes), math.log10(p.flops) - math.log10(p.seconds)) for p in points]
    roof = [math.log10(ceilings[f"{key}_per_second"]) for key in ("flops", "bytes") if ceilings]
    xs, ys = zip(*logs, *([(roof[0] - roof[1], roof[0])] if roof else []), strict=True)
    left, right, bottom, top = (
        math.floor(min(xs) - 0.2),
        math.ceil(max(xs) + 0.4),
        math.floor(min(ys) - 0.2),
        math.ceil(max(ys) + 0.2),
    )

    def at(x: float, y: float) -> tuple[int, int]:
        return round(90 + 750 * (x - left) / (right - left)), round(390 - 380 * (y - bottom) / (top - bottom))

    def line(start: tuple[int, int], end: tuple[int, int]) -> Markup:
        return tag("line", x1=start[0], y1=start[1], x2=end[0], y2=end[1], class_="grid")

    def text(words: str, x: int, y: int, anchor: str, **more: object) -> Markup:
        return tag("text", words, x=x, y=y, text_anchor=anchor, **more)

    parts = [text("FLOPs per byte moved", 465, 430, "middle")]
    for x in range(left, right + 1):
        parts += [line(at(x, bottom), at(x, top)), text(f"{10.0**x:g}", at(x, bottom)[0], 408, "middle")]
    for y in range(bottom, top + 1):
        power = min(max(y // 3, 0), 5)
        label = f"{10.0 ** (y - 3 * power):g} {' kMGTP'[power].strip()}FLOP/s"
        parts += [line(at(left, y), at(right, y)), text(label, 84, at(left, y)[1] + 4, "end")]
    if roof:
        start = max(left, bottom - roof[1])
        corners = at(start, start + roof[1]), at(roof[0] - roof[1], roof[0]), at(right, roof[0])
        parts.append(tag("polyline", points=" ".join(f"{x},{y}" for x, y in corners), class_="roof"))
        rates = ", ".join(format_rate(ceilings[f"{key}_per_second"], key) for key in ("bytes", "flops"))
        parts.append(text(f"The roof, measured: {rates}", 96, 26, "start"))
    for point, place in zip(points, logs, strict=True):
        x, y = at(*place)
        tip = tag("title", f"{point.title}: {format_rate(point.flops / point.seconds, 'flops')}")
        round_mark = tag("circle", cx=x, cy=y, r=9, class_="good")
        square_mark = tag("rect", x=x - 8, y=y - 8, width=16, height=16, class_="bad")
        key = text(str(point.number), x, y + 4, "middle", class_="key")
        parts.append(tag("g", tip, round_mark if point.fused else square_mark, key))
    caption = "Circles ran fused and squares unfused, numbered as in the table. Bytes are estimates."
    caption += "" if roof else " There is no roof: the profile does not say what its device can do."
    return [tag("p", caption, class_="faint"), tag("svg", parts, viewBox="0 0 860 440", class_="roofline")]
