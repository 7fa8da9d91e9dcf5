"""Every operator from eight threads at once. As a script it does so on a GPU, in a process that has run no kernel."""

import concurrent.futures
import threading

import torch
from torch.utils._pytree import tree_leaves

import seqfuse
from helpers import assert_same_bits, randn

THREADS = 8


def attention(q, k, v, bias=None, **options):
    return seqfuse.attention(q, k, v, bias=bias, causal=True, deterministic=True, **options)


def decode(q, k_cache, v_cache, k, v, angles):
    lengths = torch.full((len(q),), k_cache.shape[1] - 3, device=q.device)
    return seqfuse.attention_with_cache(q, k_cache, v_cache, k, v, cache_lengths=lengths, cos=angles, sin=angles)


def rotary(x, angles):
    return seqfuse.rotary(x, angles.detach(), angles.detach())


def conv(x, weight, bias):
    return seqfuse.causal_conv1d(x, weight, bias, activation="silu", return_final_state=True)


def scan(u, delta, A, B, C):
    return seqfuse.selective_scan(u, delta, A, B, C, delta_softplus=True, return_final_state=True)


def scan_update(state, u, A, B):
    return seqfuse.selective_state_update(state, u, u, A, B, B, delta_softplus=True)


def ssd(x, dt, A, B, C):
    return seqfuse.ssd(x, dt, A, B, C, dt_softplus=True, return_final_state=True)


def delta_rule(q, k, v, g, beta):
    return seqfuse.gated_delta_rule(q, k, v, g, beta, normalize_qk=True, beta_activation="sigmoid")


def delta_step(q, v, state):
    return seqfuse.gated_delta_rule_step(q, q, v, initial_state=state, in_place=True, normalize_qk=True)


def norm(x, weight, residual):
    return seqfuse.layer_norm(x, weight, residual=residual, return_sum=True)


# A call, and its arguments' shapes for n tokens. A list is a negative float32, and a tuple has the case's dtype.
TRAINED = {
    "attention": (attention, lambda n: ((2, n, 4, 64), (2, n, 2, 64), (2, n, 2, 64))),
    "attention-wide": (attention, lambda n: ((1, n, 2, 256),) * 3),
    "attention-bias": (attention, lambda n: (*((1, n, 2, 128),) * 3, (1, 1, n, n))),
    "rotary": (rotary, lambda n: ((2, n, 4, 64), (n, 32))),
    "causal_conv1d": (conv, lambda n: ((2, 96, n), (96, 4), (96,))),
    "causal_conv1d-channel-last": (lambda x, *rest: conv(x.mT, *rest), lambda n: ((2, n, 96), (96, 4), (96,))),
    "selective_scan": (scan, lambda n: ((2, 96, n), (2, 96, n), [96, 16], (2, 16, n), (2, 16, n))),
    "ssd": (ssd, lambda n: ((1, n, 4, 64), (1, n, 4), [4], (1, n, 1, 64), (1, n, 1, 64))),
    "gated_delta_rule": (delta_rule, lambda n: (*((1, n, 2, 128),) * 3, [1, n, 2], (1, n, 2))),
    "norm": (norm, lambda n: ((n, 512), (512,), (n, 512))),
}
STEPS = {
    "attention_with_cache": (decode, lambda n: ((2, 1, 8, 64), *((2, n, 2, 64),) * 2, *((2, 1, 2, 64),) * 2, (n, 32))),
    "causal_conv1d_update": (seqfuse.causal_conv1d_update, lambda n: ((4, n), (4, n, 3), (n, 4))),
    "selective_state_update": (scan_update, lambda n: ([4, n, 16], (4, n), [n, 16], (4, 16))),
    "gated_delta_rule_step": (delta_step, lambda n: ((4, 1, 2, 128), (4, 1, 2, 128), [4, 2, 128, 128])),
}
CASES = TRAINED | STEPS


def results(name, arguments):
    """The outputs, then the gradients or the updated arguments. Both passes are launched by the calling thread."""
    arguments = [each.clone().requires_grad_(name in TRAINED) for each in arguments]
    outputs = tree_leaves(CASES[name][0](*arguments))
    if name in STEPS:
        return outputs + arguments
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(outputs, arguments, [each.detach() for each in outputs], allow_unused=True)
    return outputs + [each for each in gradients if each is not None]


def check(name, dtype, device, length):
    """Each thread has its own values, and half of them another length. They go first, before any lone call."""
    on_gpu = device == "cuda"
    arguments = [
        [
            -torch.rand(shape, device=device) if isinstance(shape, list) else randn(*shape, dtype=dtype, device=device)
            for shape in CASES[name][1](length + 40 * (thread % 2))
        ]
        for thread in range(THREADS)
    ]
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(THREADS)]
    start = threading.Barrier(THREADS, timeout=60)

    def work(given, stream):
        if not on_gpu:
            start.wait()
            return [results(name, given)]
        with torch.cuda.stream(stream):
            start.wait()
            first = results(name, given)
            start.wait()
            torch.cuda._sleep(20_000_000)  # the streams fill up meanwhile, so their kernels then run side by side
            return [first, results(name, given), results(name, given)]

    if on_gpu:
        torch.cuda.synchronize()
    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        together = list(pool.map(work, arguments, streams))
    if on_gpu:
        torch.cuda.synchronize()
    for thread, (given, runs) in enumerate(zip(arguments, together, strict=True)):
        alone = results(name, given)
        for run in runs:
            for index, (actual, expected) in enumerate(zip(run, alone, strict=True)):
                assert_same_bits(actual, expected, f"{name} in {dtype}, thread {thread}, result {index}")


if __name__ == "__main__":
    for path, dtype in (("auto", torch.bfloat16), ("portable", torch.bfloat16), ("auto", torch.float32)):
        with seqfuse.override_settings(cuda_path=path):
            for name in CASES:
                check(name, dtype, "cuda", 1000)
                print(path, dtype, name, flush=True)
