"""Attention's output, lse and gradients against float64, over shapes, on every back end."""

import functools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import attention_cases
import seqfuse
from attention_cases import DTYPES, HEAD_SIZES, TILES, Problem, check_all, dtype_name, reference
from helpers import assert_same_bits, assert_within_bound, widen

pytestmark = pytest.mark.usefixtures("poison")
backend, device, gpu_path = attention_cases.backend, attention_cases.device, attention_cases.gpu_path

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
each_head_size = pytest.mark.parametrize("head_size", HEAD_SIZES)
each_mask = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def batch_for(queries, keys):
    """The bound compares two largest errors, and over a handful of rows either is a matter of luck."""
    return 32 if max(queries, keys) < 16 else 8 if min(queries, keys) < 3 else 1


@each_mask
def test_the_reference_is_the_definition(causal):
    problem = Problem(5, 3, 4, torch.float32, heads=4, causal=causal)
    q, k, v, _ = map(widen, problem.tensors())
    out, lse = reference(q, k, v, causal=causal, return_lse=True)
    for batch, query, head in torch.cartesian_prod(*map(torch.arange, q.shape[:3])).tolist():
        seen = max(query + 3 - 5 + 1, 0) if causal else 3
        weights = (k[batch, :seen, head // 2] @ q[batch, query, head] / 2).exp()
        torch.testing.assert_close(lse[batch, head, query], weights.sum().log())
        torch.testing.assert_close(out[batch, query, head], weights / weights.sum() @ v[batch, :seen, head // 2])


@each_dtype
@each_head_size
@each_mask
def test_lengths_around_every_tile(backend, dtype, head_size, causal):
    lengths = sorted({1, 2, *(tile + step for tile in TILES[backend.device] for step in (-1, 0, 1))})
    third = len(lengths) // 3
    pairs = [*zip(lengths, lengths, strict=True), *zip(lengths, lengths[third:] + lengths[:third], strict=True)]
    if not backend.is_cuda or dtype == torch.float32:  # there the dtype changes only loads and stores: share the work
        pairs = pairs[(DTYPES.index(dtype) + HEAD_SIZES.index(head_size) + causal) % 3 :: 3]
    check_all(Problem(*pair, head_size, dtype, backend.device, batch_for(*pair), causal=causal) for pair in pairs)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
@each_head_size
@each_mask
def test_partial_tiles(device, dtype, head_size, causal):
    shape = {"batch": 1, "heads": 2, "kv_heads": 1 if causal else 2, "causal": causal}
    problem = Problem(197, 211 if causal else 67, head_size, dtype, device, **shape)
    problem.check()
    problem.check(deterministic=True)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (2, 0, 0), (1, 200, 0)])
@each_mask
def test_nothing_to_attend_to(backend, batch, queries, keys, causal):
    problem = Problem(queries, keys, device=backend.device, batch=batch, heads=4, causal=causal)
    q, k, v, dout = problem.tensors()
    results = problem.run(q, k, v, dout)
    for name, like in {"out": q, "dq": q, "dk": k, "dv": v}.items():
        assert torch.equal(results[name], torch.zeros_like(like)), name
    assert torch.equal(results["lse"], torch.full((batch, 4, queries), -torch.inf, device=backend.device))


@each_head_size
@pytest.mark.parametrize(("queries", "keys"), [(3, 2), (130, 1), (420, 70)])
def test_causal_queries_that_see_no_key(backend, head_size, queries, keys):
    problem = Problem(queries, keys, head_size, device=backend.device, batch=batch_for(queries, keys), causal=True)
    problem.check()
    results = problem.run(*problem.tensors())
    assert not results["out"][:, : queries - keys].any()
    assert not results["dq"][:, : queries - keys].any()


@pytest.mark.parametrize("head_size", [8, 16, 32, 40, 72, 80, 96, 136, 192, 248])
def test_other_head_sizes(backend, head_size):
    check_all(
        Problem(length, 100, head_size, dtype, backend.device, causal=causal)
        for length, dtype, causal in [(135, torch.bfloat16, False), (67, torch.float16, True)]
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("head_size", [24, 104, 200])
def test_head_sizes_that_end_inside_a_tile(device, head_size):
    Problem(70, 131, head_size, device=device, batch=1, causal=True).check()


@each_dtype
@pytest.mark.parametrize("isa", seqfuse.cpu_isas())
def test_head_sizes_that_are_no_multiple_of_a_vector(isa, dtype):
    with seqfuse.override_settings(cpu_isa=isa):
        check_all(Problem(37, 29, size, dtype, causal=size % 2 == 1) for size in (1, 3, 7, 17, 50, 255))


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (6, 2), (9, 3), (16, 2)])
@each_mask
def test_grouped_heads(backend, heads, kv_heads, causal):
    shapes = [(1, 150, 64), (45, 70, 128)] + [(300, 333, size) for size in HEAD_SIZES if backend.is_cuda]
    common = {"device": backend.device, "heads": heads, "kv_heads": kv_heads, "causal": causal}
    check_all(Problem(*shape, **common) for shape in shapes)


@pytest.mark.parametrize("scale", [0.0, 0.01, 0.5])
@each_mask
def test_scale(backend, scale, causal):
    Problem(70, 90, device=backend.device, causal=causal, scale=scale).check()


@pytest.mark.parametrize(("queries", "keys"), [(1, 2500), (30, 1100), (1100, 30), (600, 600)])
@each_mask
def test_long_sequences_with_few_heads(backend, queries, keys, causal):
    """Loops of many tiles, which the CPU splits among threads."""
    on_cpu = torch.float16 if queries == 1 else torch.float32  # one query in float32 has the next test
    dtype, sizes = (torch.bfloat16, HEAD_SIZES) if backend.is_cuda else (on_cpu, [64])
    common = {"batch": 1, "heads": 2, "kv_heads": 1, "causal": causal}
    check_all(Problem(queries, keys, size, dtype, backend.device, **common) for size in sizes)


@pytest.mark.parametrize("isa", seqfuse.cpu_isas())
def test_float32_gradients_of_one_query_carry_the_rounding_of_lse(isa):
    """The documented exception to the bound: weights are rebuilt from a float32 lse, whose rounding scales them all."""
    problem = Problem(1, 2500, dtype=torch.float32, batch=1, kv_heads=1)
    tensors = problem.tensors()
    with seqfuse.override_settings(cpu_isa=isa):
        results = problem.run(*tensors)
    exact, plain = problem.references(*tensors)
    rounding = torch.finfo(torch.float32).eps * float(exact["lse"].abs().max())
    for name, value in results.items():
        floor = rounding * float(exact[name].abs().max()) if name in ("dk", "dv") else 0
        assert_within_bound(value, exact[name], plain[name], name, floor=floor)


@pytest.mark.parametrize("isa", seqfuse.cpu_isas())
def test_float32_sums_over_a_block_of_keys_lose_little(isa):
    """Equal scores leave only the sum of values. Taken in one run of 256, its RMS error is 2 epsilons."""
    v = 1 + torch.rand(1, 256, 32, 64)
    with seqfuse.override_settings(cpu_isa=isa):
        out = seqfuse.attention(torch.zeros(1, 40, 32, 64), v, v)
    exact = v.double().mean(dim=1, keepdim=True)
    assert (out / exact - 1).square().mean().sqrt() < torch.finfo(torch.float32).eps


@each_head_size
@each_mask
@pytest.mark.parametrize("deterministic", [False, True], ids=["any-order", "deterministic"])
def test_more_tiles_than_multiprocessors(gpu_path, head_size, causal, deterministic):
    heads = torch.cuda.get_device_properties(0).multi_processor_count // 10 * 2
    common = {"head_size": head_size, "device": "cuda", "causal": causal}
    problems = [
        Problem(1000, 1100, batch=3, heads=heads, kv_heads=heads, **common),
        Problem(700, 450, batch=5, heads=heads, kv_heads=heads // 2, dtype=torch.float16, **common),
        Problem(40, 30, batch=23, heads=heads, kv_heads=heads, **common),
        Problem(4096, 4096, batch=1, heads=4, kv_heads=2, **common),
    ]
    check_all(problems, deterministic=deterministic)


@each_head_size
def test_lse_has_float32_precision(backend, head_size):
    """The usual bound says little of lse, which plain PyTorch would round to the inputs' dtype."""
    q, k, v, _ = Problem(130, 200, head_size, device=backend.device).tensors()
    _, lse = seqfuse.attention(q, k, v, causal=True, return_lse=True)
    _, exact = reference(*map(widen, (q, k, v)), causal=True, return_lse=True)
    torch.testing.assert_close(lse.double(), exact, rtol=0, atol=1e-4)


@each_head_size
def test_the_output_is_the_same_without_lse(backend, head_size):
    q, k, v, _ = Problem(130, 70, head_size, device=backend.device).tensors()
    attend = functools.partial(seqfuse.attention, q, k, v, causal=True)
    assert_same_bits(attend(), attend(return_lse=True)[0])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    queries=st.integers(3, 260),
    keys=st.integers(3, 260),
    head_size=st.integers(1, 32).map(lambda eighths: 8 * eighths),
    dtype=st.sampled_from(DTYPES[:2]),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    causal=st.booleans(),
)
def test_random_shapes(device, queries, keys, head_size, dtype, kv_heads, group, causal):
    batch = 3 if device == "cuda" else 1
    Problem(queries, keys, head_size, dtype, device, batch, kv_heads * group, kv_heads, causal).check()
