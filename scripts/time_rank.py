"""Prints what one rank of a context-parallel call computes, in milliseconds for both passes, on a single GPU.

The GPU plays a rank in the middle of the group, and each transfer is a copy in its own memory. So the values are
meaningless and no network is timed: this is the measured half of the estimates in docs/distributed.md.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import seqfuse
from seqfuse import distributed
from seqfuse.distributed._ranks import Ranks

TOKENS = 16384  # on each rank


def tensor(*shape: int, dtype: torch.dtype = torch.bfloat16, sign: int = 1) -> Tensor:
    return (sign * torch.rand(shape, dtype=dtype, device="cuda")).requires_grad_()


def copy_locally(operations: list[tuple[Any, ...]]) -> list[Any]:
    sent = [each[1] for each in operations if each[0] is torch.distributed.isend]
    for index, (_, target, *_) in enumerate(each for each in operations if each[0] is torch.distributed.irecv):
        target.copy_(sent[index] if sent else 0)
    return []


def trade_locally(target: Tensor, source: Tensor, **_: Any) -> Any:
    target.copy_(source)
    return mock.Mock()


@contextlib.contextmanager
def as_one_of(size: int) -> Iterator[None]:
    stand_ins = {"P2POp": lambda *given: given, "batch_isend_irecv": copy_locally, "all_to_all_single": trade_locally}
    with (
        mock.patch.object(Ranks, "of", return_value=Ranks(None, size // 2 + 1, size)),
        mock.patch.multiple(torch.distributed, **stand_ins),
    ):
        yield


def milliseconds(function: Callable[..., Tensor], inputs: list[Tensor], repeats: int) -> float:
    for count in (1, repeats):  # the first is a warm-up
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            out = function(*inputs)
            torch.autograd.grad(out, inputs, out.detach())
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / repeats


def main() -> None:
    def report(name: str, inputs: list[Tensor], repeats: int, sizes: tuple[int, ...], **options: Any) -> None:
        function = partial(getattr(distributed if sizes else seqfuse, name), **options)
        for size in sizes or (1,):
            with as_one_of(size):
                print(f"{name}, one of {size}: {milliseconds(function, inputs, repeats):.2f}", flush=True)

    report("attention", [tensor(1, 8 * TOKENS, heads, 128) for heads in (32, 8, 8)], 1, (), causal=True)
    qkv = [tensor(1, TOKENS, heads, 128) for heads in (32, 8, 8)]
    report("ring_attention", qkv, 1, (8, 64), causal=True, zigzag=True)
    report("all_to_all_attention", qkv, 1, (8,), causal=True)

    rows, columns = partial(tensor, 1, TOKENS), lambda channels: tensor(1, channels, TOKENS)
    rates = partial(tensor, dtype=torch.float32, sign=-1)
    for name, inputs, options in (
        ("causal_conv1d", [columns(4096), tensor(4096, 4)], {}),
        ("selective_scan", [columns(4096), columns(4096), rates(4096, 16), columns(16), columns(16)], {}),
        ("ssd", [rows(64, 64), rows(64), rates(64), rows(1, 128), rows(1, 128)], {}),
        (
            "gated_delta_rule",
            [rows(16, 128), rows(16, 128), rows(32, 128), rates(1, TOKENS, 32), rows(32)],
            {"normalize_qk": True},
        ),
    ):
        for sizes in ((), (8, 64)):
            report(name, inputs, 10, sizes, **options)


if __name__ == "__main__":
    main()
