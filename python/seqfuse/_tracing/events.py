"""A profile in memory, whatever file it came from. Millions of events must fit, so they are kept in columns."""

import dataclasses
from array import array
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from seqfuse._tracing.roles import Role, role_of

Shape = tuple[int, ...]

MAX_EVENTS = 20_000_000
_MAX_LABELS = 200_000
_MAX_NAME = 1000
_NO_NUMBER = -1


class ProfileError(ValueError):
    """A profile cannot be read. The message names the cause."""


class Inputs(NamedTuple):
    """What the profiler recorded of an operator's arguments. All is empty without record_shapes=True."""

    shapes: tuple[Shape, ...] = ()  # of the tensors that have any axis
    dtype: str | None = None  # of the first
    scalars: tuple[str, ...] = ()  # for PyTorch's attention only: each argument that is not a tensor, by position
    strided: bool = False  # for PyTorch's attention only: the last axis of q, k or v is not contiguous


class Label(NamedTuple):
    """What many events share."""

    name: str
    role: Role
    inputs: Inputs
    on_device: bool


class Lane:
    """The events of one thread or stream, in any order. Times are in microseconds."""

    def __init__(self) -> None:
        self.labels: list[Label] = []
        self.starts = array("d")
        self.durations = array("d")
        self.numbers = array("q")  # of an operator, its autograd sequence number; of a launch, its kernel's index

    def add(self, label: Label, start: float, duration: float, number: int = _NO_NUMBER) -> None:
        self.labels.append(label)
        self.starts.append(start)
        self.durations.append(duration)
        self.numbers.append(number)

    def in_order(self) -> "array[int]":
        """Indices by time, each event before those that it encloses."""
        order = sorted(range(len(self.labels)), key=self.durations.__getitem__, reverse=True)
        order.sort(key=self.starts.__getitem__)
        return array("L", order)


@dataclasses.dataclass
class Profile:
    """Operators by thread, with each kernel among them at the moment of its launch."""

    format: str
    ascend: bool = False
    peak_bytes: int = 0  # the most that was allocated since the start, if allocations were recorded
    notes: list[str] = dataclasses.field(default_factory=list)
    kernels: Lane = dataclasses.field(default_factory=Lane)  # with their times on the device
    _lanes: dict[Hashable, Lane] = dataclasses.field(default_factory=dict)
    _labels: dict[tuple[str, Inputs, bool], Label] = dataclasses.field(default_factory=dict)

    def lane(self, key: Hashable) -> Lane:
        if key not in self._lanes:
            if len(self._lanes) >= _MAX_LABELS:
                raise ProfileError(f"it has more than {_MAX_LABELS:,} threads and streams, which is the limit")
            self._lanes[key] = Lane()
        return self._lanes[key]

    def lanes(self) -> Iterator[Lane]:
        return iter(self._lanes.values())

    def label(self, name: str, inputs: Inputs, on_device: bool) -> Label:
        key = name[:_MAX_NAME], inputs, on_device
        if key not in self._labels:
            role = role_of(key[0], on_device)
            if len(self._labels) >= _MAX_LABELS:
                self.note(f"Past {_MAX_LABELS:,} distinct names and shapes, events kept only their kind.")
                key = f"({role})", Inputs(), on_device
            self._labels.setdefault(key, Label(key[0], role, key[1], on_device))
        return self._labels[key]

    def launch(self, kernel: int, lane: Lane, when: float) -> None:
        """Places a kernel among a thread's operators or, if its launch is unknown, in a lane of its stream."""
        lane.add(self.kernels.labels[kernel], when, 0, kernel)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


_DTYPES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
}


def dtype_name(recorded: str) -> str | None:
    """torch's name for a dtype that a profiler calls "c10::Half" or "DT_BF16"."""
    name = recorded.strip().lower().removeprefix("c10::").removeprefix("dt_")[:40]
    return None if name in ("", "n/a", "tensorlist", "scalar", "scalarlist") else _DTYPES.get(name, name)


def parse_shapes(text: str) -> tuple[Shape, ...]:
    """The Ascend profiler's form: "2,128,64;2,64,128", with nothing between semicolons for a scalar."""
    parts = (part.strip("\"'[] \t\r\n").split(",") for part in text[:_MAX_NAME].split(";"))
    shapes = ([size.strip() for size in part] for part in parts)
    return tuple(tuple(map(int, shape)) for shape in shapes if all(s.isdecimal() and len(s) < 19 for s in shape))
