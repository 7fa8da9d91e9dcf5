"""`seqfuse bench`, from checked flags to written results."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import torch

import seqfuse
from seqfuse.cli.bench import cases, operators, report
from seqfuse.cli.bench.measure import Result, measure
from seqfuse.cli.bench.timing import Ceilings
from seqfuse.cli.errors import UsageError
from seqfuse.cli.host import cpu_name
from seqfuse.cli.output import check_target

SCHEMA_VERSION = 1  # fields are only ever added


def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtypes = [arguments.dtype] if arguments.dtype else ["bfloat16"] if device == "cuda" else ["float32", "bfloat16"]
    if arguments.shape:
        chosen = cases.custom(arguments.op or "attention", arguments.shape, device, dtypes)
    else:
        chosen = cases.select(arguments.cases, arguments.op, device, dtypes)
    if arguments.list:
        print("\n".join(map(report.heading, chosen)))
        return 0
    _check_peers(arguments.peers, chosen)
    if arguments.threads is not None:
        torch.set_num_threads(arguments.threads)

    machine = describe_machine(device)
    table = report.Table(sys.stderr if arguments.json == "-" else sys.stdout, machine, len(chosen))
    ceilings = Ceilings(device)
    results: list[Result] = []
    for case in chosen:
        table.start(case)
        results.append(measure(case, ceilings, arguments.peers, not arguments.forward_only, table.progress))
        table.add(results[-1])
    table.finish(results, ceilings.measured)

    if arguments.json is not None:
        _write_json(arguments.json, machine, ceilings, results)
    if arguments.plot is not None:
        from seqfuse.cli.bench.plot import plot

        plot(results, machine["name"], arguments.plot)
    return 1 if any(result.failed for result in results) else 0


def _check_flags(arguments: argparse.Namespace) -> None:
    """Refuses at once whatever would otherwise fail after minutes of timing."""
    if arguments.shape and arguments.cases:
        raise UsageError(f"--shape: got it with the case {arguments.cases[0]!r}, expected one or the other")
    if arguments.list and (arguments.json or arguments.plot):
        raise UsageError("--list: got it with --json or --plot, expected one or the other")
    if arguments.device == "cuda" and not arguments.list and not torch.cuda.is_available():
        raise UsageError("--device: got cuda, but torch sees no GPU; expected cpu")
    if arguments.threads is not None and not 1 <= arguments.threads <= 4096:
        raise UsageError(f"--threads: got {arguments.threads}, expected 1 to 4096")
    if arguments.plot is not None and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot: got {arguments.plot}, expected a .png, .svg or .pdf file")
    check_target("--json", arguments.json)
    check_target("--plot", arguments.plot)


def _check_peers(peers: list[str] | None, chosen: list[cases.Case]) -> None:
    known = {name for case in chosen if (operator := operators.find(case.op)) for name in operator.peers}
    for name in peers or ():
        if name not in known:
            raise UsageError(f"--peers: got {name!r}, expected any of {', '.join(sorted(known)) or 'none'}")


def describe_machine(device: str) -> dict[str, Any]:
    machine = {"device": device, "seqfuse": seqfuse.__version__, "torch": torch.__version__}
    if device == "cuda":
        return {**machine, "name": torch.cuda.get_device_name()}
    return {**machine, "name": cpu_name(), "threads": torch.get_num_threads()}


def _write_json(target: str, machine: dict[str, Any], ceilings: Ceilings, results: list[Result]) -> None:
    document = {
        "schema_version": SCHEMA_VERSION,
        "machine": machine,
        "ceilings": ceilings.measured,
        "results": [dataclasses.asdict(result) for result in results],
    }
    text = json.dumps(document, indent=1, allow_nan=False) + "\n"
    if target == "-":
        sys.stdout.write(text)
    else:
        Path(target).write_text(text)
