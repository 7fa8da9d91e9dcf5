"""Kinds of fault that other scan kernels have had: overflowing offsets, tile edges, stray reads, racing sums."""

import pytest
import torch

import seqfuse
from helpers import assert_same_bits, assert_threads_change_no_bit, changed, run_with_gradients
from layouts import VIEWS, channel_last, spreader, surrounded_by_nan
from scan_cases import BY_TOKEN, DTYPES, check, scan_inputs, upstream_for
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops.selective_scan import selective_scan_backward, selective_scan_forward

pytestmark = pytest.mark.usefixtures("poison")

INPUTS = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias", "initial_state", "cu_seqlens")


def both_passes(inputs, upstream, **buffers):
    """The functional passes, with the backward one writing into `buffers`. Returns the output and the gradients."""
    arrays = tuple(inputs.get(name) for name in INPUTS)
    options = (inputs["delta_softplus"], inputs["reverse"])
    out, _, checkpoints = selective_scan_forward(FRAMEWORK, arrays, options, with_checkpoints=True)
    gradients = selective_scan_backward(FRAMEWORK, arrays, checkpoints, *upstream.values(), options, **buffers)
    return {"out": out} | {f"d{name}": gradient for name, gradient in zip(INPUTS, gradients, strict=False)}


def assert_equal_to_rounding(actual, expected):
    """For two runs whose layouts differ, so that a back end may sum in another order."""
    for name, value in actual.items():
        tolerance = (16 if value.dtype == torch.float32 else 1) * torch.finfo(value.dtype).eps
        torch.testing.assert_close(
            value,
            expected[name],
            rtol=0,
            atol=tolerance * expected[name].abs().max().item(),
            msg=lambda text, name=name: f"{name}: {text}",
        )


