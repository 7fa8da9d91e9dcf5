"""What the commands share: their output flags, progress, colour and the top of their JSON."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import seqfuse
from seqfuse.cli.errors import UsageError

SCHEMA_VERSION = 1  # fields are only ever added

_QUIET_S = 5  # between lines of progress, where one cannot replace the other
_COLOURS = {"PASS": 32, "FAIL": 31, "UNFUSED": 31, "ERROR": 31, "WARNING": 33}
_COLOURED = re.compile(rf"\b({'|'.join(_COLOURS)})\b")


def add_flags(parser: argparse.ArgumentParser, *, html: bool) -> None:
    parser.add_argument("--json", nargs="?", const="-", metavar="FILE", help="write JSON; with no FILE, to stdout")
    if html:
        parser.add_argument("--html", metavar="FILE", help="write one self-contained page")


def check_target(flag: str, name: str | Path | None) -> None:
    if name not in (None, "-") and (
        os.path.isdir(name or ".") or not os.path.isdir(os.path.dirname(name or "") or ".")
    ):
        raise UsageError(f"{flag}: got {name}, expected a file in a folder that exists")


@contextlib.contextmanager
def writing(flag: str, name: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{flag}: got {name}, which cannot be written: {error.strerror}") from None


class Output:
    """Text goes to stdout unless the JSON does. Make it first: it checks the files' names, and fixes their folder."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.command = arguments.command
        self.targets: dict[str, str] = {}
        for flag in ("json", "html"):
            if (name := getattr(arguments, flag, None)) is not None:
                check_target(f"--{flag}", name)
                self.targets[flag] = name if name == "-" else os.path.abspath(name)
        if len(set(self.targets.values())) < len(self.targets):
            raise UsageError(f"--html: got {arguments.html}, which is where --json goes; expected another file")
        self.takes_stdout = "-" in self.targets.values()
        self._shown = time.monotonic()

    def print(self, text: str = "") -> None:
        stream = sys.stderr if self.takes_stdout else sys.stdout
        if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = _COLOURED.sub(lambda word: f"\033[1;{_COLOURS[word[0]]}m{word[0]}\033[0m", text)
        self.progress("")
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)

    def progress(self, step: str) -> None:
        if sys.stderr.isatty():
            print("\r" + f"{step and step + ' ...':<79}"[:79], end="\r", file=sys.stderr, flush=True)
        elif step and time.monotonic() > self._shown + _QUIET_S:
            self._shown = time.monotonic()
            print(f"seqfuse {self.command}: {step} ...", file=sys.stderr, flush=True)

    def finish(self, passed: bool, **fields: Any) -> int:
        """Writes the JSON, and returns the exit status."""
        self.write_json(command=self.command, seqfuse=seqfuse.__version__, passed=passed, **fields)
        return 0 if passed else 1

    def write_json(self, **fields: Any) -> None:
        """If it was asked for."""
        if "json" in self.targets:
            document = {"schema_version": SCHEMA_VERSION, **fields}
            self.write("json", json.dumps(document, indent=1, allow_nan=False, default=_public_fields) + "\n")

    def write(self, flag: str, text: str) -> None:
        target = self.targets[flag]
        if target == "-":
            sys.stdout.write(text)
            return
        with writing(f"--{flag}", target):
            Path(target).write_text(text, encoding="utf-8")


def _public_fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.name[0] != "_"}
