"""seqfuse.cache_append and seqfuse.attention_with_cache."""

import pytest
import torch

import seqfuse
from cache_cases import CACHES, check_step, solved, step_inputs
from compile_cases import assert_compiles, opcheck
from helpers import assert_same_bits, changed, randn, require_memory
from layouts import VIEWS, surrounded_by_nan
from seqfuse.reference.cache import cache_append as reference_append

pytestmark = pytest.mark.usefixtures("poison")

step = seqfuse.attention_with_cache
each_cache = pytest.mark.parametrize("slots", ["", "rows", 1, 7, 16], ids=str)


def without_queries(inputs):
    return {name: each for name, each in inputs.items() if name not in ("q", "cu_seqlens_q")}


@pytest.mark.sanitize
@each_cache
@pytest.mark.parametrize("new", [1, 18, (2, 0, 9)], ids=str)
def test_caches_and_new_tokens(backend, slots, new):
    check_step(step_inputs(backend.device, new=new, slots=slots) | {"causal": True}, step)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"rotary": False, "dtype": torch.float16}, {}),
        ({"sizes": (192, 128)}, {"interleaved": True, "window": (9, 0)}),
        ({"sizes": (20, 6), "dtype": torch.float32}, {"softcap": 2.0}),
        ({}, {"advance_queries": False}),
        ({"new": (2, 1, 3)}, {"advance_queries": False, "offsets": [9, 1, 0]}),
        ({"slots": 4}, {"key_starts": [2, 0, 30], "causal": True}),
        ({"new": 0}, {}),
    ],
    ids=str,
)
def test_options(device, shape, options):
    options = {name: torch.tensor(x, device=device) if isinstance(x, list) else x for name, x in options.items()}
    check_step(step_inputs(device, **shape) | options, step)


@each_cache
def test_append_alone(backend, slots):
    inputs = without_queries(step_inputs(backend.device, new=(2, 0, 9), slots=slots, rotary=False))
    before = inputs["cache_lengths"].clone()
    actual, expected = solved(inputs, seqfuse.cache_append), solved(inputs, reference_append)
    for name, value in actual.items():
        assert_same_bits(value, expected[name], name)
    assert_same_bits(inputs["cache_lengths"], before)


@pytest.mark.parametrize("view", [VIEWS["every_other"], VIEWS["axes_reversed"], surrounded_by_nan])
def test_strided_tokens_and_caches(backend, view):
    inputs = without_queries(step_inputs(backend.device))
    expected, strided = solved(inputs, seqfuse.cache_append), changed(inputs, view)
    seqfuse.cache_append(**strided)
    for name in CACHES:
        assert_same_bits(strided[name], expected[name], name)


def test_steps_equal_one_prefill(device):
    inputs = step_inputs(device, lengths=(0, 0), new=6, slots=4, dtype=torch.float32) | {"causal": True}
    whole = solved(inputs, step)
    for token in range(6):
        own = changed(inputs, lambda each, token=token: each[:, token : token + 1], ["q", "k", "v"])
        out = step(**own | {"cache_lengths": inputs["cache_lengths"] + token})
        torch.testing.assert_close(out, whole["out"][:, token : token + 1])
    for name in CACHES:
        assert_same_bits(inputs[name], whole[name], name)


def test_only_the_named_slots_of_a_cache_past_32_bits_change(device):
    require_memory(device, 12)
    storage = torch.empty(4 * 2**30 + 2**16, dtype=torch.float16, device=device)
    k_cache, v_cache = storage.as_strided((2, 5, 4, 32, 128), (2**15, 2**30, 4096, 128, 1)).zero_()
    k, v = randn(2, 4, 3, 32, 128, dtype=torch.float16, device=device)
    rows = torch.arange(1, 5, dtype=torch.int32, device=device)
    seqfuse.cache_append(k_cache, v_cache, k, v, torch.ones_like(rows), cache_rows=rows)
    for cache, new in ((k_cache, k), (v_cache, v)):
        assert_same_bits(cache[1:, 1:], new)
        assert not cache[0].any()
        assert not cache[:, 0].any()


def test_more_than_65535_sequences(device):
    k, v = randn(2, 65537, 1, 1, 2, device=device)
    k_cache, v_cache = torch.zeros(2, 65537, 2, 1, 2, device=device)
    lengths = torch.arange(65537, device=device) % 2
    assert torch.equal(seqfuse.cache_append(k_cache, v_cache, k, v, lengths), lengths.int() + 1)
    assert_same_bits(v_cache[torch.arange(65537), lengths], v[:, 0])


def full_cache(device, paged):
    """Two sequences that fill 512 rows, inside more memory."""
    inputs = step_inputs(device, lengths=(511, 511), new=1, slots=256 if paged else "", rotary=False)
    inputs["cache_lengths"] += 1
    return changed(inputs, lambda each: surrounded_by_nan(each.nan_to_num()), CACHES)


