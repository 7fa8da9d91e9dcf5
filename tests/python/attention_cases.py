"""Seeded attention problems with their reference results, which are computed once for all instruction sets."""

import dataclasses
import functools

import pytest
import torch

import seqfuse
from helpers import Backend, assert_within_bound, run_with_gradients, widen
from seqfuse.reference.attention import attention as reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
HEAD_SIZES = [64, 128, 256]
TILES = {"cuda": [32, 64, 80, 128, 192], "cpu": [6, 12, 16, 48, 64, 128, 256]}


# The GPU as the library would use it, and with the kernels and shared memory of one that is not Hopper.
GPU_PATHS = ["cuda", "portable"]


def paths(*names):
    return [pytest.param(name, marks=[pytest.mark.gpu] if name in GPU_PATHS else []) for name in names]


def _on_path(name):
    on_gpu = name in GPU_PATHS
    settings = {"portable": {"cuda_path": name}, "cuda": {}, "cpu": {}}.get(name, {"cpu_isa": name})
    with seqfuse.override_settings(**settings):
        yield Backend(name, "cuda" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.synchronize()  # a fault in a kernel fails the test that launched it


@pytest.fixture(params=paths(*seqfuse.cpu_isas(), *GPU_PATHS))
def backend(request):
    """conftest's fixture with both GPU paths. A module that assigns it to this name has it in that one's place."""
    yield from _on_path(request.param)


@pytest.fixture(params=paths("cpu", *GPU_PATHS))
def device(request):
    """Likewise."""
    for each in _on_path(request.param):
        yield each.device


@pytest.fixture(params=paths(*GPU_PATHS))
def gpu_path(request):
    yield from _on_path(request.param)


def dtype_name(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


@dataclasses.dataclass(frozen=True)
class Problem:
    queries: int
    keys: int
    head_size: int = 64
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"
    batch: int = 2
    heads: int = 2
    kv_heads: int = 2
    causal: bool = False
    scale: float | None = None

    def tensors(self):
        """q, k, v and dout, as (batch, length, heads, head_size). Small ones have the same values on every device."""
        like_q = (self.batch, self.queries, self.heads, self.head_size)
        like_k = (self.batch, self.keys, self.kv_heads, self.head_size)
        source = self.device if torch.Size(like_q).numel() + torch.Size(like_k).numel() > 1 << 21 else "cpu"
        generator = torch.Generator(source).manual_seed(self.queries * 1009 + self.keys)
        shapes = (like_q, like_k, like_k, like_q)
        return [torch.randn(each, generator=generator, device=source).to(self.device, self.dtype) for each in shapes]

    def run(self, q, k, v, dout, function=seqfuse.attention, dlse=None, **options):
        """Returns a dict of out, lse, dq, dk and dv."""
        function = functools.partial(function, causal=self.causal, scale=self.scale, return_lse=True, **options)
        return run_with_gradients(function, {"q": q, "k": k, "v": v}, {"out": dout, "lse": dlse})

    def references(self, q, k, v, dout, dlse=None):
        """The results in float64, and those of plain PyTorch in the problem's dtype."""
        return self.run(*map(widen, (q, k, v)), dout, reference, dlse), self.run(q, k, v, dout, reference, dlse)

    def judge(self, results, tensors, references=None):
        exact, plain = references or self.references(*tensors)
        floors = self._floors(*tensors) if self.keys == 1 and self.device != "cpu" else {}
        failures = []
        for name, value in results.items():
            assert value.dtype == (torch.float32 if name == "lse" else self.dtype)
            try:
                assert_within_bound(value, exact[name], plain[name], name, floor=floors.get(name, 0))
            except AssertionError as error:
                failures.append(str(error))
        assert not failures, "\n".join([str(self), *failures])

    def check(self, **options):
        tensors, references = _solved_once(self) if self.device == "cpu" else _solved(self)
        self.judge(self.run(*tensors, **options), tensors, references)

    def check_against_cpu(self):
        """For the sanitizers: racecheck itself fails in some of PyTorch's matrix products on the GPU."""
        tensors = self.tensors()
        references = self.references(*(each.cpu() for each in tensors))
        moved = [{name: value.to(self.device) for name, value in each.items()} for each in references]
        self.judge(self.run(*tensors), tensors, moved)

    def _floors(self, q, k, v, dout):
        """With one key, dq and dk are multiples of dout . v - dout . out. That is zero on paper and in PyTorch, but
        on a GPU it is two float32 sums taken in different orders, so it is as large as their rounding."""
        q, k, v, dout = map(widen, (q, k, v, dout))
        scale = self.head_size**-0.5 if self.scale is None else self.scale
        rounding = torch.finfo(torch.float32).eps * scale * float(dout.norm(dim=3).max() * v.norm(dim=3).max())
        return {"dq": rounding * float(k.abs().max()), "dk": rounding * float(q.norm(dim=(1, 2)).max())}


def _solved(problem):
    tensors = problem.tensors()
    return tensors, problem.references(*tensors)


_solved_once = functools.lru_cache(maxsize=64)(_solved)


def check_all(problems, **options):
    """Checks every problem before it fails, since the pattern of failures says where a kernel is wrong."""
    problems, failures = list(problems), []
    assert problems
    for problem in problems:
        try:
            problem.check(**options)
        except AssertionError as error:
            failures.append(str(error))
    assert not failures, f"{len(failures)} of {len(problems)} failed:\n" + "\n".join(failures[:8])
