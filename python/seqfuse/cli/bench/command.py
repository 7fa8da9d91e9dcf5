"""`seqfuse bench`, from checked flags to written results."""

import argparse

from seqfuse.cli.bench import cases, operators, report
from seqfuse.cli.bench.measure import Result, measure
from seqfuse.cli.bench.timing import Ceilings
from seqfuse.cli.errors import UsageError
from seqfuse.cli.machine import check_gpu, default_device, describe_machine, hardware, use_threads
from seqfuse.cli.output import Output, check_target, writing


def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    output = Output(arguments)
    use_threads(arguments.threads)
    device = arguments.device or default_device()
    dtypes = [arguments.dtype] if arguments.dtype else ["bfloat16"] if device == "cuda" else ["float32", "bfloat16"]
    if arguments.shape:
        chosen = cases.custom(arguments.op or "attention", arguments.shape, device, dtypes)
    else:
        chosen = cases.select(arguments.cases, arguments.op, device, dtypes)
    if arguments.list:
        print("\n".join(map(report.heading, chosen)))
        return 0
    _check_peers(arguments.peers, chosen)

    machine = describe_machine(device)
    table = report.Table(output, machine, len(chosen))
    ceilings = Ceilings(device)
    results: list[Result] = []
    for case in chosen:
        table.start(case)
        results.append(measure(case, ceilings, arguments.peers, not arguments.forward_only, output.progress))
        table.add(results[-1])
    table.finish(results, ceilings.measured)

    output.write_json(machine=machine, ceilings=ceilings.measured, results=results)
    if arguments.plot is not None:
        from seqfuse.cli.bench.plot import plot

        with writing("--plot", arguments.plot):
            plot(results, hardware(machine), arguments.plot)
    return 1 if any(result.failed for result in results) else 0


def _check_flags(arguments: argparse.Namespace) -> None:
    """Refuses at once whatever would otherwise fail after minutes of timing."""
    operators.expect_name("--op", arguments.op)
    if arguments.shape and arguments.cases:
        raise UsageError(f"--shape: got it with the case {arguments.cases[0]!r}, expected one or the other")
    if arguments.list and (arguments.json or arguments.plot):
        raise UsageError("--list: got it with --json or --plot, expected one or the other")
    if not arguments.list:
        check_gpu(arguments.device)
    if arguments.plot is not None and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot: got {arguments.plot}, expected a .png, .svg or .pdf file")
    check_target("--plot", arguments.plot)


def _check_peers(peers: list[str] | None, chosen: list[cases.Case]) -> None:
    known = {name for case in chosen for name in operators.find(case.op).peers}
    for name in peers or ():
        if name not in known:
            raise UsageError(f"--peers: got {name!r}, expected any of {', '.join(sorted(known)) or 'none'}")
