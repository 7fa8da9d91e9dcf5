"""The selective scan's decode step."""

import numpy
import pytest
import torch

import seqfuse
from helpers import all_changed, assert_same_bits, assert_within_bound, randn, widen
from layouts import every_other, expanded, surrounded_by_nan, with_huge_stride
from seqfuse.reference.selective_scan import selective_scan as reference_scan
from seqfuse.reference.selective_state_update import selective_state_update as reference

pytestmark = pytest.mark.usefixtures("poison")

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
DTYPES = [F32, F16, BF16]
BATCH = 24  # the bound follows the largest error of plain PyTorch, which over a few values can be small by luck
DENSE, GENERAL = (64, 16), (37, 10)  # the channels and a state size that reach each kind of GPU kernel
BOTH_KERNELS = pytest.mark.parametrize(("channels", "size"), [DENSE, GENERAL])


def make(device, batch, channels, size, *, groups=None, slots=None, dtype=F32, state_dtype=F32):
    channels = channels if isinstance(channels, tuple) else (channels,)
    coupling = (batch, size) if groups is None else (batch, groups, size)
    tokens = {name: randn(batch, *channels, dtype=dtype, device=device) for name in ("u", "delta", "z")}
    return tokens | {
        "state": randn(batch if slots is None else slots, *channels, size, dtype=state_dtype, device=device),
        "A": -4 * torch.rand(*channels, size, device=device),
        "B": randn(*coupling, dtype=dtype, device=device),
        "C": randn(*coupling, dtype=dtype, device=device),
        "D": randn(*channels, device=device),
        "delta_bias": randn(*channels, device=device) - 2,
        "delta_softplus": True,
    }


def shared_by_heads(inputs):
    """The Mamba-2 form, where a head's channels have one delta, A, D and bias."""
    firsts = {"A": inputs["A"][:, :1, :1], **{name: inputs[name][..., :1] for name in ("delta", "D", "delta_bias")}}
    return inputs | {name: first.contiguous().expand_as(inputs[name]) for name, first in firsts.items()}


def run(function, inputs):
    """Returns (out, the new state), and leaves the inputs alone."""
    state = inputs["state"].clone()
    return function(**inputs | {"state": state}), state


def check(inputs):
    """Updates inputs["state"] in place, and returns (out, the kernel's name)."""
    plain = run(reference, inputs)
    exact = run(reference, {name: widen(value) for name, value in inputs.items()})
    with seqfuse.record_calls() as calls:
        out = seqfuse.selective_state_update(**inputs)
    assert out.dtype == inputs["u"].dtype
    assert calls[0].copied == ()
    assert_within_bound(out, exact[0], plain[0], "out")
    assert_within_bound(inputs["state"], exact[1], plain[1], "state")
    return out, calls[0].kernel


@pytest.mark.sanitize
@BOTH_KERNELS
@pytest.mark.parametrize("state_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_matches_float64(backend, dtype, state_dtype, channels, size):
    _, kernel = check(make(backend.device, BATCH, channels, size, dtype=dtype, state_dtype=state_dtype))
    dense = (channels, size) == DENSE and state_dtype in (F32, dtype)
    assert kernel.endswith(("dense" if dense else "general") if backend.is_cuda else backend.name)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 8, 15, 16, 17, 32, 64, 127, 128, 129, 255, 256, 257, 600])
def test_state_sizes(backend, size):
    check(make(backend.device, BATCH, 32, size))


@pytest.mark.parametrize("channels", [0, 1, 2, 31, 32, 33, 127, 128, 129, 1023, 1025])
def test_channel_counts(backend, channels):
    check(make(backend.device, BATCH, channels, 16))


def test_an_empty_batch(device):
    check(make(device, 0, 32, 16))


@BOTH_KERNELS
@pytest.mark.parametrize("absent", [("D",), ("z",), ("delta_bias",), ("D", "z", "delta_bias", "delta_softplus")])
def test_optional_arguments(backend, absent, channels, size):
    inputs = make(backend.device, BATCH, channels, size)
    inputs["delta"].abs_()
    check({name: value for name, value in inputs.items() if name not in absent})