@pytest.mark.parametrize(("axis", "stride"), [(0, 2**31), (0, 2**32), (1, 2**32 // 3 + 3), (2, 2**32 // 63 + 4)])
def test_offsets_past_32_bits(device, axis, stride):
    """Every input and gradient that has a value for each token is a view into one buffer, most of it untouched."""
    inputs = scan_inputs(device, 2, 4, 64, 4, dtype=torch.bfloat16)
    upstream = upstream_for(inputs)
    expected = both_passes(inputs, upstream)
    try:
        spread = spreader(inputs["u"], axis, stride, slice_elements=512, tensors=32)
    except RuntimeError:
        pytest.skip("needs 8 GiB of address space")
    buffers = {f"d{name}": spread(torch.full_like(inputs[name], torch.nan)) for name in BY_TOKEN}
    actual = both_passes(changed(inputs, spread, BY_TOKEN), changed(upstream, spread, ["out"]), **buffers)
    assert_equal_to_rounding(actual, expected)


@pytest.mark.gpu
def test_checkpoints_past_32_bits(monkeypatch):
    """Every item is the same, so the last, whose saved states lie furthest in, must equal the first."""
    monkeypatch.undo()  # poisoning would double the memory
    if torch.cuda.mem_get_info()[0] < 48 * 2**30:
        pytest.skip("needs 48 GiB of GPU memory")
    inputs = scan_inputs("cuda", 1, 1024, 8192, 256, dtype=torch.bfloat16)
    inputs, upstream = (
        changed(each, lambda tensor: tensor.expand(68, -1, -1), [*BY_TOKEN, "initial_state", "out", "final_state"])
        for each in (inputs, upstream_for(inputs))
    )
    results = both_passes(inputs, upstream)
    for name in ("out", "du", "ddelta", "dz", "dB", "dC", "dinitial_state"):
        assert results[name][-1].isfinite().all()
        assert_same_bits(results[name][-1], results[name][0], name)
    del results
    torch.cuda.empty_cache()


MANY = 65537


@pytest.mark.parametrize(
    "shape", [{"batch": MANY, "channels": 2}, {"batch": 1, "channels": MANY}], ids=["batch", "channels"]
)
def test_more_than_65535(device, shape):
    check(scan_inputs(device, length=2, state=2, **shape))


def test_more_than_65535_groups(device):
    check(scan_inputs(device, 1, MANY, 2, 2, B=MANY, C=MANY))


def test_more_than_65535_packed_sequences(device):
    def packed(**inputs):
        inputs = changed(inputs, lambda each: each.transpose(0, 1).reshape(1, -1, 2 * MANY), BY_TOKEN)
        cu_seqlens = torch.arange(0, 2 * MANY + 1, 2, dtype=torch.int32, device=device)
        out, final_state = seqfuse.selective_scan(**inputs, cu_seqlens=cu_seqlens)
        return out.reshape(-1, MANY, 2).transpose(0, 1), final_state

    check(scan_inputs(device, MANY, 2, 2, 2), function=packed)


EDGES = [0, 1, 2, *(tile + step for tile in (8, 16, 32, 64, 128, 256) for step in (-1, 0, 1))]


@pytest.mark.parametrize("length", [*EDGES, 197, 513])
def test_lengths_around_tiles(backend, length):
    check(scan_inputs(backend.device, 2, 9, length, reverse=length % 3 == 0))


@pytest.mark.sanitize
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 65, 127, 197])
def test_odd_lengths_in_16_bits(backend, length, reverse):
    """Rows are then aligned to two bytes only."""
    check(scan_inputs(backend.device, 2, 33, length, dtype=torch.bfloat16, reverse=reverse))


@pytest.mark.parametrize("channels", [*EDGES[1:], 300])
def test_channels_around_tiles(backend, channels):
    inputs = scan_inputs(backend.device, 2, channels, 19, dtype=torch.float16)
    check(changed(inputs, channel_last, BY_TOKEN) if channels % 2 else inputs)


@pytest.mark.parametrize(
    "shape",
    [{"batch": 0}, {"channels": 0}, {"lengths": []}, {"lengths": [0, 0]}, {"lengths": [0], "length": 0}],
    ids=str,
)
@pytest.mark.parametrize("B", ["varying", "constant"])
def test_nothing_to_scan(device, B, shape):
    check(scan_inputs(device, B=B, **shape))


@pytest.mark.sanitize
@pytest.mark.parametrize("margin", [8, 3])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_slices_surrounded_by_nan(backend, dtype, margin):
    inputs = scan_inputs(backend.device, 2, 21, 72, 7, dtype=dtype)
    check(*(changed(each, lambda t: surrounded_by_nan(t, margin)) for each in (inputs, upstream_for(inputs))))


@pytest.mark.sanitize
@pytest.mark.parametrize("reverse", [False, True])
def test_spare_tokens_are_ignored_and_give_zeros(backend, reverse):
    inputs = scan_inputs(backend.device, 1, 20, 226, lengths=[36, 72, 116], reverse=reverse)
    upstream = upstream_for(inputs)
    for tensor in (*(inputs[name] for name in BY_TOKEN), upstream["out"]):
        tensor[..., 224:] = torch.nan
    results = check(inputs, upstream)
    for name in ("out", *(f"d{name}" for name in BY_TOKEN)):
        assert not results[name][..., 224:].any(), name


@pytest.mark.parametrize("reverse", [False, True])
def test_nan_stays_in_its_sequence_and_after_its_token(backend, reverse):
    inputs = scan_inputs(backend.device, 1, 20, 100, lengths=[30, 41, 29], reverse=reverse)
    upstream = upstream_for(inputs)
    clean = run_with_gradients(seqfuse.selective_scan, inputs, upstream)
    inputs["u"][0, 3, 50] = inputs["delta"][0, 4, 50] = torch.nan
    dirty = run_with_gradients(seqfuse.selective_scan, inputs, upstream)
    reached = torch.zeros_like(clean["out"], dtype=torch.bool)
    reached[0, 3:5, slice(30, 51) if reverse else slice(50, 71)] = True
    assert torch.equal(dirty["out"].isnan(), reached)
    assert_same_bits(dirty["out"][~reached], clean["out"][~reached])
    for name in BY_TOKEN:
        for others in (slice(0, 30), slice(71, 100)):
            assert_same_bits(dirty[f"d{name}"][..., others], clean[f"d{name}"][..., others], name)


@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize("view", VIEWS)
def test_strided_inputs_and_upstream_gradients(backend, view, is_complex):
    inputs = scan_inputs(backend.device, 3, 18, 70, 5, is_complex=is_complex, C="constant" if is_complex else "varying")
    check(*(changed(each, VIEWS[view]) for each in (inputs, upstream_for(inputs))))


@pytest.mark.parametrize("name", BY_TOKEN)
def test_one_input_in_the_other_layout(device, name):
    check(changed(scan_inputs(device, 2, 24, 72, dtype=torch.bfloat16), channel_last, [name]))


def test_gradient_of_a_plain_sum(device):
    inputs = scan_inputs(device, 2, 24, 72, dtype=torch.bfloat16)
    check(inputs, changed(upstream_for(inputs), lambda each: each.new_ones(()).expand(each.shape)))


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["channel_first", "batch_inside", "channel_last"])
def test_gradients_written_into_views(backend, layout):
    """As a layer does: du and dz are the halves of one projection's gradient, and dB and dC parts of another's."""
    inputs = scan_inputs(backend.device, 2, 24, 72, dtype=torch.bfloat16)
    upstream = upstream_for(inputs)
    expected = both_passes(inputs, upstream)
    arrange = {
        "channel_first": torch.clone,
        "batch_inside": lambda each: each.transpose(0, 1).contiguous().transpose(0, 1),
        "channel_last": channel_last,
    }[layout]
    whole = arrange(inputs["u"].new_full((2, 4 * 24 + 2 * 16 + 8, 72), torch.nan))
    *parts, spare = whole.split([24, 24, 24, 24, 16, 16, 8], 1)
    buffers = dict(zip(["du", "dz", "ddelta", "out", "dB", "dC"], parts, strict=True))
    both_passes(changed(inputs, arrange, BY_TOKEN), changed(upstream, arrange, ["out"]), **buffers)
    assert_equal_to_rounding(buffers, expected)
    assert spare.isnan().all()


