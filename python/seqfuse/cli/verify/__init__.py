"""`seqfuse verify`: the flags. What needs torch is imported only when the command runs."""

import argparse
from collections.abc import Callable

from seqfuse.cli.errors import require_torch
from seqfuse.cli.output import Output, add_flags

_EXAMPLES = """examples:
  seqfuse verify
  seqfuse verify selective_scan --html scan.html
  seqfuse verify attention --shape batch=4 heads=32 seq=2048 dim=64 causal=true --dtype float16"""


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "verify",
        help="prove that the operators are right, fused and fast on this machine",
        description="For each operator: the error against float64, the kernels that torch's profiler saw, memory and "
        "time beside the unfused form and PyTorch's best, and the share of this device's ceiling.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("op", nargs="?", metavar="OP", help="an operator, as `seqfuse bench --op` names them (default: all)")
    add("--shape", nargs="+", metavar="KEY=VALUE", help="this shape of OP (default: attention), with bench's keys")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--device", choices=["cpu", "cuda", "npu", "xpu", "mps"], help="default: the accelerator, if there is one")
    add_flags(parser, html=True)


def _run(arguments: argparse.Namespace) -> int:
    require_torch()
    from seqfuse.cli.bench import operators
    from seqfuse.cli.verify.command import run

    if arguments.op is None and arguments.json in operators.names():  # `--json attention` names no file
        arguments.op, arguments.json = arguments.json, "-"
    return run(arguments, Output(arguments))
