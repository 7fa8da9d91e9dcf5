"""Which shapes to time. cases.json maps operator, then device, then a case's name to its shape."""

import fnmatch
import json
from importlib import resources

from seqfuse.cli.bench import operators
from seqfuse.cli.bench.operators import Case
from seqfuse.cli.errors import UsageError

__all__ = ["Case", "custom", "select"]


def select(patterns: list[str], op: str | None, device: str, dtypes: list[str]) -> list[Case]:
    """The stored cases that match any pattern, or all of them, in each dtype."""
    stored = json.loads(resources.files("seqfuse.cli.bench").joinpath("cases.json").read_text())
    cases = [
        Case(name, each_op, device, dtype, {**operators.find(each_op).shape, **shape})
        for each_op, by_device in stored.items()
        if op in (None, each_op)
        for name, shape in by_device[device].items()
        for dtype in dtypes
    ]
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(case.name, pattern) for case in cases):
            raise UsageError(f"CASE: got {pattern!r}, expected to match a {device} case; --list prints them")
    return [case for case in cases if any(fnmatch.fnmatchcase(case.name, each) for each in patterns or ["*"])]


def custom(op: str, assignments: list[str], device: str, dtypes: list[str]) -> list[Case]:
    """The operator's default shape, changed by KEY=VALUE words, in each dtype."""
    shape = dict(operators.find(op).shape)
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        if key not in shape:
            raise UsageError(f"--shape: got {assignment!r}, expected KEY=VALUE with a key among {', '.join(shape)}")
        shape[key] = _parse(key, text, isinstance(shape[key], bool))
    return [Case("custom", op, device, dtype, shape) for dtype in dtypes]


def _parse(key: str, text: str, is_flag: bool) -> int | bool:
    if is_flag and text.lower() in ("true", "false", "1", "0"):
        return text.lower() in ("true", "1")
    if not is_flag and text.isdecimal() and 0 < int(text) < 2**31:
        return int(text)
    raise UsageError(f"--shape: got {key}={text}, expected {'true or false' if is_flag else 'a positive integer'}")
