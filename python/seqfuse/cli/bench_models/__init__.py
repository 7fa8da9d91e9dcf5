"""`seqfuse bench-models`: the flags. What needs torch is imported only when the command runs."""

import argparse
from collections.abc import Callable

from seqfuse.cli.bench_models.models import MODELS
from seqfuse.cli.errors import UsageError, require_installed, require_torch


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "bench-models",
        help="time transformers' models with and without seqfuse",
        description="Times prefill, decoding and a training step of models with random weights. Without seqfuse they "
        "run on transformers' own PyTorch code and scaled_dot_product_attention.",
        allow_abbrev=False,
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)} (default: all)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU, float32 on the CPU")
    add("--threads", type=int, metavar="N", help="CPU threads")
    add("--seconds", type=float, default=1.0, metavar="S", help="how long to time each row for (default: 1)")


def _run(arguments: argparse.Namespace) -> int:
    for name in arguments.models:
        if name not in MODELS:
            raise UsageError(f"MODEL: got {name!r}, expected any of {', '.join(MODELS)}")
    if not 0 <= arguments.seconds <= 3600:
        raise UsageError(f"--seconds: got {arguments.seconds}, expected 0 to 3600")
    require_torch()
    require_installed("transformers")
    from seqfuse.cli.bench_models.command import run

    return run(arguments)
