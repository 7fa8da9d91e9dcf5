"""Each of attention's options alone, and a seeded sample of their combinations, against float64 on every back end.

An id is back end, shape and option, as in `-k "portable and d128 and window"` or `-k "cuda and decode"`.
"""

import itertools
import math

import pytest
import torch

import attention_cases
import seqfuse
from attention_cases import GPU_PATHS, TILES, check_all, reference
from attention_options import Case, random_case
from helpers import widen

pytestmark = pytest.mark.usefixtures("poison")
backend, device = attention_cases.backend, attention_cases.device

ALL_LIMITS = "query_lengths key_lengths key_starts"

OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window": (37, 21)},
    "window_int": {"window": 40},
    "window_causal": {"window": (100, -1), "causal": True},
    "window_left": {"window": (17, -1)},
    "window_right": {"window": (-1, 17)},
    "chunk": {"chunk": 48},
    "chunk_causal": {"chunk": 130, "causal": True},
    "top_left": {"top_left": True, "window": (60, 3)},
    "softcap": {"softcap": 2.0},
    "alibi": {"slopes": "heads"},
    "alibi_sequences": {"slopes": "sequences", "causal": True},
    "sinks": {"sinks": True},
    "mask": {"mask": "bhqk"},
    "mask_blocks": {"mask": "11qk", "blocks": True},
    "mask_keys": {"mask": "b11k"},
    "mask_rows": {"mask": "bhq1"},
    "bias": {"bias": "bhqk"},
    "bias_shared": {"bias": "1hqk"},
    "bias_float32": {"bias": "b1qk", "wide_bias": True},
    "bias_keys": {"bias": "b11k"},
    "bias_rows": {"bias": "1hq1", "sinks": True},  # without a sink, the softmax would cancel it
    "bias_blocks": {"bias": "11qk", "blocks": True},
    "dropout": {"dropout": 0.25},
    "dlse": {"dlse": True},
    "value_size_less": {"value_size": 32},
    "value_size_more": {"value_size": 136},
    "packed": {"packed": "qk", "sequences": 4},
    "packed_causal": {"packed": "qk", "sequences": 4, "causal": True, "index_dtype": torch.int64},
    "packed_queries": {"packed": "q"},
    "packed_keys": {"packed": "k"},
    "packed_limits": {"packed": "qk", "limits": ALL_LIMITS, "sequences": 4, "causal": True},
    "query_lengths": {"limits": "query_lengths", "causal": True},
    "key_lengths": {"limits": "key_lengths", "causal": True},
    "key_starts": {"limits": "key_starts"},
    "cache_rows": {"cache_rows": True},
    "pages_of_16": {"page_size": 16, "limits": "key_lengths", "causal": True},
    "pages_of_7": {"page_size": 7, "limits": "key_lengths key_starts"},
    "pages_of_256": {"page_size": 256, "packed": "q"},
    "splits": {"splits": 3},
    "batch_invariant": {"batch_invariant": True, "limits": "key_lengths"},
}

CPU_SHAPES = {
    "fp32": Case(110, 150, 24, torch.float32),
    "decode": Case(3, 200, 16, torch.float16, heads=8),
}
GPU_SHAPES = {
    "d64": Case(290, 420, 64, torch.float16, "cuda"),
    "d128": Case(420, 392, 128, torch.bfloat16, "cuda"),
    "d256": Case(200, 270, 256, torch.bfloat16, "cuda"),
    "decode": Case(2, 900, 128, torch.bfloat16, "cuda", sequences=3, heads=8),
}
UNTUNED_SHAPES = {
    "fp32": Case(110, 150, 40, torch.float32, "cuda"),
    "d512": Case(70, 100, 512, torch.bfloat16, "cuda"),
}


def on_back_ends(cpu, gpu, untuned):
    """Parameters (backend, case) from three dicts of cases. The untuned kernels are the same on both GPU paths."""
    tables = [(isa, cpu) for isa in seqfuse.cpu_isas()] + [(path, gpu) for path in GPU_PATHS] + [("cuda", untuned)]
    parameters = [
        pytest.param(path, case, id=f"{path}-{name}", marks=[pytest.mark.gpu] if path in GPU_PATHS else [])
        for path, table in tables
        for name, case in table.items()
    ]
    return pytest.mark.parametrize(("backend", "case"), parameters, indirect=["backend"])


