"""The causal convolution's values: outputs, states and gradients on every back end."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import seqfuse
from conv_cases import DTYPES, LAYOUTS, check, in_layout, make_case, random_ids
from helpers import (
    all_changed,
    assert_same_bits,
    assert_same_results,
    assert_threads_change_no_bit,
    assert_within_bound,
    randn,
    run_with_gradients,
    widen,
)
from layouts import surrounded_by_nan, with_huge_stride
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops.causal_conv1d import SILU, causal_conv1d_backward
from seqfuse.reference.causal_conv1d import causal_conv1d as reference

pytestmark = pytest.mark.usefixtures("poison")
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def run(inputs, upstream):
    return run_with_gradients(seqfuse.causal_conv1d, inputs, upstream)


def test_reference_is_the_recurrence():
    inputs, _ = make_case("cpu", 1, 3, 9, width=3, dtype=torch.float64)
    out, final_state = reference(**inputs)
    window = inputs["initial_state"][0]
    for t in range(9):
        window = torch.cat([window[:, -2:], inputs["x"][0, :, t, None]], dim=1)
        z = (window * inputs["weight"]).sum(1) + inputs["bias"]
        torch.testing.assert_close(out[0, :, t], z / (1 + torch.exp(-z)))
    assert torch.equal(final_state[0], window[:, 1:])


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize(
    ("kernel", "channels", "length", "width"),
    [
        ("channel_first_aligned", 5, 1040, 4),
        *(("channel_first", 5, 77, width) for width in (4, 7)),
        *(("channel_last", 24, 77, width) for width in (4, 7)),
        *(("strided", 21, 77, width) for width in (4, 7)),
    ],
)
def test_every_kernel_variant(backend, kernel, channels, length, width, dtype):
    layout = "channel_first" if kernel.startswith("channel_first") else "channel_last"
    options = {"channels": channels, "length": length, "width": width, "dtype": dtype, "layout": layout}
    inputs, upstream = make_case(backend.device, **options)
    with seqfuse.record_calls() as calls:
        results = check(inputs, upstream)
    short_name = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}[dtype]
    variant = f"{kernel}_{short_name}_w{4 if width <= 4 else 8}" if backend.is_cuda else backend.name
    assert [call.kernel for call in calls] == [f"sf_causal_conv1d_{each}_{variant}" for each in ("forward", "backward")]
    assert not any(call.copied for call in calls)
    assert results["out"].stride() == results["dx"].stride() == inputs["x"].stride()
    assert_same_results(run(inputs, upstream), results)
    check(*make_case(backend.device, states=False, seq_idx=random_ids(2, length, backend.device), **options))


@each_layout
@pytest.mark.parametrize("width", range(2, 9))
def test_widths(backend, layout, width):
    check(*make_case(backend.device, width=width, layout=layout))
    check(*make_case(backend.device, width=width, layout=layout, states=False, bias=None, activation=None))


@each_layout
def test_filter_dtypes_are_independent(device, layout):
    for dtype, weight_dtype, bias_dtype in itertools.permutations(DTYPES):
        inputs, upstream = make_case(device, dtype=dtype, layout=layout)
        inputs |= {"weight": inputs["weight"].to(weight_dtype), "bias": inputs["bias"].to(bias_dtype)}
        results = check(inputs, upstream)
        assert [results[name].dtype for name in ("out", "dweight", "dbias")] == [dtype, weight_dtype, bias_dtype]


@each_layout
@pytest.mark.parametrize("tile", [1, 4, 8, 16, 32, 64, 128, 256, 512, 1024])
def test_lengths_around_each_tile(backend, layout, tile):
    for length in (tile - 1, tile, tile + 1):
        check(*make_case(backend.device, 2, 20, length, dtype=torch.bfloat16, layout=layout))


@each_layout
@pytest.mark.parametrize("channels", [1, 15, 17, 127, 132, 257, 520])
def test_channels_around_each_tile(backend, layout, channels):
    check(*make_case(backend.device, 1, channels, 70, dtype=torch.float16, layout=layout))


@each_layout
@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)])
def test_empty_axes(backend, layout, shape):
    results = check(*make_case(backend.device, *shape, layout=layout))
    assert not results["dweight"].any()


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("width", [2, 4, 8])
def test_packed_sequences(backend, layout, width):
    """Empty sequences, ones shorter than the state, and spare tokens full of NaN."""
    lengths = [0, 1, 0, 2, 61, 3, 7, 512, 54, 0]
    inputs, upstream = make_case(backend.device, channels=8, length=700, width=width, layout=layout, lengths=lengths)
    inputs["x"][:, :, 640:] = upstream["out"][:, :, 640:] = torch.nan
    results = check(inputs, upstream)
    assert not results["out"][:, :, 640:].any()
    assert not results["dx"][:, :, 640:].any()
    wide = inputs["cu_seqlens"].long().repeat_interleave(2)[::2]
    assert_same_results(run(inputs | {"cu_seqlens": wide}, upstream), results)


@each_layout
def test_no_packed_sequences(device, layout):
    results = run(*make_case(device, layout=layout, lengths=[]))
    assert results["final_state"].shape == (0, 12, 3)
    assert not any(results[name].any() for name in ("out", "dx", "dweight", "dbias"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lengths=st.lists(st.integers(0, 9) | st.integers(0, 600), min_size=1, max_size=5),
    spare=st.integers(0, 9),
    channels=st.integers(1, 40),
    width=st.integers(2, 8),
    dtype=st.sampled_from(DTYPES[1:]),
    layout=st.sampled_from(LAYOUTS),
    states=st.booleans(),
)
def test_any_packing(device, lengths, spare, **options):
    torch.manual_seed(0)
    check(*make_case(device, length=sum(lengths) + spare, lengths=lengths, **options))


@each_layout
def test_seq_idx_keeps_nan_to_itself(backend, layout):
    ids = torch.tensor([[0] * 9 + [1] * 2 + [0] * 6 + [-1] * 5 + [2] * 18], dtype=torch.int32, device=backend.device)
    inputs, upstream = make_case(backend.device, 1, layout=layout, states=False, seq_idx=ids)
    clean = check(inputs, upstream)
    inputs["x"][:, :, 17:22] = upstream["out"][:, :, 17:22] = torch.nan
    assert_same_results(run(inputs, upstream), clean)
    inputs["x"][:, :, 9:11] = upstream["out"][:, :, 9:11] = torch.nan
    results = run(inputs, upstream)
    for name in ("out", "dx"):
        assert_same_bits(results[name][:, :, ids[0] != 1], clean[name][:, :, ids[0] != 1], name)


@each_layout
@pytest.mark.parametrize("width", [2, 3, 5])
def test_nan_reaches_only_as_far_as_the_filter(backend, layout, width):
    inputs, upstream = make_case(backend.device, 1, 4, 30, width=width, layout=layout)
    inputs["x"][:, :, 14] = torch.nan
    results = run(inputs, upstream)
    assert results["out"][0, 0].isnan().nonzero().flatten().tolist() == list(range(14, 14 + width))
    assert results["dx"][0, 0].isnan().nonzero().flatten().tolist() == list(range(15 - width, 14 + width))


@each_layout
@pytest.mark.parametrize("scale", [1e-20, 1e3, 1e15])
def test_extreme_values(backend, layout, scale):
    inputs, upstream = make_case(backend.device, dtype=torch.bfloat16, layout=layout)
    results = check(inputs | {"x": inputs["x"] * scale, "bias": inputs["bias"] * scale}, upstream)
    assert all(value.isfinite().all() for value in results.values())


@each_layout
@pytest.mark.parametrize("cuts", [[20], [0, 1, 2, 4, 4, 39], [3, 40]])
@pytest.mark.parametrize("width", [4, 8])
def test_split_equals_whole(backend, layout, cuts, width):
    def in_pieces(x, initial_state, **options):
        outputs = []
        for piece in x.tensor_split(cuts, dim=2):
            out, initial_state = seqfuse.causal_conv1d(piece, initial_state=initial_state, **options)
            outputs.append(out)
        return torch.cat(outputs, dim=2), initial_state

    inputs, upstream = make_case(backend.device, width=width, layout=layout)
    whole, split = run(inputs, upstream), run_with_gradients(in_pieces, inputs, upstream)
    assert_same_results(split, {name: whole[name] for name in ("out", "final_state")})
    torch.testing.assert_close(split, whole)


@pytest.mark.parametrize("unused", ["out", "final_state"])
def test_loss_on_one_output(device, unused):
    inputs, upstream = make_case(device)
    check(inputs, upstream | {unused: None})


@each_layout
def test_fifty_backward_runs_give_the_same_bits(device, layout):
    shape = (8, 512, 1024) if device == "cuda" else (4, 48, 700)
    inputs, upstream = make_case(device, *shape, layout=layout)
    first = run(inputs, upstream)
    for _ in range(50):
        assert_same_results(run(inputs, upstream), first)


@each_layout
def test_cpu_bits_do_not_depend_on_the_threads(layout):
    inputs, upstream = make_case("cpu", 4, 48, 700, layout=layout)
    assert_threads_change_no_bit(lambda: run(inputs, upstream))


@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("margin", [8, 3])
def test_views_between_nan(backend, layout, margin):
    """Slices of larger tensors, aligned or not. None needs a copy."""

    def sliced(tensor):
        return (
            surrounded_by_nan(tensor.mT, margin).mT if layout == "channel_last" else surrounded_by_nan(tensor, margin)
        )

    inputs, upstream = make_case(backend.device, 2, 16, 72, dtype=torch.bfloat16, layout=layout)
    inputs |= {name: sliced(inputs[name]) for name in ("x", "weight", "initial_state")}
    inputs["bias"] = inputs["bias"].repeat_interleave(2)[::2]
    with seqfuse.record_calls() as calls:
        check(inputs, {name: sliced(gradient) for name, gradient in upstream.items()})
    assert not any(call.copied for call in calls)


@each_layout
def test_broadcast_and_stepped_inputs(backend, layout):
    inputs, upstream = make_case(backend.device, layout=layout)
    check(
        inputs | {name: inputs[name][:1].expand_as(inputs[name]) for name in ("x", "weight", "initial_state")}, upstream
    )
    check(inputs | {"x": in_layout(inputs["x"].repeat(1, 2, 2), layout)[:, ::2, ::2]}, upstream)
    for ids in (random_ids(1, 40, backend.device).expand(2, 40), random_ids(2, 80, backend.device)[:, ::2]):
        check(*make_case(backend.device, layout=layout, states=False, seq_idx=ids))


@each_layout
@pytest.mark.parametrize("form", ["third of qkv", "plain sum", "other layout"])
def test_strided_upstream_gradient(backend, layout, form):
    inputs, upstream = make_case(backend.device, 2, 64, 16, layout=layout)
    gradient = {
        "third of qkv": randn(2, 16, 192, device=backend.device)[:, :, 64:128].mT,
        "plain sum": torch.ones((), device=backend.device).expand(2, 64, 16),
        "other layout": in_layout(upstream["out"], LAYOUTS[1 - LAYOUTS.index(layout)]),
    }[form]
    strided = check(inputs, upstream | {"out": gradient})
    torch.testing.assert_close(strided, run(inputs, upstream | {"out": in_layout(gradient, layout)}))


@each_layout
@pytest.mark.parametrize("offset", [0, 1])
def test_backward_into_a_slice_of_the_callers_buffer(backend, layout, offset):
    inputs, upstream = make_case(backend.device, 2, 12, 37, dtype=torch.bfloat16, layout=layout, states=False)
    buffer = in_layout(torch.full((2, 24, 40), 7, dtype=torch.bfloat16, device=backend.device), layout)
    dx = buffer[:, offset : offset + 12, offset : offset + 37]
    arrays = (inputs["x"], inputs["weight"], inputs["bias"], None, None, None)
    causal_conv1d_backward(FRAMEWORK, arrays, SILU, upstream["out"], dx=dx)
    assert_same_bits(dx, run(inputs, upstream)["dx"])
    dx.fill_(7)
    assert (buffer == 7).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [63, 65, 127, 129, 257, 4099])
def test_last_tile_of_channel_last_with_seq_idx(device, length):
    channels = 10240 if device == "cuda" and length == 4099 else 64
    ids = random_ids(1, length, device)
    check(
        *make_case(device, 1, channels, length, dtype=torch.bfloat16, layout="channel_last", states=False, seq_idx=ids)
    )


@each_layout
@pytest.mark.parametrize(("axis", "stride"), [(0, 2**31 + 8), (0, 2**32), (1, 2**30), (2, 2**30)])
def test_strides_past_32_bits(device, layout, axis, stride):
    shape = [2, 8, 24]
    shape[axis] = 2 if axis == 0 else 5
    inputs, upstream = make_case(device, *shape, dtype=torch.bfloat16, layout=layout, states=False)
    expected = run(inputs, upstream)

    # One tensor holds x, dout and dx side by side, since its address space is scarce on a GPU.
    side = 1 if axis == 0 else 0
    parts = torch.cat([inputs["x"], upstream["out"], upstream["out"]], dim=side)
    if layout == "channel_last":
        x, dout, dx = with_huge_stride(parts.mT, [0, 2, 1][axis], stride).mT.chunk(3, dim=side)
    else:
        x, dout, dx = with_huge_stride(parts, axis, stride).chunk(3, dim=side)
    assert_same_bits(seqfuse.causal_conv1d(**inputs | {"x": x}), expected["out"])
    gradients = causal_conv1d_backward(
        FRAMEWORK, (x, inputs["weight"], inputs["bias"], None, None, None), SILU, dout, dx=dx
    )
    assert_same_bits(dx, expected["dx"])
    torch.testing.assert_close(gradients[1:3], (expected["dweight"], expected["dbias"]))


@each_layout
@pytest.mark.parametrize("shape", [(66000, 4, 3), (1, 66000, 3), (1, 4, 66000)])
def test_axes_past_65535(device, layout, shape):
    check(*make_case(device, *shape, dtype=torch.bfloat16, layout=layout))


@each_layout
def test_80000_packed_sequences_equal_a_batch(device, layout):
    def packed(tensor):
        return in_layout(tensor.transpose(0, 1).flatten(1)[None], layout)

    inputs, upstream = make_case(device, 80000, 4, 3, dtype=torch.bfloat16, layout=layout)
    expected = run(inputs, upstream)
    inputs |= {"x": packed(inputs["x"]), "cu_seqlens": torch.arange(0, 240001, 3, device=device)}
    results = run(inputs, upstream | {"out": packed(upstream["out"])})
    torch.testing.assert_close(results, expected | {name: packed(expected[name]) for name in ("out", "dx")})


@pytest.mark.gpu
@each_layout
@pytest.mark.parametrize(
    ("shape", "width", "lengths"),
    [
        ((4, 2048, 2056), 4, None),
        ((4, 2048, 2051), 6, None),
        ((150, 1024, 72), 3, None),
        ((100, 768, 197), 4, None),
        ((1, 2048, 8200), 4, [1000, 0, 3, 4090, 2, 2047, 1021]),
    ],
)
def test_sizes_that_fill_the_gpu(layout, shape, width, lengths):
    """Small problems get short spans, so only large ones reach the longest, and several spans a thread."""
    check(*make_case("cuda", *shape, width=width, dtype=torch.bfloat16, layout=layout, lengths=lengths))


@pytest.mark.gpu
@pytest.mark.sanitize
@each_layout
@pytest.mark.parametrize("boundaries", [[5, 3, 1], [0, -(2**31), 2**31 - 1], [0, 900, 41]])
def test_gpu_clamps_bad_boundaries(layout, boundaries, poison):
    inputs, upstream = make_case("cuda", layout=layout, lengths=[20, 20])
    inputs["cu_seqlens"] = torch.tensor(boundaries, dtype=torch.int32, device="cuda")
    inputs["x"] = surrounded_by_nan(inputs["x"].mT).mT if layout == "channel_last" else surrounded_by_nan(inputs["x"])
    assert run(inputs, upstream)["final_state"].isfinite().all()
    poison.check()


def test_autocast_lowers_the_activations_and_keeps_the_filter(device):
    inputs, upstream = make_case(device)
    with torch.autocast(device, dtype=torch.bfloat16):
        results = run(inputs, upstream)
    assert (results["out"].dtype, results["dx"].dtype) == (torch.bfloat16, torch.float32)
    lowered = inputs | {name: inputs[name].bfloat16() for name in ("x", "initial_state")}
    expected = run(lowered, upstream)
    assert_same_results(results, {name: expected[name] for name in ("out", "final_state", "dweight")})


def test_numpy_arrays_with_negative_strides():
    inputs, _ = make_case("cpu")
    arrays = all_changed(inputs, torch.Tensor.numpy)
    arrays |= {name: inputs[name].flip(-1).numpy()[..., ::-1] for name in ("x", "weight")}
    exact = reference(**{name: widen(value) for name, value in inputs.items()})
    for actual, wanted, plain in zip(seqfuse.causal_conv1d(**arrays), exact, reference(**inputs), strict=True):
        assert_within_bound(torch.from_numpy(actual.copy()), wanted, plain)
