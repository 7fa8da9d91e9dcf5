"""What the gated delta rule and SSD have in common: shapes, packing, and the kinds of fault that others have had."""

import hypothesis
import pytest
import torch
from hypothesis import strategies

import seqfuse
from helpers import assert_same_bits, assert_threads_change_no_bit, changed, require_memory, run_with_gradients
from layouts import VIEWS, spreader, surrounded_by_nan
from matrix_scan_cases import BF16, F16, F32, ODD_SIZES, SIZES, assert_accurate, both_scans

pytestmark = [pytest.mark.usefixtures("poison"), both_scans]


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_every_option(backend, scan, dtype):
    results = scan.check(scan.inputs(backend.device, length=200, dtype=dtype))
    assert (results["out"].dtype, results["final_state"].dtype) == (dtype, F32)


@pytest.mark.sanitize
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_sizes(backend, scan, sizes):
    """With several chunks, a partial one, packing and shared keys, so that it serves a sanitizer too."""
    length = 210 if backend.is_cuda else 90
    heads = 2 if sizes == (256, 512) else 4
    scan.check(
        scan.inputs(
            backend.device, sizes=sizes, length=length, lengths=[length - 13, 11], heads=heads, groups=heads // 2
        )
    )


@pytest.mark.parametrize("sizes", SIZES[:5], ids=str)
def test_sizes_in_float16(device, scan, sizes):
    scan.check(scan.inputs(device, batch=1, heads=2, sizes=sizes, dtype=F16))


@pytest.mark.parametrize("sizes", ODD_SIZES, ids=str)
def test_odd_sizes(backend, scan, sizes):
    """A normalised key of one value is its sign, whose gradient is all rounding."""
    scan.check(scan.inputs(backend.device, sizes=sizes, dtype=F32, without=("normalize_qk",) * (sizes[0] == 1)))


@pytest.mark.parametrize(("heads", "groups"), [(1, 1), (3, 3), (6, 2), (7, 1), (16, 1), (16, 8)])
def test_heads_that_share_keys(device, scan, heads, groups):
    scan.check(scan.inputs(device, batch=3 if heads < 4 else 1, heads=heads, groups=groups))


EDGES = [0, 1, 2, *(tile + step for tile in (16, 32, 64, 128) for step in (-1, 0, 1))]


@pytest.mark.parametrize("length", EDGES)
def test_lengths_around_tiles(backend, scan, length):
    scan.check(scan.inputs(backend.device, length=length))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_packed_lengths_around_tiles(device, scan, index_dtype):
    lengths = [*EDGES[:12], 0, 0, 129, 0]
    sizes = (128, 128) if device == "cuda" and index_dtype == torch.int32 else None
    inputs = scan.inputs(device, length=sum(lengths), lengths=lengths, heads=2, groups=1, sizes=sizes)
    scan.check(inputs | {"cu_seqlens": inputs["cu_seqlens"].to(index_dtype)})


@pytest.mark.parametrize(
    "shape",
    [{"batch": 0}, {"heads": 0, "groups": 0}, {"lengths": []}, {"lengths": [0, 0]}, {"lengths": [0], "length": 0}],
    ids=str,
)
def test_nothing_to_scan(device, scan, shape):
    scan.check(scan.inputs(device, **shape))


@pytest.mark.parametrize("unused", ["out", "final_state"])
def test_loss_of_one_output(device, scan, unused):
    inputs = scan.inputs(device)
    scan.check(inputs, scan.upstream(inputs) | {unused: None})


@pytest.mark.parametrize("sizes", [(64, 64), (128, 128)], ids=str)
def test_no_gradient_gives_the_same_results(device, scan, sizes):
    inputs = scan.inputs(device, length=150, sizes=sizes)
    results = scan.run(inputs, scan.upstream(inputs))
    assert_accurate(dict(zip(("out", "final_state"), scan.function(**inputs), strict=True)), results)


@pytest.mark.parametrize("cuts", [[64], [1, 2, 77], [0, 33, 149, 150]], ids=str)
def test_split_equals_whole(backend, scan, cuts):
    scan.check(scan.inputs(backend.device, length=150), function=scan.in_pieces(cuts))


