"""Fixtures for every operator's tests. Plain helpers are in helpers.py."""

import os

import pytest

import bytecode  # noqa: F401

pytest.register_assert_rewrite("helpers")

import hypothesis  # noqa: E402
import torch  # noqa: E402

import references  # noqa: E402
import seqfuse  # noqa: E402
from helpers import Backend, PoisonedAllocator  # noqa: E402

hypothesis.settings.register_profile("seqfuse", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seqfuse")

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--no-guards", action="store_true", help="no guard bands: they hide stray reads from a sanitizer")


def pytest_configure():
    if os.environ.get("SEQFUSE_TESTS_NEED_GPU") and not torch.cuda.is_available():
        raise pytest.UsageError("SEQFUSE_TESTS_NEED_GPU is set, but torch sees no GPU")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(2, torch.get_num_threads() // int(workers)))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    places = {}  # a test's runs on each back end follow one another, so that they can share their references
    items.sort(key=lambda item: places.setdefault(references.group_of(item), len(places)))
    for item in items:
        if not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.cpu)
        elif not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _fresh_start(request):
    references.begin(request.node)
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2 << 30:
        torch.cuda.empty_cache()  # other workers share the GPU


@pytest.fixture(params=[*(isa for isa in seqfuse.cpu_isas() if isa != "amx"), CUDA])  # only attention uses AMX
def backend(request):
    """Runs a test on each instruction set of this CPU, and on the GPU."""
    if request.param == "cuda":
        yield Backend("cuda", "cuda")
        torch.cuda.synchronize()  # a fault in a kernel fails the test that launched it
    else:
        with seqfuse.override_settings(cpu_isa=request.param):
            yield Backend(request.param, "cpu")


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """Runs a test on the CPU's best instruction set, and on the GPU: for what does not depend on the SIMD code."""
    yield request.param
    if request.param == "cuda":
        torch.cuda.synchronize()


@pytest.fixture
def poison(request, monkeypatch):
    """Every output and workspace starts as NaN between guard bands, which must be whole when the test ends."""
    allocator = PoisonedAllocator(guard_bytes=0 if request.config.getoption("--no-guards") else 4096)
    allocator.install(monkeypatch)
    yield allocator
    allocator.check()


@pytest.fixture
def peers():
    """Makes the peers' import names resolve to seqfuse for one test."""
    seqfuse.compat.enable()
    yield
    seqfuse.compat.disable()
