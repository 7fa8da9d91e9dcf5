"""Prints the host time of eager calls on tiny GPU tensors, in microseconds, beside two of PyTorch's own.

A virtual machine's speed drifts, so the calls take turns, and each figure is the median over rounds of a median.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import seqfuse

ROUNDS, CALLS = 15, 20


def tensor(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.rand(shape, dtype=dtype, device="cuda").requires_grad_()


def forward_calls() -> dict[str, partial[Any]]:
    wide = partial(tensor, dtype=torch.float32)
    qkv, gates = [tensor(1, 128, 2, 64) for _ in range(3)], (tensor(1, 128, 2), tensor(1, 128, 2))
    x, weight, A, B = tensor(1, 64, 16), tensor(64, 4), wide(64, 16), tensor(1, 16, 16)
    token, keys, row, head = tensor(1, 64), tensor(1, 128, 1, 64), tensor(1, 16), tensor(1, 1, 2, 64)
    angles, caches = wide(128, 32).detach(), [tensor(1, 128, 2, 64).detach() for _ in range(2)]
    used = torch.zeros(1, dtype=torch.int32, device="cuda")
    step = partial(seqfuse.gated_delta_rule_step, initial_state=wide(1, 2, 64, 64).detach(), in_place=True)
    return {
        "torch.neg": partial(torch.neg, x),
        "torch's attention": partial(torch.nn.functional.scaled_dot_product_attention, *qkv),
        "attention": partial(seqfuse.attention, *qkv),
        "causal_conv1d": partial(seqfuse.causal_conv1d, x, weight),
        "selective_scan": partial(seqfuse.selective_scan, x, tensor(1, 64, 16), A, B, tensor(1, 16, 16)),
        "ssd": partial(seqfuse.ssd, qkv[0], gates[0], wide(2), keys, tensor(1, 128, 1, 64)),
        "gated_delta_rule": partial(seqfuse.gated_delta_rule, *qkv, *gates),
        "rms_norm": partial(seqfuse.rms_norm, x, tensor(16)),
        "rotary": partial(seqfuse.rotary, qkv[0], cos=angles, sin=angles),
        "cache_append": partial(seqfuse.cache_append, *caches, head, head, used),
        "attention_with_cache": partial(seqfuse.attention_with_cache, head, *caches, head, head, cache_lengths=used),
        "causal_conv1d_update": partial(seqfuse.causal_conv1d_update, token, tensor(1, 64, 3).detach(), weight),
        "selective_state_update": partial(
            seqfuse.selective_state_update, wide(1, 64, 16).detach(), token, token, A, row, row
        ),
        "gated_delta_rule_step": partial(step, head, head, head),
    }


def backward_call(forward: partial[Any]) -> Callable[[], Any]:
    out = forward()
    return partial(torch.autograd.grad, out, forward.args, torch.randn_like(out), retain_graph=True)


def race(calls: dict[str, Any]) -> dict[str, float]:
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            times = []
            for _ in range(CALLS):
                start = time.perf_counter_ns()
                call()
                times.append(time.perf_counter_ns() - start)
            medians[name].append(statistics.median(times) / 1000)
    return {name: statistics.median(each) for name, each in medians.items()}


def main() -> None:
    forward = forward_calls()
    steps = "append", "cache", "update", "step"
    backward = {name: backward_call(call) for name, call in forward.items() if not name.endswith(steps)}
    with torch.no_grad():
        columns = [race(forward)]
    columns += [race(forward), race(backward)]
    with torch.autograd.set_multithreading_enabled(False):
        columns.append(race(backward))
    print("| Call | Forward | Under autograd | Backward | Backward on the caller's thread |\n|---|---|---|---|---|")
    for name in forward:
        print(f"| {name} |", " | ".join(f"{each[name]:.1f}" if name in each else "" for each in columns), "|")


if __name__ == "__main__":
    main()
