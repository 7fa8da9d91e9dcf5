"""`seqfuse bench`: the flags. What needs torch is imported only when the command runs."""

import argparse
from collections.abc import Callable
from pathlib import Path

from seqfuse.cli.errors import require_installed, require_torch
from seqfuse.cli.output import add_flags

_EXAMPLES = """examples:
  seqfuse bench attn-small-d64
  seqfuse bench 'attn-d128-*' 'scan-*' --json results.json --plot results.png
  seqfuse bench --op attention --shape batch=2 seq=512 heads=4 dim=128 causal=true"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "bench",
        help="time the operators beside whichever peers are installed",
        description="Times the operators beside whichever peers are installed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="names of cases, with * and ? as wildcards (default: all)")
    add("--list", action="store_true", help="print the chosen cases and time nothing")
    add("--op", help="only this operator's cases")
    add("--shape", nargs="+", metavar="KEY=VALUE", help="time this shape of --op (default: attention), not the cases")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16, and on the CPU float32 too")
    add("--threads", type=int, metavar="N", help="CPU threads, for seqfuse and its peers alike")
    add("--peers", nargs="*", metavar="NAME", help="only these peers; with no name, none")
    add("--forward-only", action="store_true", help="skip the backward passes")
    add_flags(parser, html=False)
    add("--plot", type=Path, metavar="FILE", help="draw the results to a .png, .svg or .pdf file")


def _run(arguments: argparse.Namespace) -> int:
    require_torch()
    if arguments.plot:
        require_installed("matplotlib")
    from seqfuse.cli.bench.command import run

    return run(arguments)
