"""Flattens a lane's nested events into steps: the outermost operators that do work, each with its kernels."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from seqfuse._tracing import marks
from seqfuse._tracing.events import Inputs, Lane, Profile, Shape
from seqfuse._tracing.roles import Action, Role, role_of

_SCOPES = (Action.SCOPE, Action.NODE, Action.COMPILED, Action.FRAME)
_DECISIVE = (Action.FUSED, Action.SDPA_MATH, Action.MARK)
_FRAME = re.compile(r"(.*\.py)\((\d+)\): (.*)")
_LIBRARY_FILE = re.compile(r"(^|[/\\]site-packages[/\\])(torch|torch_npu|seqfuse)[/\\]")


class Span(NamedTuple):
    name: str
    start: float
    duration: float


class Context(NamedTuple):
    """What a step learns from the events around it."""

    location: str | None = None
    fused_sdpa_off: bool = False
    node: int | None = None  # within the backward pass, the sequence number of the operator being differentiated
    compiled: bool = False
    wrapper: Inputs = Inputs()  # the arguments of the enclosing autograd function or custom operator


@dataclasses.dataclass(slots=True)
class Step:
    name: str
    role: Role
    inputs: Inputs
    context: Context
    start: float
    duration: float  # on the host
    is_kernel: bool  # no operator of torch's launched it, or the profile does not say which
    kernels: list[Span] = dataclasses.field(default_factory=list)
    numbers: range = range(0)  # the sequence numbers of the autograd nodes that it made
    copies: list[Shape] = dataclasses.field(default_factory=list)
    mark: dict[str, str] | None = None  # seqfuse's own record

    @property
    def action(self) -> Action:
        return self.role.action

    @property
    def works(self) -> bool:
        """False for what only makes a view or allocates."""
        return bool(self.kernels) or self.action not in (Action.VIEW, Action.PICK)

    @property
    def device_time(self) -> float:
        return sum(kernel.duration for kernel in self.kernels)

    def spans(self, on_device: bool) -> list[Span]:
        name = self.mark.get("kernel", self.name) if self.mark else self.name
        return self.kernels if on_device else [Span(name, self.start, self.duration)]


def steps_of(profile: Profile, lane: Lane) -> Iterator[Step]:
    return _Walk(profile.kernels, lane).steps()


class _Walk:
    def __init__(self, kernels: Lane, lane: Lane) -> None:
        self.kernels, self.lane = kernels, lane
        self.order = lane.in_order()

    def steps(self) -> Iterator[Step]:
        lane, order = self.lane, self.order
        scopes: list[tuple[float, Context]] = [(float("inf"), Context())]  # each with its end
        place: dict[str, str] = {}
        position = 0
        while position < len(order):
            index = order[position]
            label, start, duration = lane.labels[index], lane.starts[index], lane.durations[index]
            action = label.role.action
            position += 1
            if action is Action.PLACE:
                place = marks.fields_of(label.name)
                continue
            while start + duration / 2 > scopes[-1][0]:
                scopes.pop()
            context = scopes[-1][1]
            if place and action not in (Action.VIEW, Action.COPY):  # the binding may do these before its call
                context = context._replace(location=place.get("at"), fused_sdpa_off="fused_sdpa_off" in place)
                place = {}
            if action in _SCOPES:
                scopes.append((start + duration, self._within(context, index)))
                continue

            end = position if label.on_device else self._end_of(position, start + duration)
            if action is Action.COMPILING:
                position = end
                continue
            step = Step(label.name, label.role, label.inputs, context, start, duration, label.on_device)
            if action is Action.SDPA or label.role.wrapper:
                inner = next((i for i in order[position:end] if lane.labels[i].role.action in _DECISIVE), None)
                if action is Action.SDPA and inner is not None and lane.labels[inner].role.action is not Action.MARK:
                    step.name, step.role = lane.labels[inner][:2]
                elif action is Action.SDPA or inner is not None:
                    scopes.append((start + duration, context._replace(wrapper=label.inputs)))
                    continue
            elif action is Action.MARK:
                step.mark = marks.fields_of(label.name)
                step.role = role_of("sf_" + step.mark.get("op", ""), True)
            self._gather(step, position - 1, end)
            position = end
            yield step

    def _end_of(self, position: int, finish: float) -> int:
        """Where the events inside an operator end. An event's middle decides, as times are rounded."""
        lane, order = self.lane, self.order
        while position < len(order) and lane.starts[order[position]] + lane.durations[order[position]] / 2 < finish:
            position += 1
        return position

    def _within(self, context: Context, index: int) -> Context:
        name, role, inputs, _ = self.lane.labels[index]
        if role.action is Action.NODE:
            return context._replace(node=self.lane.numbers[index], location=None)
        if role.action is Action.COMPILED:
            return context._replace(compiled=True)
        if role.action is Action.FRAME and not _LIBRARY_FILE.search(name) and (frame := _FRAME.match(name)):
            return context._replace(location=f"{frame[1]}:{frame[2]} in {frame[3]}")
        return context._replace(wrapper=inputs) if inputs.shapes else context

    def _gather(self, step: Step, begin: int, end: int) -> None:
        """Adds what happened inside a step."""
        lane, kernels = self.lane, self.kernels
        numbers = []
        for index in self.order[begin:end]:
            label, number = lane.labels[index], lane.numbers[index]
            if label.on_device:
                step.kernels.append(Span(label.name, kernels.starts[number], kernels.durations[number]))
            elif number >= 0:
                numbers.append(number)
            if label.role.action is Action.COPY and (label.on_device or label.name.lower() == "aten::clone"):
                step.copies += label.inputs.shapes[:1]
            if step.inputs.dtype is None and label.inputs.shapes and label.inputs.dtype:
                step.inputs = step.inputs._replace(dtype=label.inputs.dtype)  # einsum's is not recorded
        if numbers:
            step.numbers = range(min(numbers), max(numbers) + 1)
        if step.action is Action.VIEW and (step.copies or (step.kernels and not step.is_kernel)):
            step.role = Role(Action.COPY if step.copies else Action.PICK)  # a reshape or a cast that had to copy
