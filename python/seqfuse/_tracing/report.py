"""The result of tracing, as an object and as text."""

import contextlib
import dataclasses
import textwrap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from seqfuse._text import counted, format_seconds, printable, shortened, table

if TYPE_CHECKING:
    from seqfuse._tracing.events import Profile
    from seqfuse._tracing.sites import Site

COLUMNS = ("#", "operation", "ran", "by", "shapes", "dtype", "calls", "time", "share")
_SHOWN_SITES = 30
_WIDTH = 120


@dataclasses.dataclass(kw_only=True)
class Trace:
    """What seqfuse.trace() saw. str() of it is the table that `seqfuse trace` prints."""

    sites: "list[Site]" = dataclasses.field(default_factory=list)  # by falling share of time
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def fused(self) -> bool:
        """Whether there is a site and every one ran fused."""
        return bool(self.sites) and all(site.fused for site in self.sites)

    def __str__(self) -> str:
        # Unfused sites are what a reader is after, so fused ones are the first to be left out.
        shown = sorted(sorted(enumerate(self.sites, 1), key=lambda pair: pair[1].fused)[:_SHOWN_SITES])
        heading, *rows = table([COLUMNS, *(row(number, site) for number, site in shown)])
        lines = [heading] if rows else []
        for line, (_, site) in zip(rows, shown, strict=True):
            lines.append(line)
            for label, text in details(site):
                first = f"     {label + ':':<9}"
                wrap = textwrap.TextWrapper(_WIDTH, first, " " * len(first), break_on_hyphens=False)
                lines += wrap.wrap(printable(text))
        if len(shown) < len(self.sites):
            lines.append(f"... and {len(self.sites) - len(shown):,} more, which the JSON lists")
        return "\n".join([*lines, *[""] * bool(lines), *(f"note: {note}" for note in self.notes), summary(self)])


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Profiles the block. When it ends, the Trace lists each attention, scan and delta-rule site in it, whoever's
    kernels ran, and whether it ran fused. It needs torch, and torch's profiler must not be running."""
    from seqfuse._tracing.recording import Recording

    result = Trace()
    with Recording(places=True) as recording:
        yield result
    vars(result).update(vars(analyse(recording.read())))


def analyse(profile: "Profile", progress: Callable[[str], None] = lambda text: None) -> Trace:
    from seqfuse._tracing.sites import find_sites

    return Trace(sites=find_sites(profile, progress), notes=profile.notes)


def summary(result: Trace) -> str:
    unfused = [site for site in result.sites if not site.fused]
    if not result.sites:
        return "No attention, scan or delta-rule site was found."
    if not unfused:
        return f"{counted(len(result.sites), 'site')}, all fused."
    shares = {clock: sum(site.share for site in unfused if site.clock == clock) for clock in ("device", "host")}
    taking = " and ".join(f"{share:.0%} of the {clock}'s time" for clock, share in shares.items() if share)
    return f"{len(unfused):,} of {counted(len(result.sites), 'site')} ran unfused{taking and ', taking '}{taking}."


def row(number: int, site: "Site") -> tuple[str, ...]:
    shapes = " ".join(f"{name}={'x'.join(map(str, shape))}" for name, shape in list(site.shapes.items())[:2])
    return (
        str(number),
        title(site),
        "fused" if site.fused else "UNFUSED",
        site.provider or site.form.replace("_", " "),
        shortened(shapes, 60) or "?",
        shortened(site.dtype or "?", 20),
        f"{site.calls:,}",
        format_seconds(site.seconds),
        f"{site.share:.0%}",
    )


def title(site: "Site") -> str:
    return site.op.replace("_", " ") + " backward" * site.backward


def details(site: "Site") -> list[tuple[str, str]]:
    told = site.backward and not site.fused  # its forward pass has the same reason and fix
    pairs = [
        ("at", site.location),
        ("kernel", ", ".join(dict.fromkeys(shortened(short_name(name), 70) for name in site.kernels))),
        ("why", None if told else site.reason),
        ("fix", None if told else site.fix),
        *(("warning", hint.message) for hint in site.warnings),
    ]
    return [(label, text) for label, text in pairs if text]


def short_name(kernel: str) -> str:
    """A C++ kernel's name without its return type, parameters and template arguments, if that leaves what it does."""
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "").replace("at::native::", "")
    stem = name.partition("<")[0].partition("(")[0]
    return name if stem.endswith(("elementwise_kernel", "device_kernel", "enable_if", "Kernel2")) else stem or name