def alone(shapes):
    cases = {f"{shape}-{name}": case.but(**each) for shape, case in shapes.items() for name, each in OPTIONS.items()}
    # dsinks has one value for each head. In float32 nothing else rounds, and the largest of four errors is luck.
    few = [name for name, case in cases.items() if case.sinks and case.dtype == torch.float32 and case.device == "cpu"]
    return cases | {name: cases[name].but(heads=16) for name in few}


def sample(device, **counts):
    kinds = [kind for kind, count in counts.items() for _ in range(count)]
    return {f"{kind}-{seed}": random_case(seed, device, kind) for seed, kind in enumerate(kinds)}


@on_back_ends(alone(CPU_SHAPES), alone(GPU_SHAPES), alone(UNTUNED_SHAPES))
def test_alone(backend, case):
    case.check()


@on_back_ends(
    sample("cpu", half=30, decode=20, fp32=30, d512=3),
    sample("cuda", half=90, decode=50),
    sample("cuda", fp32=25, d512=15),
)
def test_combined(backend, case):
    case.check()


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_values_narrower_than_keys_at_192_and_128(device, causal):
    Case(*((300, 333) if device == "cuda" else (20, 33)), 192, device=device, value_size=128, causal=causal).check()


def test_packed_lengths_around_every_tile(backend):
    lengths = sorted({0, 1, 2, *(tile + step for tile in TILES[backend.device] for step in (-1, 0, 1))})
    shapes = [(size, torch.bfloat16) for size in (64, 128, 256)] if backend.is_cuda else [(8, torch.float32)]
    common = {"device": backend.device, "sequences": len(lengths), "packed": "qk", "heads": 2, "kv_heads": 1}
    turns = [(0, True), (len(lengths) // 3, False), (len(lengths) // 2, True)]
    check_all(
        Case(tuple(lengths), tuple(lengths[turn:] + lengths[:turn]), *shape, causal=causal, **common)
        for shape in shapes
        for turn, causal in (turns if backend.is_cuda else turns[:2])
    )


def test_windows_and_chunks_around_every_tile(backend):
    widths = [0, 1, *(tile + step for tile in (64, 128) for step in (-1, 0, 1))]
    options = [{"window": (width, 0)} for width in widths] + [{"window": (3, width)} for width in widths]
    options += [{"chunk": width} for width in widths[1:]]
    shapes = [Case(400, 400, 64), Case(300, 470, 128), Case(400, 210, 256)]
    if not backend.is_cuda:
        shapes = [
            Case(*lengths, 8, torch.float32, sequences=1, heads=2) for lengths in [(190, 190), (70, 270), (200, 140)]
        ]
    check_all(case.but(device=backend.device, **each) for case, each in zip(itertools.cycle(shapes), options))


def test_masks_and_biases_with_lengths_around_every_tile(backend):
    lengths = [1, 2, 63, 64, 65, 127, 128, 129]
    sizes, dtype = ([64, 128, 256], torch.float16) if backend.is_cuda else ([8], torch.float32)
    check_all(
        Case(*pair, size, dtype, backend.device, 16 if min(pair) < 3 else 1, mask="1hqk", bias="b1qk", dropout=0.1)
        for pair, size in zip(zip(lengths, lengths[3:] + lengths[:3], strict=True), itertools.cycle(sizes))
    )


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (0, 0)])
@pytest.mark.parametrize("packed", ["", "qk"], ids=["batched", "packed"])
def test_no_queries_or_no_keys(device, queries, keys, packed):
    everything = {"window": 3, "softcap": 2.0, "dropout": 0.1, "slopes": "heads", "mask": "bhqk", "bias": "1h1k"}
    check_all(Case(queries, keys, device=device, packed=packed, sinks=sinks, **everything) for sinks in (False, True))


def test_a_pack_of_no_sequences(device):
    q = torch.full((1, 5, 2, 64), torch.nan, dtype=torch.bfloat16, device=device, requires_grad=True)
    boundaries = torch.zeros(1, dtype=torch.int32, device=device)
    out, lse = seqfuse.attention(q, q, q, cu_seqlens_q=boundaries, cu_seqlens_k=boundaries, return_lse=True)
    assert not out.any()
    assert lse.isneginf().all()
    assert not torch.autograd.grad(out, q, q.detach())[0].any()


