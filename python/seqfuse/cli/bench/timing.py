"""Clocks, and the machine's ceilings by the same clocks."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

_GPU_PAUSE_S = 0.2  # lets the card's power limiter recover from the previous timing
_GPU_WARM_UP_S = 0.01
_GPU_BUDGET_S = 0.06
_GPU_FLUSH_BYTES = 256 << 20  # several times any L2 cache
_CPU_BUDGET_S = 0.5
_CPU_SLOW_S = 2.0  # a call that takes longer is timed once
_CPU_SAMPLES = range(5, 1001)


def median_seconds(run: Callable[[], Any], device: str) -> float:
    return statistics.median(_gpu_samples(run) if device == "cuda" else _cpu_samples(run))


def as_graph(run: Callable[[], Any]) -> Callable[[], Any]:
    """The replay of a CUDA graph of `run`, which has run before."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def _cpu_samples(run: Callable[[], Any]) -> list[float]:
    def sample() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    first = sample()
    if first > _CPU_SLOW_S:
        return [first]
    samples: list[float] = []
    while len(samples) < _CPU_SAMPLES[0] or (sum(samples) < _CPU_BUDGET_S and len(samples) < _CPU_SAMPLES[-1]):
        samples.append(sample())
    return samples


def _gpu_samples(run: Callable[[], Any]) -> list[float]:
    """Each call is queued behind a write that empties L2, between two events. Host time counts when the GPU waits."""
    flush = torch.empty(_GPU_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")

    def sample(count: int) -> tuple[list[float], float]:
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
        for start, end in events:
            flush.zero_()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        period = events[0][0].elapsed_time(events[-1][1]) / count
        return [start.elapsed_time(end) / 1e3 for start, end in events], period / 1e3

    time.sleep(_GPU_PAUSE_S)
    sample(1)
    _, period = sample(5)
    for _ in range(max(1, int(_GPU_WARM_UP_S / period))):
        run()
    return sample(max(1, int(_GPU_BUDGET_S / period)))[0]


class Ceilings:
    """FLOP/s of PyTorch's large matrix product and bytes/s of its large copy, each measured when first asked for."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.measured: dict[str, float] = {}

    def __getitem__(self, bound: str) -> float:
        key = f"{bound}_per_second"
        if key not in self.measured:
            self.measured[key] = self._copy() if bound == "bytes" else self._best_product()
        return self.measured[key]

    def both(self) -> dict[str, float]:
        return {f"{bound}_per_second": self[bound] for bound in ("flops", "bytes")}

    def _best_product(self) -> float:
        if self.device == "cuda":
            return self._product(8192, torch.bfloat16)
        # Only a CPU with bfloat16 instructions is faster in that type; others take minutes over a large product.
        faster = max((torch.float32, torch.bfloat16), key=functools.partial(self._product, 256))
        return self._product(2048, faster)

    def _product(self, size: int, dtype: torch.dtype) -> float:
        left, right, out = torch.randn(3, size, size, device=self.device, dtype=dtype)
        return 2 * size**3 / median_seconds(lambda: torch.mm(left, right, out=out), self.device)

    def _copy(self) -> float:
        source, target = torch.ones(2, 1 << (28 if self.device == "cuda" else 26), device=self.device)
        return 2 * int(source.nbytes) / median_seconds(lambda: target.copy_(source), self.device)