@pytest.mark.sanitize
@pytest.mark.parametrize(("head_size", "size"), [(32, 16), (8, 64), (4, 128), (3, 20), (1, 256)])
@pytest.mark.parametrize("groups", [None, 1, 2, 6])
def test_heads_and_groups(backend, groups, head_size, size):
    inputs = make(backend.device, 3, (6, head_size), size, groups=groups, dtype=BF16)
    for form in (inputs, shared_by_heads(inputs)):
        _, kernel = check(form)
        assert kernel.endswith("dense") == (backend.is_cuda and head_size > 3)


@pytest.mark.parametrize("channels", [96, 15])
def test_groups_of_channels(backend, channels):
    check(make(backend.device, BATCH, channels, 16, groups=3))


@BOTH_KERNELS
@pytest.mark.parametrize("name", ["delta", "B", "C", "z", "D", "delta_bias"])
@pytest.mark.parametrize("dtype", [F16, BF16])
def test_each_input_may_have_its_own_dtype(device, dtype, name, channels, size):
    inputs = make(device, 2, channels, size)
    narrow = inputs | {name: inputs[name].to(dtype)}
    out, _ = run(seqfuse.selective_state_update, narrow)
    expected, _ = check(narrow | {name: narrow[name].float()})
    torch.testing.assert_close(out, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.sanitize
@BOTH_KERNELS
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_indices_pick_slots_and_negative_ones_are_padding(backend, index_dtype, channels, size):
    inputs = make(backend.device, 5, channels, size, slots=7)
    indices = torch.tensor([6, -1, 0, -9, 3], dtype=index_dtype, device=backend.device)
    expected, expected_state = run(seqfuse.selective_state_update, inputs | {"state_indices": indices})
    before = inputs["state"].clone()
    check(inputs | {"state_indices": indices.repeat_interleave(2)[::2]})
    assert_same_bits(inputs["state"][[1, 2, 4, 5]], before[[1, 2, 4, 5]])

    # Neither the padding's inputs nor the other slots are read.
    before[[1, 2, 4, 5]] = torch.nan
    for name in ("u", "delta", "z", "B", "C"):
        inputs[name][[1, 3]] = torch.nan
    out, state = run(seqfuse.selective_state_update, inputs | {"state": before, "state_indices": indices})
    assert_same_bits(out, expected)
    assert_same_bits(state[[0, 3, 6]], expected_state[[0, 3, 6]])
    assert not out[[1, 3]].any()


@pytest.mark.parametrize(("indices", "message"), [([0, 4], "got slot 4"), ([2, 2], "got slot 2 twice")])
def test_checked_indices_are_refused_before_anything_is_written(device, indices, message):
    inputs = make(device, 2, *DENSE, slots=4)
    before = inputs["state"].clone()
    with seqfuse.override_settings(check="1"), pytest.raises(ValueError, match=f"state_indices: {message}"):
        seqfuse.selective_state_update(**inputs, state_indices=torch.tensor(indices, device=device))
    assert_same_bits(inputs["state"], before)


@pytest.mark.gpu
@pytest.mark.sanitize
@BOTH_KERNELS
def test_an_unchecked_index_past_the_end_is_padding(channels, size):
    inputs = make("cuda", 3, channels, size, slots=4)
    stray, padded = (
        run(seqfuse.selective_state_update, inputs | {"state_indices": torch.tensor(indices, device="cuda")})
        for indices in ([4, 1, 2**32], [-1, 1, -1])
    )
    for actual, expected in zip(stray, padded, strict=True):
        assert_same_bits(actual, expected)


LAYOUTS = {
    "sliced": surrounded_by_nan,
    "misaligned": lambda tensor: surrounded_by_nan(tensor, margin=1),
    "transposed": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": every_other,
    "broadcast": expanded(0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_are_read_in_place(backend, layout):
    for name in ("state", "u", "delta", "A", "B", "C", "D", "z", "delta_bias"):
        inputs = make(backend.device, BATCH, (2, 32), 16, groups=2)
        if (name, layout) != ("state", "broadcast"):
            check(inputs | {name: LAYOUTS[layout](inputs[name])})


def test_a_sliced_state_keeps_its_surroundings(backend):
    inputs = make(backend.device, BATCH, *DENSE)
    state = inputs["state"] = surrounded_by_nan(inputs["state"])
    check(inputs)
    assert int((~state._base.isnan()).sum()) == state.numel()


@BOTH_KERNELS
@pytest.mark.parametrize(("name", "stride"), [("state", 2**31), ("state", 2**32), ("u", 2**31), ("B", 2**32)])
def test_huge_strides(device, name, stride, channels, size):
    inputs = make(device, 2, channels, size, dtype=BF16, state_dtype=BF16)
    inputs[name] = with_huge_stride(inputs[name], 0, stride)
    check(inputs)


@pytest.mark.parametrize(
    ("batch", "channels", "size"),
    [(66000, 2, 3), (1, 66016, 16), (1, (66000, 1), 2)],
    ids=["batch", "channels", "heads"],
)
def test_axes_past_65535(device, batch, channels, size):
    check(make(device, batch, channels, size))


@BOTH_KERNELS
@pytest.mark.parametrize(("name", "factor"), [("A", 0), ("A", 1e30), ("delta", 1e4), ("z", 200), ("state", 1e30)])
def test_extreme_values(backend, name, factor, channels, size):
    inputs = make(backend.device, BATCH, channels, size)
    out, _ = check(inputs | {name: inputs[name] * factor})
    assert out.isfinite().all()


@BOTH_KERNELS
def test_a_tiny_step_keeps_its_relative_accuracy(backend, channels, size):
    inputs = make(backend.device, BATCH, channels, size)
    inputs |= {"state": torch.zeros_like(inputs["state"]), "delta_bias": inputs["delta_bias"] - 20}
    _, exact = run(reference, {name: widen(value) for name, value in inputs.items()})
    torch.testing.assert_close(run(seqfuse.selective_state_update, inputs)[1].double(), exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_steps_continue_a_scan(backend, dtype):
    inputs = make(backend.device, BATCH, *DENSE, dtype=dtype)
    tokens = {
        name: randn(*inputs.pop(name).shape, 12, dtype=dtype, device=backend.device)
        for name in ("u", "delta", "z", "B", "C")
    }
    scan = inputs | tokens | {"return_final_state": True}
    scan["initial_state"] = scan.pop("state")
    plain = reference_scan(**scan)
    exact = reference_scan(**{name: widen(value) for name, value in scan.items()})

    out, inputs["state"] = seqfuse.selective_scan(**scan | {name: value[..., :7] for name, value in tokens.items()})
    for t in range(7, 12):
        token = {name: value[..., t].contiguous() for name, value in tokens.items()}
        out = torch.cat([out, seqfuse.selective_state_update(**inputs | token)[..., None]], dim=2)
    assert_within_bound(out, exact[0], plain[0], "out")
    assert_within_bound(inputs["state"], exact[1], plain[1], "state")


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_batch_that_a_gpu_prefetches_through(device, dtype):
    inputs = make(device, 9, (8, 256), 128, slots=12, dtype=dtype, state_dtype=dtype)
    check(shared_by_heads(inputs) | {"state_indices": torch.tensor([11, 0, -1, 5, 7, 2, -1, 1, 10], device=device)})


@BOTH_KERNELS
def test_repeats_give_the_same_bits(backend, channels, size):
    inputs = make(backend.device, 40, channels, size)
    first = run(seqfuse.selective_state_update, inputs)
    for _ in range(10):
        for actual, expected in zip(run(seqfuse.selective_state_update, inputs), first, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.gpu
@BOTH_KERNELS
def test_a_cuda_graph_replays_steps(channels, size):
    inputs = make("cuda", 3, channels, size, slots=4) | {"state_indices": torch.arange(3, device="cuda")}
    run(seqfuse.selective_state_update, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        seqfuse.selective_state_update(**inputs)
        out = seqfuse.selective_state_update(**inputs)
    for indices in ([2, 0, 3], [-1, 1, 2]):
        inputs["state_indices"].copy_(torch.tensor(indices))
        inputs["u"].normal_()
        _, halfway = run(seqfuse.selective_state_update, inputs)
        expected = run(seqfuse.selective_state_update, inputs | {"state": halfway})
        graph.replay()
        assert_same_bits(out, expected[0])
        assert_same_bits(inputs["state"], expected[1])


def test_numpy_arrays_are_updated_in_place():
    inputs = make("cpu", 2, *GENERAL)
    expected = run(seqfuse.selective_state_update, inputs)
    arrays = all_changed(inputs, torch.Tensor.numpy)
    numpy.testing.assert_array_equal(seqfuse.selective_state_update(**arrays), expected[0].numpy())
    numpy.testing.assert_array_equal(arrays["state"], expected[1].numpy())


def test_a_backward_pass_through_a_step_is_refused():
    inputs = make("cpu", 2, *GENERAL)
    inputs["A"].requires_grad_()
    out = seqfuse.selective_state_update(**inputs)
    with pytest.raises(NotImplementedError, match="selective_state_update has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("u", torch.zeros(8), r"u: got shape \(8\), expected \(batch, channels\) or \(batch, heads, head_size\)"),
        ("u", torch.zeros(2, 8).double(), "u: got dtype float64, expected float32, float16 or bfloat16"),
        ("state", torch.zeros(3, 8, 4), r"state: got shape \(3, 8, 4\), expected \(batch=2, channels=8, state\)"),
        ("state", torch.zeros(1, 8, 4).expand(2, 8, 4), "state: got strides .* do not overlap"),
        ("delta", torch.zeros(2, 7), r"delta: got shape \(2, 7\), expected \(2, 8\) like u"),
        ("A", torch.zeros(8, 5), r"A: got shape \(8, 5\), expected \(channels=8, state=4\)"),
        ("A", torch.zeros(8, 4).half(), "A: got dtype float16, expected float32"),
        ("B", torch.zeros(2, 5), r"B: got shape \(2, 5\), expected \(batch=2, state=4\)"),
        ("C", torch.zeros(2, 1, 4), r"C: got shape \(2, 1, 4\), expected \(2, 4\) like B"),
        ("D", torch.zeros(7), r"D: got shape \(7\), expected \(channels=8\)"),
        ("z", torch.zeros(2, 8, 1), r"z: got shape \(2, 8, 1\), expected \(2, 8\) like u"),
        ("state_indices", torch.zeros(2), "state_indices: got dtype float32, expected int32 or int64"),
        ("state_indices", torch.arange(3), r"state_indices: got shape \(3\), expected \(batch=2\)"),
    ],
)
def test_bad_arguments_are_named(name, value, message):
    inputs = make("cpu", 2, 8, 4) | {name: value}
    before = inputs["state"].clone()
    with pytest.raises(ValueError, match=message):
        seqfuse.selective_state_update(**inputs)
    assert_same_bits(inputs["state"], before)


def test_groups_must_divide_the_heads():
    with pytest.raises(ValueError, match="B: got 2 groups, expected a divisor of the 3 heads"):
        seqfuse.selective_state_update(**make("cpu", 2, (3, 4), 4, groups=2))


@pytest.mark.gpu
def test_a_tensor_on_another_device_is_named():
    inputs = make("cuda", 2, 8, 4)
    with pytest.raises(ValueError, match="D: got device cpu, expected cuda:0 like state"):
        seqfuse.selective_state_update(**inputs | {"D": inputs["D"].cpu()})