def test_final_state_has_the_factor_of_a_constant_b(backend):
    inputs = scan_inputs(backend.device, 1, 4, 8, 8, dtype=torch.float32, B="constant", without=["initial_state"])
    states = [seqfuse.selective_scan(**inputs | {"B": torch.full_like(inputs["B"], value)})[1] for value in (1, 2)]
    assert states[0].abs().min() > 0
    assert_same_bits(states[1], 2 * states[0])


@pytest.mark.parametrize("reverse", [False, True])
def test_steps_past_the_end_do_not_decay(backend, reverse):
    inputs = scan_inputs(backend.device, 2, 20, 129, reverse=reverse)
    inputs["delta_bias"].fill_(1)
    inputs["A"].fill_(-1)
    check(inputs)


EXTREMES = {
    "no_decay": lambda x: x["A"].zero_(),
    "total_decay": lambda x: x["A"].fill_(-1e30),
    "some_total_decay": lambda x: x["delta"][..., ::7].fill_(3000),
    "growth": lambda x: x["A"].mul_(-0.01),  # by e^5 at most; e^n multiplies any rounding of A by n
    "no_step": lambda x: x["delta"].fill_(-1e4),
    "tiny_step": lambda x: x["delta"].sub_(12),
    "large_step": lambda x: x["delta"].mul_(50),
    "saturated_gate": lambda x: x["z"].mul_(200),
}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("extreme", EXTREMES)
def test_extreme_values(backend, extreme, dtype):
    inputs = scan_inputs(backend.device, 2, 20, 140, dtype=dtype)
    EXTREMES[extreme](inputs)
    check(inputs)


@pytest.mark.parametrize(
    "shape",
    [
        {"batch": 2, "channels": 140, "length": 150},
        {"channels": 140, "length": 200, "lengths": [70, 0, 129], "dtype": torch.bfloat16, "reverse": True},
        {"batch": 3, "channels": 140, "state": 4, "B": "constant", "C": 2, "is_complex": True},
    ],
    ids=["dense", "packed", "general"],
)
def test_fifty_runs_give_the_same_bits(backend, shape):
    if backend.is_cuda and shape.get("length") == 150:
        shape = {"batch": 8, "channels": 512, "length": 1024}  # enough blocks for their order to vary
    inputs = scan_inputs(backend.device, **shape)
    upstream = upstream_for(inputs)
    first = both_passes(inputs, upstream)
    for _ in range(49):
        for name, value in both_passes(inputs, upstream).items():
            assert torch.equal(value, first[name]), name


def test_cpu_bits_do_not_depend_on_the_thread_count():
    inputs = scan_inputs("cpu", 3, 300, 150)
    upstream = upstream_for(inputs)
    assert_threads_change_no_bit(lambda: both_passes(inputs, upstream))


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "bounds", [[0, 50, 10**6], [0, 60, 20, 70], [-(10**6), 30, 70], [0, 2**31 - 1, -(2**31)]], ids=str
)
def test_gpu_clamps_boundaries_that_it_cannot_check(bounds, poison):
    inputs = scan_inputs("cuda", 1, 20, 70, lengths=[1] * (len(bounds) - 1))
    inputs["cu_seqlens"].copy_(torch.tensor(bounds))
    with seqfuse.override_settings(check="0"):
        both_passes(inputs, upstream_for(inputs))
    torch.cuda.synchronize()
    poison.check()
