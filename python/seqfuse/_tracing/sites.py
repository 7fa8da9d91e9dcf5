"""Gathers a profile's steps into sites. A site is one place in the program, with all the calls made from it."""

import collections
import dataclasses
import math
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence

from seqfuse._calls import FORM
from seqfuse._tracing import advice, marks
from seqfuse._tracing.advice import Hint
from seqfuse._tracing.events import Profile, Shape
from seqfuse._tracing.patterns import Match, find_unfused
from seqfuse._tracing.roles import Action, role_of
from seqfuse._tracing.steps import Span, Step, steps_of

_LONGEST_RUN = 50_000  # steps that are searched together
_LOOK_BACK = 6  # steps before a fused call that may have copied its inputs
_MOST_SITES = 10_000
_MOST_KERNELS = 8
_MOST_SPANS = 2000


@dataclasses.dataclass(kw_only=True)
class Site:
    """Its public fields are the JSON of `seqfuse trace`, which docs/trace.md describes. They are only ever added to."""

    op: str
    backward: bool
    fused: bool
    form: str
    provider: str | None = None
    location: str | None = None
    shapes: dict[str, Shape]
    dtype: str | None
    kernels: list[str] = dataclasses.field(default_factory=list)
    calls: int = 0
    clock: str = "host"
    seconds: float = 0
    share: float = 0
    reason: str | None = None
    fix: str | None = None
    warnings: list[Hint] = dataclasses.field(default_factory=list)

    # The first call, for the HTML page.
    _spans: list[Span] = dataclasses.field(default_factory=list, repr=False)
    _work: tuple[float, float, float] | None = dataclasses.field(default=None, repr=False)  # FLOPs, bytes, seconds


def find_sites(profile: Profile, progress: Callable[[str], None] = lambda text: None) -> list[Site]:
    """The sites, by falling share of time."""
    finder = _Finder(profile)
    for lane in profile.lanes():
        progress("finding the sites")
        finder.search(steps_of(profile, lane))
    return finder.finish()


class _Finder:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.sites: dict[Hashable, Site] = {}
        self.host_time = 0.0
        # Autograd numbers its nodes as the forward pass makes them, which ties backward steps to an unfused site.
        self.forward: list[tuple[range, Site, int]] = []
        self.node_numbers, self.node_host_times, self.node_device_times = array("q"), array("d"), array("d")

    def search(self, steps: Iterable[Step]) -> None:
        run: list[Step] = []
        recent: collections.deque[Step] = collections.deque(maxlen=_LOOK_BACK)
        call: list[Step] = []  # a peer's call can be several kernels
        for step in steps:
            self.host_time += step.duration
            if step.action is Action.VIEW:
                continue
            if call and not _continues(call, step):
                self._add_fused(call, recent)
                call = []
                recent.clear()
            if step.action is Action.FUSED:
                call.append(step)
            elif step.action is Action.SDPA_MATH:
                self._add_sdpa_math(step)
            elif step.context.node is not None and not step.numbers:  # with numbers, it is a recomputed forward step
                self.node_numbers.append(step.context.node)
                self.node_host_times.append(step.duration)
                self.node_device_times.append(step.device_time)
                continue
            elif step.action is not Action.LAYER:
                run.append(step)
                recent.append(step)
                if len(run) < _LONGEST_RUN:
                    continue
            elif not call:
                recent.clear()
            self._add_unfused(run)
            run = []
        if call:
            self._add_fused(call, recent)
        self._add_unfused(run)

    def finish(self) -> list[Site]:
        self._add_backward_passes()
        totals = {"host": self.host_time / 1e6, "device": math.fsum(self.profile.kernels.durations) / 1e6}
        for site in self.sites.values():
            site.share = site.seconds / totals[site.clock] if totals[site.clock] else 0
        return sorted(self.sites.values(), key=lambda site: -site.share)

    def _add_fused(self, steps: list[Step], before: Sequence[Step]) -> None:
        first, mark = steps[0], steps[0].mark or {}
        inputs = first.inputs if first.inputs.shapes else first.context.wrapper
        backward = any(step.role.backward for step in steps)  # it may begin by running forward kernels again
        is_form = mark.get("kernel") == FORM
        site = Site(
            op=first.role.op,
            backward=backward,
            fused=not is_form,
            form="pytorch_form" if is_form else "kernel",
            provider=first.role.provider,
            location=first.context.location,
            shapes=marks.shapes_of(mark) if mark else _named(first, inputs.shapes),
            dtype=mark.get("dtype", inputs.dtype),
            reason=mark.get("reason"),
        )
        names = [mark["kernel"]] if "kernel" in mark else []
        launched = [kernel.name for step in steps for kernel in step.kernels]
        names += [name for name in launched if role_of(name, True).action is Action.FUSED] or launched
        site.kernels = list(dict.fromkeys(names or [first.name]))[:_MOST_KERNELS]
        if not (backward or is_form):  # the layout of gradients is not the caller's choice
            site.warnings = _swapped_axes(first, site) + advice.hidden_copies(first, before, site.shapes)
        self._count(site, steps, 1, (_amount(mark.get("flops")), _amount(mark.get("bytes"))))

    def _add_sdpa_math(self, step: Step) -> None:
        shapes = _named(step, step.inputs.shapes)
        site = Site(
            op="attention", backward=False, fused=False, form="sdpa_math", shapes=shapes, dtype=step.inputs.dtype
        )
        site.location, site.warnings = step.context.location, _swapped_axes(step, site)
        site.reason, site.fix = advice.explain_sdpa_math(step)
        q, k = shapes.get("q", ()), shapes.get("k", ())
        self._count_unfused(site, [step], 1, _attention_work(q, (*q[:-1], *k[-2:-1]), site.dtype))

    def _add_unfused(self, run: list[Step]) -> None:
        for match in find_unfused(run) if len(run) > 1 else ():
            site = Site(
                op=match.op,
                backward=False,
                fused=False,
                form=match.form,
                location=_location(match),
                shapes=match.shapes,
                dtype=(match.steps[0] if match.op == "attention" else match.anchor).inputs.dtype,
            )
            site.reason, site.fix = advice.explain_unfused(match, self.profile.ascend)
            if len(scores := match.shapes.get("scores", ())) == 4:
                site.warnings = advice.swapped_axes(*scores[1:])
            work = _attention_work(match.shapes.get("q", ()), scores, site.dtype)
            self._count_unfused(site, match.steps, match.calls, work)

    def _count_unfused(self, site: Site, steps: Sequence[Step], calls: int, work: tuple[float, float]) -> None:
        site = self._count(site, steps, calls, work)
        numbers = [step.numbers for step in steps if step.numbers and step.context.node is None]
        if numbers and len(made := range(numbers[0].start, numbers[-1].stop)) > 1:
            self.forward.append((made, site, calls))

    def _count(self, site: Site, steps: Sequence[Step], calls: int, work: tuple[float, float]) -> Site:
        on_device = any(step.kernels for step in steps)
        seconds = sum(step.device_time if on_device else step.duration for step in steps) / 1e6
        site.clock = "device" if on_device else "host"
        known = self._known(site)
        if known is site:
            site._spans = [span for step in steps[:_MOST_SPANS] if step.works for span in step.spans(on_device)]
            site._work = (*work, seconds) if all((*work, seconds)) else None
        known.calls += calls
        known.seconds += seconds
        known.warnings += [hint for hint in site.warnings if all(hint.kind != each.kind for each in known.warnings)]
        return known

    def _known(self, site: Site) -> Site:
        """Only the first input's shape tells sites apart, so that a cache that grows does not make one per token."""
        kind = site.op, site.backward, site.form, site.provider, site.clock
        key = *kind, site.location, site.dtype, next(iter(site.shapes.values()), None), *site.kernels[:1]
        if key not in self.sites and len(self.sites) >= _MOST_SITES:
            self.profile.note(f"Past {_MOST_SITES:,} sites, calls of one kind were counted together.")
            return self.sites.setdefault(kind, site)
        return self.sites.setdefault(key, site)

    def _add_backward_passes(self) -> None:
        if not self.forward:
            return
        times: dict[str, dict[int, float]] = {clock: collections.defaultdict(float) for clock in ("host", "device")}
        for number, host, device in zip(self.node_numbers, self.node_host_times, self.node_device_times, strict=True):
            times["host"][number] += host
            times["device"][number] += device
        for numbers, site, calls in self.forward:
            by_node = times[site.clock]
            nodes = numbers if len(numbers) < len(by_node) else [number for number in by_node if number in numbers]
            if seconds := sum(by_node.get(number, 0) for number in nodes) / 1e6:
                blank = dataclasses.replace(site, backward=True, calls=0, seconds=0, warnings=[], _spans=[], _work=None)
                known = self._known(blank)
                known.calls += calls
                known.seconds += seconds


