"""Reads a Chrome trace: torch.profiler's, or the Ascend profiler's trace_view.json."""

import functools
import math
from array import array
from collections.abc import Hashable, Iterator
from typing import Any

from seqfuse._tracing.events import MAX_EVENTS, Inputs, Lane, Profile, ProfileError, Shape, dtype_name, parse_shapes
from seqfuse._tracing.json_stream import CutShort, EventStream

_OPERATORS = {"cpu_op", "operator", "user_annotation", ""}
_KERNELS = {"kernel", "gpu_memcpy", "gpu_memset"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "runtime"}
_ASCEND_WAITS = ("wait", "record", "model_execute", "profiling", "place_holder")  # task types that do no work
_MAX_STRAYS = 1000  # entries that are not events, before the first that is
_MAX_INPUTS = 32
_UNLINKED = -1


def read_chrome_trace(pieces: Iterator[str]) -> Profile:
    reader = _Reader()
    try:
        for count, event in enumerate(EventStream(pieces)):
            if count >= MAX_EVENTS:
                raise ProfileError(f"it has more than {MAX_EVENTS:,} events, which is the limit: profile fewer steps")
            if count > _MAX_STRAYS and not reader.events:
                break
            reader.add(event)
    except CutShort:
        if not reader.events:
            raise ProfileError("it is cut short before its first event") from None
        reader.profile.note(f"The file is cut short. Only its first {reader.events:,} events were read.")
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self.profile = Profile("chrome_trace")
        self.events = 0
        self._malformed = 0
        self._allocated = 0
        self._streams: list[Lane] = []  # of each kernel, which has its link as its number

        # A link is what a launch and its kernels share. On a GPU it is their correlation. On an NPU two flow events
        # share it, and the second has the kernel's stream and start.
        self._launches: dict[int, int] = {}  # from a link to an index into the next two
        self._launch_lanes: list[Lane] = []
        self._launch_times = array("d")
        self._arrivals: dict[int, int] = {}  # from the hash of a stream and a start to a link

    def add(self, event: Any) -> None:
        if not isinstance(event, dict):
            self._malformed += 1
            return
        if "ph" not in event:
            event = _lower_keys(event)
        phase = event.get("ph")
        if not isinstance(phase, str):
            self._malformed += 1
            return
        self.events += 1
        try:
            if phase in ("X", "x"):
                self._add_span(event)
            elif phase in ("s", "f", "S", "F") and str(event.get("name")).lower() == "torch_to_npu":
                self._add_flow(event, phase.lower() == "s")
            elif event.get("name") == "[memory]":
                self._allocated += int(event["args"]["Bytes"])
                self.profile.peak_bytes = max(self.profile.peak_bytes, self._allocated)
        except ProfileError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError):
            self._malformed += 1

    def finish(self) -> Profile:
        profile, kernels = self.profile, self.profile.kernels
        if not self.events:
            raise ProfileError('it has no events, expected a list of objects with a "ph" field')
        for index, stream in enumerate(self._streams):
            start, link = kernels.starts[index], kernels.numbers[index]
            if link == _UNLINKED:
                link = self._arrivals.get(hash((id(stream), start)), _UNLINKED)
            if (launch := self._launches.get(link)) is None:
                profile.launch(index, stream, start)
            else:
                profile.launch(index, self._launch_lanes[launch], self._launch_times[launch])
        if self._malformed:
            profile.note(f"{self._malformed:,} events had no valid name, time or duration, and were left out.")
        return profile

    def _add_span(self, event: dict[str, Any]) -> None:
        name, category = event["name"], str(event.get("cat", "")).lower()
        if not isinstance(name, str):
            raise TypeError
        if category == "python_function" and ".py(" not in name:
            return
        start, duration = float(event["ts"]), float(event["dur"])
        if not (abs(start) < 1e19 and 0 <= duration < 1e19):
            raise ValueError
        args = event.get("args")
        args = _lower_keys(args) if isinstance(args, dict) else {}
        if "task type" in args:
            self.profile.ascend = True
            if not any(word in str(args["task type"]).lower() for word in _ASCEND_WAITS):
                self._add_kernel(event, name, start, duration, args)
        elif category in _KERNELS:
            self._add_kernel(event, name, start, duration, args)
        elif category in _LAUNCHES:
            self._add_launch(_number(args.get("correlation")), event, start)
        elif category == "python_function" or (category in _OPERATORS and (category or "::" in name)):
            label = self.profile.label(name, _inputs(name, args), False)
            self._lane(event).add(label, start, duration, _number(args.get("sequence number")))

    def _add_kernel(self, event: dict[str, Any], name: str, start: float, duration: float, args: Any) -> None:
        label = self.profile.label(name, _inputs(name, args), True)
        stream = self._lane(event, "stream")
        self.profile.kernels.add(label, start, duration, _number(args.get("correlation")))
        self._streams.append(stream)

    def _add_flow(self, event: dict[str, Any], leaves: bool) -> None:
        link, when = abs(hash(str(event["id"]))) >> 1, float(event["ts"])
        if not math.isfinite(when):
            raise ValueError
        if leaves:
            self._add_launch(link, event, when)
        else:
            self._arrivals[hash((id(self._lane(event, "stream")), when))] = link

    def _add_launch(self, link: int, event: dict[str, Any], when: float) -> None:
        if link != _UNLINKED:
            self._launch_lanes.append(self._lane(event))
            self._launches[link] = len(self._launch_times)
            self._launch_times.append(when)

    def _lane(self, event: dict[str, Any], kind: str = "thread") -> Lane:
        key: Hashable = kind, str(event.get("pid"))[:40], str(event.get("tid"))[:40]
        return self.profile.lane(key)


def _lower_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in mapping.items()}


def _number(value: Any) -> int:
    return value if type(value) is int and 0 <= value < 2**63 else _UNLINKED


def _inputs(name: str, args: dict[str, Any]) -> Inputs:
    dims, types = args.get("input dims") or args.get("input shapes"), args.get("input type")
    if isinstance(dims, str):
        return _ascend_inputs(dims, str(types or args.get("input data types") or ""))
    if not isinstance(dims, list):
        return Inputs()
    typed = zip(dims, types, strict=False) if isinstance(types, list) else ()
    dtype = next((dtype_name(str(kind)) for shape, kind in typed if shape), None)
    inputs = Inputs(tuple(_shapes(dims)), dtype)
    if name.lower() != "aten::scaled_dot_product_attention":
        return inputs
    scalars, strides = args.get("concrete inputs"), args.get("input strides")
    rows = strides[:3] if isinstance(strides, list) else []
    return inputs._replace(
        scalars=tuple(str(each)[:40] for each in scalars[:_MAX_INPUTS]) if isinstance(scalars, list) else (),
        strided=any(isinstance(each, list) and each[-1:] not in ([], [1]) for each in rows),
    )


@functools.lru_cache(maxsize=4096)
def _ascend_inputs(dims: str, types: str) -> Inputs:
    return Inputs(parse_shapes(dims), dtype_name(types.partition(";")[0]))


def _shapes(dims: list[Any]) -> Iterator[Shape]:
    """A list of tensors, such as einsum's, counts as its tensors."""
    for each in dims[:_MAX_INPUTS]:
        if not each or not isinstance(each, list):
            continue
        if isinstance(each[0], list):
            yield from _shapes([inner for inner in each[:4] if inner and type(inner[0]) is int])
        elif len(each) <= 16 and all(type(size) is int and 0 <= size < 2**63 for size in each):
            yield tuple(each)