SANITIZED = {
    "band": Case(150, 210, window=(70, 9), chunk=128, softcap=5.0, sinks=True, dlse=True),
    "packed": Case(140, 140, 128, sequences=4, packed="qk", limits=ALL_LIMITS, causal=True),
    "mask": Case(131, 197, 128, sequences=1, mask="11qk", blocks=True),
    "bias": Case(131, 200, 72, bias="1hqk", slopes="heads", dropout=0.2),
    "d256": Case(70, 133, 256, packed="qk", mask="1hqk", bias="11qk", value_size=128, deterministic=True),
    "pages": Case(70, 133, 128, page_size=16, limits="key_lengths", causal=True),
    "decode": Case(2, 500, 128, heads=8, page_size=7, limits="key_lengths key_starts", sinks=True, splits=3),
    "decode_rows": Case(1, 300, heads=8, cache_rows=True, limits="key_lengths", window=100),
    "fp32": Case(37, 70, 20, torch.float32, packed="qk", bias="1hqk", sinks=True, dropout=0.2),
    "d512": Case(20, 33, 512, mask="b11k", causal=True),
}


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("backend", GPU_PATHS, indirect=True)
@pytest.mark.parametrize("name", SANITIZED)
def test_partial_tiles_with_options(backend, name):
    SANITIZED[name].but(device="cuda").check_against_cpu()


@pytest.mark.parametrize(
    "options",
    [
        {"packed": "qk", "window": (2, 1), "mask": "1hqk", "bias": "11qk", "sinks": True},
        {"page_size": 3, "chunk": 4, "slopes": "sequences", "softcap": 1.5, "bias": "bh1k"},
        {"cache_rows": True, "packed": "q", "causal": True, "top_left": True, "slopes": "heads"},
    ],
    ids=["packed", "paged", "cache_rows"],
)
def test_the_reference_is_the_definition(options):
    case = Case(6, 9, 4, torch.float32, sequences=3, limits=ALL_LIMITS, **options)
    given = {name: widen(value) for name, value in case.arguments().items()}
    keywords = {name: value for name, value in given.items() if name in reference.__annotations__}
    out, lse = reference(**keywords, return_lse=True)
    expected_out, expected_lse = torch.zeros_like(out), torch.full_like(lse, -torch.inf)
    for sequence, head in itertools.product(range(case.sequences), range(case.heads)):
        item, first = (0, int(given["cu_seqlens_q"][sequence])) if "q" in case.packed else (sequence, 0)
        for i in range(int(given["query_lengths"][sequence])):
            place = (item, head, first + i)
            terms = list(terms_by_hand(case, given, sequence, i, place))
            total = sum(weight for weight, _ in terms) + (math.exp(given["sinks"][head]) if case.sinks else 0)
            if total:
                expected_lse[place] = math.log(total)
                expected_out[item, first + i, head] = sum(weight / total * value for weight, value in terms)
    assert expected_out.any()
    torch.testing.assert_close((out, lse), (expected_out, expected_lse))


def terms_by_hand(case, given, sequence, i, place):
    """Yields (exp(score), value) for each key that a sequence's query i sees. `place` is its item, head and row."""
    item, head, row = place
    start, end = int(given["key_starts"][sequence]), int(given["key_lengths"][sequence])
    p = i if case.top_left else i + end - start - int(given["query_lengths"][sequence])
    for j in range(end - start):
        column = start + j + (int(given["cu_seqlens_k"][sequence]) if "k" in case.packed else 0)
        if case.page_size:
            key = (given["page_table"][sequence, column // case.page_size], column % case.page_size, head // 2)
        else:
            key = (given["cache_rows"][sequence] if case.cache_rows else item, column, head // 2)
        score = given["q"][item, row, head] @ given["k"][key] / 2
        if case.softcap:
            score = case.softcap * math.tanh(score / case.softcap)
        if case.bias:
            score += given["bias"].expand(-1, case.heads, given["q"].shape[1], -1)[(*place, column)]
        if case.slopes:
            score -= given["alibi_slopes"].expand(case.sequences, -1)[sequence, head] * abs(p - j)
        hidden = (
            (case.causal and j > p)
            or (case.window and not p - case.window[0] <= j <= p + case.window[1])
            or (case.chunk and j // case.chunk != p // case.chunk)
            or (case.mask and not given["mask"][(*place, column)])
        )
        if not hidden:
            yield math.exp(score), given["v"][key]