@pytest.mark.parametrize("paged", [False, True])
def test_a_full_cache_is_refused(device, paged):
    inputs = full_cache(device, paged)
    before = [inputs[name]._base.clone() for name in CACHES]
    with seqfuse.override_settings(check="1"), pytest.raises(ValueError, match=r"^cache_lengths: got 512 .* of 512$"):
        step(**inputs)
    for name, old in zip(CACHES, before, strict=True):
        assert_same_bits(inputs[name]._base, old)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("paged", "change"),
    [
        (False, {}),
        (True, {}),
        (False, {"cache_lengths": [-1, 2**63 - 1]}),
        (False, {"cache_lengths": [0, 0], "cache_rows": [-1, 2]}),
        (True, {"cache_lengths": [0, 0], "page_table": [[-1, 0], [6, 0]]}),
    ],
    ids=str,
)
def test_gpu_leaves_out_tokens_that_have_no_place(paged, change):
    inputs = full_cache("cuda", paged) | {name: torch.tensor(each, device="cuda") for name, each in change.items()}
    before = [inputs[name]._base.clone() for name in CACHES]
    with seqfuse.override_settings(check="0"):
        assert step(**inputs).isfinite().all()
    for name, old in zip(CACHES, before, strict=True):
        assert_same_bits(inputs[name]._base, old)


@pytest.mark.gpu
@pytest.mark.parametrize("new", [1, (2, 0, 1)], ids=str)
def test_a_graph_follows_the_lengths(new):
    inputs = step_inputs("cuda", lengths=(900, 900, 900), new=new, slots=16) | {"causal": True}
    inputs = changed(inputs, torch.nan_to_num, CACHES)
    solved(inputs, step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(**inputs)
    for lengths in ([0, 3, 900], [700, 64, 1]):
        inputs["cache_lengths"].copy_(torch.tensor(lengths))
        expected = solved(inputs, step)
        graph.replay()
        for actual, value in zip((out, inputs["k_cache"], inputs["v_cache"]), expected.values(), strict=True):
            assert_same_bits(actual, value)


@pytest.mark.parametrize("name", ["q", "v"])
def test_it_runs_under_autograd_but_has_no_gradient(device, name):
    inputs = step_inputs(device, rotary=False)
    inputs[name].requires_grad_()
    with pytest.raises(NotImplementedError, match="appending to a cache has no gradient"):
        step(**inputs).sum().backward()


def test_compiles():
    def function(inputs):
        return step(**inputs, causal=True)

    calls = [(changed(step_inputs("cpu", lengths=(5, n), new=4, slots=8), torch.nan_to_num),) for n in (100, 120)]
    assert opcheck(function, *calls[0]) == ["cache_append", "attention"]
    assert_compiles(function, *calls)


@pytest.mark.parametrize(
    ("name", "change", "kind", "message"),
    [
        ("v", lambda _: None, ValueError, "v: got nothing"),
        ("cache_lengths", lambda _: None, TypeError, "cache_lengths: got None"),
        ("cache_lengths", lambda each: each[:2], ValueError, "cache_lengths: got shape"),
        ("cache_lengths", lambda each: each - 1, ValueError, "cache_lengths: got -1 at position 1"),
        ("k", lambda each: each.half(), ValueError, "k_cache: got dtype"),
        ("v", lambda each: each[:, :2], ValueError, "v: got shape"),
        ("q", lambda each: each[..., :16], ValueError, "q: got shape"),
        ("v_cache", lambda each: each[:1].expand_as(each), ValueError, "v_cache: got "),
        ("sin", lambda _: None, ValueError, "sin: got "),
        ("page_table", lambda each: each * 0 + 99, ValueError, r"page_table: got 99 at \(0, 0\)"),
        ("cache_rows", lambda _: torch.arange(3), ValueError, "cache_rows: got "),
        ("offsets", lambda _: torch.tensor([0, 0, 99]), ValueError, "cos: got 57 positions, expected 99 to 101"),
        ("layout", lambda _: "bhsd", TypeError, "layout: got "),
    ],
)
def test_bad_arguments_leave_the_cache(device, name, change, kind, message):
    inputs = step_inputs(device, slots=16)
    before, value = inputs["k_cache"].clone(), change(inputs.get(name))
    with seqfuse.override_settings(check="1"), pytest.raises(kind, match=f"^{message}"):
        step(**inputs | {name: value.to(device) if torch.is_tensor(value) else value})
    assert_same_bits(inputs["k_cache"], before)


def test_two_sequences_may_not_append_to_one_row():
    inputs = step_inputs("cpu", slots="rows")
    with pytest.raises(ValueError, match="^cache_rows: got slot 1 twice"):
        step(**inputs | {"cache_rows": torch.tensor([1, 0, 1])})


def test_rotary_needs_new_keys():
    with pytest.raises(ValueError, match="^k: got nothing"):
        step(**step_inputs("cpu") | {"k": None, "v": None})