@hypothesis.settings(max_examples=10, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(
    lengths=strategies.lists(strategies.integers(0, 90), min_size=1, max_size=4),
    spare=strategies.integers(0, 70),
    sizes=strategies.tuples(*[strategies.integers(1, 10).map(lambda eighths: 8 * eighths)] * 2),
    sharing=strategies.integers(1, 3),
)
def test_any_pack(device, scan, lengths, spare, sizes, sharing):
    torch.manual_seed(0)
    heads = {"heads": 4 * sharing, "groups": 4}  # with two, the sums over all tokens can both cancel by chance
    scan.check(scan.inputs(device, length=sum(lengths) + spare, lengths=lengths, sizes=sizes, **heads))


def slow_to_forget(inputs):
    """Then no stretch of tokens can be computed without all that came before."""
    if "A" in inputs:
        return inputs | {"A": inputs["A"] * 1e-3}
    return inputs | {"A_log": inputs["A_log"] - 7, "beta": inputs["beta"] - 4}


@pytest.mark.parametrize("lengths", [None, [1500, 0, 37, 560]], ids=["dense", "packed"])
def test_long_sequences_with_few_heads(device, scan, lengths):
    """A back end may split time here."""
    scan.check(slow_to_forget(scan.inputs(device, batch=1, length=2100, heads=2, groups=1, lengths=lengths)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        {"length": 600, "sizes": (128, 72)},
        {"length": 1600, "lengths": [900, 1, 0], "sizes": (40, 24)},
        {"length": 2300, "sizes": (120, 72)},
        {"length": 8400, "lengths": [100, 0, 1900, 5], "sizes": (24, 8), "dtype": F16},
    ],
    ids=["catching_up", "catching_up_packed", "linked", "linked_packed"],
)
def test_each_way_that_a_gpu_splits_time(scan, shape):
    """SSD's backward pass splits it only without a gate. The plan goes by the mean length, spare tokens included."""
    scan.check(slow_to_forget(scan.inputs("cuda", batch=1, heads=2, groups=1, without=("z",), **shape)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        {"batch": 1, "length": 32768 + 70, "heads": 8, "groups": 2, "sizes": (128, 128)},
        {"batch": 1, "length": 8192, "heads": 32, "groups": 16, "sizes": (128, 128)},
        {"batch": 4, "length": 4096, "heads": 16, "groups": 16, "sizes": (128, 128)},
        {"batch": 4, "length": 4096, "heads": 64, "groups": 1, "sizes": (128, 64)},
        {"batch": 8, "length": 4096, "heads": 16, "groups": 16, "sizes": (128, 128)},
        {"batch": 1, "length": 4096, "heads": 6, "groups": 6, "sizes": (256, 512)},
    ],
    ids=["few_heads", "long", "train", "one_group", "sliced", "wide"],
)
def test_split_equals_whole_at_model_sizes(scan, shape):
    inputs = slow_to_forget(scan.inputs("cuda", **shape))
    upstream = scan.upstream(inputs)
    pieces = run_with_gradients(scan.in_pieces(range(500, shape["length"], 500)), inputs, upstream)
    assert_accurate(scan.run(inputs, upstream), pieces, slack=2)


@pytest.mark.parametrize(("axis", "stride"), [(0, 2**31), (0, 2**32), (1, (2**32 // 69 | 63) + 1), (2, 2**31 + 64)])
def test_offsets_past_32_bits(device, scan, axis, stride):
    """Every input that has a value for each token is a view into one buffer, most of it untouched."""
    require_memory(device, 12)
    inputs = scan.inputs(device, heads=3, groups=3, sizes=(16, 16))
    upstream = scan.upstream(inputs)
    spread = spreader(upstream["out"], axis, stride, slice_elements=2**12, tensors=8)
    actual = scan.run(changed(inputs, spread, scan.by_token), changed(upstream, spread, ["out"]))
    assert_accurate(actual, scan.exact(inputs, upstream))


@pytest.mark.gpu
@pytest.mark.large
def test_slices_of_a_wide_projection_past_32_bits(scan):
    inputs = scan.inputs("cuda", batch=1, length=65536, heads=8)
    upstream = scan.upstream(inputs)
    projection = upstream["out"].new_empty(1, 65536, 36864)
    widths = [inputs[name][0, 0].numel() for name in scan.by_token]
    parts = projection[..., -sum(widths) :].split(widths, dim=2)
    views = {
        name: part.view(inputs[name].shape).copy_(inputs[name]) for name, part in zip(scan.by_token, parts, strict=True)
    }
    assert_accurate(scan.run(inputs | views, upstream), scan.run(inputs, upstream), slack=2)


@pytest.mark.gpu
@pytest.mark.large
def test_one_sequence_past_32_bits(scan, monkeypatch):
    """Its last tokens lie past 2^31 in every tensor with the output's shape, and their checkpoints further still."""
    monkeypatch.undo()  # poisoning would double the memory
    require_memory("cuda", 70)
    period, tail = 4096, 524288
    inputs = scan.inputs("cuda", batch=1, length=period, heads=32, groups=8, sizes=(128, 128), without=("z",))
    upstream = scan.upstream(inputs)
    inputs, upstream = (
        changed(each, lambda tensor: torch.cat([tensor] * (tail // period + 1), 1), [*scan.by_token, "out"])
        for each in (inputs, upstream)
    )
    state = scan.function(**scan.tokens(inputs, 0, tail))[1]
    expected = scan.run(scan.tokens(inputs, tail, None) | {"initial_state": state}, scan.tokens(upstream, tail, None))
    actual = scan.tokens(scan.run(inputs, upstream), tail, None)
    names = ["out", "final_state", *(f"d{name}" for name in scan.by_token if name in inputs)]
    assert_accurate({name: actual[name] for name in names}, expected, slack=2)


MANY = 65537


@pytest.mark.parametrize(
    "shape",
    [{"batch": MANY, "heads": 1, "groups": 1}, {"batch": 1, "heads": MANY, "groups": MANY}],
    ids=["batch", "heads"],
)
def test_more_than_65535(device, scan, shape):
    scan.check(scan.inputs(device, length=2, sizes=(8, 8) if device == "cuda" else (2, 2), **shape))


def test_more_than_65535_packed_sequences(device, scan):
    def packed(**inputs):
        inputs = changed(inputs, lambda each: each.flatten(0, 1)[None], scan.by_token)
        out, state = scan.function(**inputs, cu_seqlens=torch.arange(0, 2 * MANY + 1, 2, device=device))
        return out[0].unflatten(0, (MANY, 2)), state

    sizes = (8, 8) if device == "cuda" else (2, 2)
    scan.check(scan.inputs(device, batch=MANY, length=2, heads=1, groups=1, sizes=sizes), function=packed)


@pytest.mark.parametrize("margin", [8, 3])
def test_slices_surrounded_by_nan(backend, scan, margin):
    inputs = scan.inputs(backend.device, sizes=(24, 40))
    scan.check(*(changed(each, lambda t: surrounded_by_nan(t, margin)) for each in (inputs, scan.upstream(inputs))))


def test_spare_tokens_are_ignored_and_give_zeros(backend, scan):
    inputs = scan.inputs(backend.device, length=300, lengths=[36, 72, 116])
    upstream = scan.upstream(inputs)
    for tensor in (*(inputs[name] for name in scan.by_token), upstream["out"]):
        tensor[:, 224:] = torch.nan
    results = scan.check(inputs, upstream)
    for name in ("out", *(f"d{name}" for name in scan.by_token)):
        assert not results[name][:, 224:].any(), name


def test_nan_stays_in_its_sequence(backend, scan):
    inputs = scan.inputs(backend.device, length=150, lengths=[30, 71, 49])
    upstream = scan.upstream(inputs)
    clean = scan.run(inputs, upstream)
    for tensor in (*(inputs[name] for name in scan.by_token), upstream["out"]):
        tensor[:, 30:101] = torch.nan
    dirty = scan.run(inputs, upstream)
    assert dirty["out"][:, 30:101].isnan().all()
    for name in ("out", *(f"d{name}" for name in scan.by_token)):
        for others in (slice(0, 30), slice(101, 150)):
            assert_same_bits(dirty[name][:, others], clean[name][:, others], name)
    for name in ("final_state", "dinitial_state"):
        assert_same_bits(dirty[name][::2], clean[name][::2], name)


@pytest.mark.parametrize("view", VIEWS)
def test_strided_inputs_and_upstream_gradients(backend, scan, view):
    """Keys whose values are all alike are the stable range's matter, not this test's."""
    inputs = scan.inputs(backend.device)
    strided = changed(inputs, VIEWS[view]) | ({"k": inputs["k"]} if view == "same_last" and "k" in inputs else {})
    scan.check(strided, changed(scan.upstream(inputs), VIEWS[view]))


@pytest.mark.parametrize("layout", ["heads_first", "projection", "shared_heads"])
def test_usual_views_are_not_copied(device, scan, layout):
    arrange = {
        "heads_first": lambda each: each.transpose(1, 2).contiguous().transpose(1, 2),
        "projection": lambda each: surrounded_by_nan(each.flatten(2)).unflatten(2, each.shape[2:]),
        "shared_heads": lambda each: each[:, :, :1].expand_as(each),
    }[layout]
    inputs = scan.inputs(device)
    with seqfuse.record_calls() as calls:
        scan.check(changed(inputs, arrange, scan.by_token), changed(scan.upstream(inputs), arrange, ["out"]))
    assert [call.op for call in calls] == [f"{scan.name}_forward", f"{scan.name}_backward"]
    assert layout == "shared_heads" or not any(call.copied for call in calls)


def test_gradient_of_a_plain_sum(device, scan):
    inputs = scan.inputs(device)
    scan.check(inputs, changed(scan.upstream(inputs), lambda each: each.new_ones(()).expand(each.shape)))


def assert_repeatable(scan, inputs, runs):
    upstream = scan.upstream(inputs)
    first = scan.run(inputs, upstream)
    for _ in range(runs - 1):
        results = scan.run(inputs, upstream)
        same = torch.stack([(value == first[name]).all() for name, value in results.items()]).tolist()
        assert all(same), [name for name, equal in zip(results, same, strict=True) if not equal]


@pytest.mark.parametrize("shape", [{}, {"length": 700, "lengths": [500, 0, 199], "heads": 8, "groups": 1}], ids=str)
def test_repeats_give_the_same_bits(backend, scan, shape):
    assert_repeatable(scan, scan.inputs(backend.device, **shape), 10)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "length", "heads", "groups"), [(4, 700, 48, 4), (1, 8000, 4, 2)])
@pytest.mark.parametrize("sizes", SIZES[:5], ids=str)
def test_repeats_give_the_same_bits_on_a_busy_gpu(scan, sizes, batch, length, heads, groups):
    """Another stream's work changes which blocks run together."""
    inputs = scan.inputs("cuda", batch=batch, length=length, heads=heads, groups=groups, sizes=sizes)
    with torch.cuda.stream(torch.cuda.Stream()):
        rival = torch.ones(2**24, device="cuda")
        for _ in range(100):
            rival.sin_()
    assert_repeatable(scan, inputs, 6)
    torch.cuda.synchronize()


def test_cpu_bits_do_not_depend_on_the_thread_count(scan):
    inputs = scan.inputs("cpu", batch=1, length=300, heads=6)
    upstream = scan.upstream(inputs)
    assert_threads_change_no_bit(lambda: scan.run(inputs, upstream))


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shape",
    [
        {"sizes": (40, 40), "length": 330},
        {"sizes": (128, 72), "length": 290, "lengths": [270, 11]},
        {"sizes": (128, 64), "length": 190, "lengths": [140, 0, 30]},
        {"sizes": (192, 64), "length": 160, "lengths": [150, 0, 5]},
        {"sizes": (72, 16), "length": 530, "heads": 1},
        {"sizes": (56, 16), "length": 2000, "heads": 1, "without": ("z",)},
    ],
    ids=["64_keys", "128_keys", "one_launch", "256_keys", "catching_up", "linked"],
)
def test_paths_agree_when_every_stage_is_used_again(scan, shape):
    """For the sanitizers, so it needs no reference. The delta rule's chunks are rounded in each of the three ways."""
    inputs = scan.inputs("cuda", **{"batch": 1, "heads": 2, "groups": 1} | shape)
    if "k" in inputs:
        inputs["k"][:, 64:128] = inputs["k"][:, :1]
        inputs["beta"][:, 64:128, -1] = 9
        inputs["g"] = torch.full_like(inputs["g"], -0.002, dtype=F32)
        inputs["beta"][:, 128:] -= 3
        inputs |= {"A_log": None, "dt_bias": None, "beta_activation": "double_sigmoid"}
    upstream = scan.upstream(inputs)
    with seqfuse.override_settings(cuda_path="portable"):
        portable = scan.run(inputs, upstream)
    assert_accurate(scan.run(inputs, upstream), portable, slack=2)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "bounds", [[0, 50, 10**6], [0, 60, 20, 70], [-(10**6), 30, 70], [0, 2**31 - 1, -(2**31)]], ids=str
)
def test_gpu_clamps_boundaries_that_it_cannot_check(scan, bounds, poison):
    inputs = scan.inputs("cuda", lengths=[1] * (len(bounds) - 1))
    inputs["cu_seqlens"].copy_(torch.tensor(bounds))
    with seqfuse.override_settings(check="0"):
        scan.run(inputs, scan.upstream(inputs))
    torch.cuda.synchronize()
    poison.check()
