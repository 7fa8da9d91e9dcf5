"""`seqfuse trace`: runs a program, or reads its saved profile, and reports each site."""

import argparse
import contextlib
import importlib.util
import os
import runpy
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seqfuse._text import printable
from seqfuse._tracing import report
from seqfuse._tracing.events import Profile, ProfileError
from seqfuse._tracing.files import read_profile
from seqfuse.cli import page
from seqfuse.cli.errors import UsageError, require_torch
from seqfuse.cli.output import Output, add_flags

_USAGE = """seqfuse trace [FLAGS] SCRIPT.py [ARGS ...]
       seqfuse trace [FLAGS] -m MODULE [ARGS ...]
       seqfuse trace [FLAGS] --from FILE"""
_DRAWN_SITES = 12


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "trace",
        help="say whether a program's attention, scans and delta rules run fused",
        description="Lists each attention, scan and delta-rule site of a program, and says whether it ran fused. "
        "Whatever follows the script or the module is the program's own.",
        usage=_USAGE,
        allow_abbrev=False,
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT.py", help="a Python program, and its arguments")
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    add("--from", dest="profile", metavar="FILE", help="read a Chrome trace or an Ascend profile, and run nothing")
    add("--require-fused", action="store_true", help="fail unless there is a site and every one ran fused")
    add_flags(parser, html=True)


def disambiguated(words: list[str]) -> list[str]:
    """In `--json train.py` the script is the program, and not the file to overwrite."""
    for index, word in enumerate(words):
        if word.endswith(".py") or word == "-m":
            return (
                [*words[: index - 1], "--json=-", *words[index:]] if words[index - 1 : index] == ["--json"] else words
            )
    return words


def _run(arguments: argparse.Namespace) -> int:
    output = Output(arguments)
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if bool(program) == (arguments.profile is not None) or (arguments.module and not program):
        given = "both a program and --from" if program else "nothing to run"
        raise UsageError(f"SCRIPT: got {given}, expected a script, -m MODULE or --from FILE")
    name = program[0] if program else arguments.profile
    for flag, target in output.targets.items():
        if os.path.realpath(target) == os.path.realpath(name):
            raise UsageError(f"--{flag}: got {name}, which is the input; expected another file")

    status = None
    try:
        if program:
            profile, status = _record(program, arguments.module, output)
        else:
            profile = read_profile(Path(name), output.progress)
    except ProfileError as error:
        subject = "the program's profile cannot be read:" if program else f"--from: got {printable(name)}, but"
        raise UsageError(f"{subject} {printable(str(error))}") from None
    result = report.analyse(profile, output.progress)
    if program and not result.sites:
        result.notes.append("Child processes are not traced. Under a launcher, put seqfuse.trace() in the script.")
    if "--require-fused" in program and not arguments.require_fused:
        result.notes.append(
            f"--require-fused came after {printable(name)}, so it went to the program and checked nothing."
        )

    passed = not status and (result.fused or not arguments.require_fused)
    output.print(str(result))
    if status:
        output.print(f"FAIL: the program ended with status {status}, so this covers only what it had run")
    elif arguments.require_fused:
        output.print(f"{'PASS' if passed else 'FAIL'}: --require-fused")
    kind = "module" if arguments.module else "script" if program else profile.format
    source = {"kind": kind, "name": name, "arguments": program[1:], "exit_status": status}
    if "html" in output.targets:
        output.write("html", _page(result, source, _ceilings(result, output) if program else {}))
    return output.finish(passed, source=source, fused=result.fused, sites=result.sites, notes=result.notes)


def _record(program: list[str], as_module: bool, output: Output) -> tuple[Profile, int]:
    """Runs the program in this process, as Python would. Returns its profile and its exit status."""
    name = program[0]
    if not as_module and not os.path.exists(name):
        raise UsageError(f"SCRIPT: got {name}, expected a file that exists")
    if not as_module and name.lower().endswith((".json", ".gz", ".csv")):
        raise UsageError(f"SCRIPT: got {name}, expected a Python program; read a saved profile with --from")
    folder = os.getcwd() if as_module else os.path.dirname(os.path.realpath(name))
    require_torch()
    from seqfuse._tracing.recording import ProfilerBusy, Recording

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        with _as_main(program, folder), _stdout_to_stderr() if output.takes_stdout else contextlib.nullcontext():
            if as_module and not _module_exists(name):
                raise UsageError(f"-m: got {name!r}, expected a module that can be imported")
            with Recording(places=True) as recording:
                status = _execute(name, as_module)
        profile = recording.read(output.progress)
    except ProfilerBusy as error:
        raise UsageError(str(error)) from None
    if os.environ.get("CUDA_VISIBLE_DEVICES") != visible:
        profile.note("The program set CUDA_VISIBLE_DEVICES after the profiler had started CUDA: set it in the shell.")
    return profile, status


def _module_exists(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def _execute(name: str, as_module: bool) -> int:
    try:
        if as_module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return int(stop.code or 0)
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # the program's own failure: shown as Python shows it, and what ran still counts
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


@contextlib.contextmanager
def _as_main(program: list[str], folder: str) -> Iterator[None]:
    before = sys.argv, sys.path[:], sys.stdout, sys.stderr
    sys.argv = list(program)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv, sys.path[:], sys.stdout, sys.stderr = before


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keeps the JSON clean of what the program prints, from Python or from C."""
    stdout, saved = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _ceilings(result: report.Trace, output: Output) -> dict[str, float]:
    from seqfuse.cli.bench.timing import Ceilings

    if not any(site._work for site in result.sites):
        return {}
    output.progress("measuring the device's ceilings")
    return Ceilings("cuda" if any(site.clock == "device" for site in result.sites) else "cpu").both()


def _page(result: report.Trace, source: dict[str, Any], ceilings: dict[str, float]) -> str:
    numbered = list(enumerate(result.sites, 1))
    rows, points = [], []
    timelines: dict[bool, list[page.Timeline]] = {True: [], False: []}
    for number, site in numbered:
        cells, title = list(report.row(number, site)), f"{number}. {report.title(site)}"
        cells[2] = page.judged(cells[2].lower(), site.fused)
        rows.append((cells, report.details(site)))
        if site._spans and len(timelines[site.fused]) < _DRAWN_SITES:
            timelines[site.fused].append(page.Timeline(title, site._spans))
        if site._work:
            points.append(page.Point(number, title, site.fused, *site._work))
    notes = [*result.notes, *[f"The program ended with status {source['exit_status']}."] * bool(source["exit_status"])]
    caption = page.tag("p", "Each site's first call, all on one scale.", class_="faint")
    sections = {
        "Sites": [page.verdict_table(report.COLUMNS, rows), *(page.tag("p", note) for note in notes)],
        "Timelines": [caption, page.side_by_side(timelines[True], timelines[False])],
        "Roofline": page.roofline(points, ceilings),
    }
    subject = shlex.join([source["name"], *source["arguments"]])
    return page.document("seqfuse trace", subject, report.summary(result), result.fused, sections)
