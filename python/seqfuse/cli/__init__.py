"""The `seqfuse` command. Its flags and JSON are public; these modules are not."""

import argparse
import os
import sys
from collections.abc import Sequence

import seqfuse
from seqfuse.cli import bench, bench_models, doctor, shims, trace, verify
from seqfuse.cli.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="seqfuse", description="Fused kernels for layers that mix a sequence.")
    parser.add_argument("--version", action="version", version=f"seqfuse {seqfuse.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in (doctor, verify, trace, bench, bench_models, shims):
        command.add_command(commands.add_parser)
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(trace.disambiguated(words) if words[:1] == ["trace"] else words)
    try:
        return int(arguments.run(arguments))
    except UsageError as error:
        print(f"seqfuse {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has gone, so nothing more may be flushed to it
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