def _continues(call: list[Step], step: Step) -> bool:
    """Whether `step` belongs to the same fused call as the kernels so far. A kernel that comes again starts another."""
    first = call[0]
    if not (first.is_kernel and step.is_kernel and step.action is Action.FUSED and step.context == first.context):
        return False
    same_pass = first.context.node is not None or first.role.backward == step.role.backward
    return same_pass and step.role[:3] == first.role[:3] and all(step.name != each.name for each in call[:64])


def _named(step: Step, shapes: tuple[Shape, ...]) -> dict[str, Shape]:
    """Names the first inputs. PyTorch's backward operators take a gradient, then q, k and v."""
    if step.name.lower().startswith("aten::"):
        return dict(zip("qkv", shapes[step.role.backward :], strict=False))
    if step.role.op == "attention" and step.context.node is None:
        return dict(zip("qkv", shapes, strict=False))
    return {f"input{index}": shape for index, shape in enumerate(shapes[:3])}


def _swapped_axes(step: Step, site: Site) -> list[Hint]:
    q, k = site.shapes.get("q", ()), site.shapes.get("k", ())
    if len(q) != 4 or len(k) != 4:
        return []
    if (step.mark and "heads_first" not in step.mark) or site.provider == "flash-attn":
        return advice.swapped_axes(q[2], q[1], k[1])
    return advice.swapped_axes(q[1], q[2], k[2]) if step.mark or step.name.lower().startswith("aten::") else []


def _location(match: Match) -> str | None:
    return next((step.context.location for step in (match.anchor, *match.steps[::-1]) if step.context.location), None)


def _attention_work(q: Shape, scores: Shape, dtype: str | None) -> tuple[float, float]:
    """FLOPs, and bytes if the scores are written and read twice. Zeros if the shapes are unknown."""
    if len(q) < 2 or len(scores) < 2:
        return 0, 0
    count, size = math.prod(map(float, scores)), {"float32": 4, "float64": 8}.get(dtype or "", 2)
    work = 4 * count * q[-1], 4 * size * (count + math.prod(map(float, q)))
    return work if max(work) < 1e30 else (0, 0)


def _amount(text: str | None) -> float:
    return float(text) if text and text.isascii() and text.isdigit() and len(text) < 30 else 0
