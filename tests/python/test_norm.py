"""RMS and layer norm against float64, on every back end."""

import numpy
import pytest
import torch

import seqfuse
from helpers import (
    all_changed,
    assert_matches_reference,
    assert_same_bits,
    assert_threads_change_no_bit,
    randn,
    run_with_gradients,
)
from layouts import expanded, surrounded_by_nan, with_huge_stride
from seqfuse.reference import norm as reference

pytestmark = pytest.mark.usefixtures("poison")

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
DTYPES = [F32, F16, BF16]
KINDS = pytest.mark.parametrize("kind", ["rms_norm", "layer_norm"])

# The options that reach each GPU kernel, by the end of its name. "unaligned" also needs an odd width.
VARIANTS = {
    "plain": {"residual": True},
    "float_sum": {"residual": F32},
    "gate_first": {"gate": True, "gate_first": True},
    "gate_last": {"gate": True},
    "general": {"residual": True, "gate": True},
    "unaligned": {"residual": F32, "gate": True, "gate_first": True},
}
EACH_VARIANT = pytest.mark.parametrize("variant", VARIANTS)


def make(device, *shape, dtype=F32, weight=True, bias=True, residual=None, gate=None, **options):
    """Returns (inputs, upstream gradients). A tensor's option is True for x's dtype, a dtype of its own, or None."""
    inputs = {"x": randn(*shape, dtype=dtype, device=device) + 0.5, **options}
    for name, wanted in {"weight": weight, "bias": bias, "residual": residual, "gate": gate}.items():
        if wanted:
            size = shape if name in ("residual", "gate") else shape[-1:]
            inputs[name] = randn(*size, dtype=dtype if wanted is True else wanted, device=device)
    upstream = {"out": randn(*shape, dtype=dtype, device=device)}
    if inputs.setdefault("return_sum", bool(residual)):
        upstream["sum"] = randn(*shape, dtype=dtype, device=device)
    return inputs, upstream


def make_variant(variant, device, rows, features, dtype=BF16, **options):
    return make(device, rows, features + (variant == "unaligned"), dtype=dtype, **VARIANTS[variant], **options)


def check(kind, inputs, upstream):
    """Returns the results, and the calls of the forward and the backward pass."""
    with seqfuse.record_calls() as calls:
        results = assert_matches_reference(getattr(seqfuse, kind), getattr(reference, kind), inputs, upstream)
    return results, calls


@pytest.mark.sanitize
@KINDS
@EACH_VARIANT
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_matches_float64(backend, dtype, variant, kind):
    for rows, features in ((37, 64), (5, 776)):
        _, calls = check(kind, *make_variant(variant, backend.device, rows, features, dtype))
        name = "plain" if (variant, dtype) == ("float_sum", F32) else variant
        assert [call.op for call in calls] == ["norm_forward", "norm_backward"]
        assert all(call.kernel.endswith(name if backend.is_cuda else backend.name) for call in calls)


@KINDS
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_widths_around_every_tile(backend, dtype, kind):
    narrow = (3, 7, 8, 9, 15, 16, 17, 63, 65, 248, 256, 264, 512, 520)
    for features in (*narrow, 1025, 2049, 4096, 4104, 8192, 8200, 20000):
        check(kind, *make(backend.device, 5, features, dtype=dtype, gate=True))


def test_a_single_feature(backend):
    inputs, upstream = make(backend.device, 5, 1)
    results = run_with_gradients(seqfuse.layer_norm, inputs, upstream)
    assert torch.equal(results["out"], inputs["bias"].expand(5, 1))
    assert not results["dweight"].any()
    assert results["dx"].abs().max() < 1e-4  # two equal products cancel, times 1 / sqrt(eps)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (), (1,), (2,), (15,), (16,), (17,), (63,), (65,), (513,), (2, 3, 4)])
def test_row_counts_and_ranks(backend, shape):
    check("rms_norm", *make(backend.device, *shape, 64, dtype=BF16, residual=True))


@pytest.mark.sanitize
@KINDS
@pytest.mark.parametrize(("groups", "group_size"), [(3, 64), (5, 7), (2, 1032), (2, 8200)])
def test_groups(backend, groups, group_size, kind):
    check(kind, *make(backend.device, 9, groups * group_size, dtype=BF16, gate=True, group_size=group_size))


@KINDS
@pytest.mark.parametrize(
    "options",
    [
        {"weight": None, "bias": None},
        {"weight": None},
        {"bias": None},
        {"weight": F32, "bias": F16},
        {"gate": True, "gate_activation": "sigmoid"},
        {"gate": True, "gate_activation": "sigmoid", "gate_first": True, "weight": None},
        {"gate_first": True},
        {"residual": True, "return_sum": False},
        {"residual": F32, "return_sum": False},
        {"residual": F16},
        {"residual": True, "float32_sum": True},
        {"return_sum": True},
        {"return_sum": True, "float32_sum": True},
        {"return_sum": True, "float32_sum": True, "gate": True, "gate_first": True},
        {"eps": 0.0},
        {"eps": 3.0},
    ],
    ids=str,
)
def test_options(backend, options, kind):
    inputs, upstream = make(backend.device, 21, 48, dtype=BF16, **options)
    results, _ = check(kind, inputs, upstream)
    outputs = getattr(seqfuse, kind)(**inputs)  # without autograd
    assert_same_bits(outputs[0] if inputs["return_sum"] else outputs, results["out"])
    if inputs["return_sum"]:
        assert outputs[1].dtype == (F32 if "float32_sum" in options or options.get("residual") == F16 else BF16)
        assert_same_bits(outputs[1], results["sum"])


@pytest.mark.parametrize("unused", ["out", "sum"])
def test_a_loss_may_use_one_output(device, unused):
    inputs, upstream = make(device, 6, 32, residual=True)
    check("rms_norm", inputs, upstream | {unused: None})


@pytest.mark.parametrize("frozen", ["weight", "bias", "residual"])
def test_a_frozen_input_changes_no_other_gradient(backend, frozen):
    inputs, upstream = make(backend.device, 6, 32, dtype=BF16, residual=F32)
    expected = run_with_gradients(seqfuse.layer_norm, inputs, upstream)
    constant = {frozen: inputs.pop(frozen)}
    results = run_with_gradients(lambda **rest: seqfuse.layer_norm(**rest, **constant), inputs, upstream)
    for name, value in results.items():
        assert_same_bits(value, expected[name], name)


@pytest.mark.sanitize
@EACH_VARIANT
def test_many_rows_for_each_team(device, variant):
    check("layer_norm", *make_variant(variant, device, 2500 if device == "cuda" else 150, 1024))


@pytest.mark.parametrize(("rows", "groups"), [(70000, 1), (3, 66000)], ids=["rows", "groups"])
def test_axes_past_65535(device, rows, groups):
    check("rms_norm", *make(device, rows, groups * 8, dtype=BF16, group_size=8))


LAYOUTS = {
    "sliced": surrounded_by_nan,
    "misaligned": lambda tensor: surrounded_by_nan(tensor, margin=1),
    "broadcast": expanded(0),
    "transposed": lambda tensor: tensor.t().contiguous().t(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_any_strides(backend, dtype, layout):
    for name in ("x", "weight", "bias", "residual", "gate", "out", "sum"):
        inputs, upstream = make(backend.device, 6, 32, dtype=dtype, residual=True, gate=True)
        holder = inputs if name in inputs else upstream
        holder[name] = LAYOUTS[layout](holder[name])
        _, calls = check("layer_norm", inputs, upstream)
        assert any(call.copied for call in calls) == (holder[name].stride(-1) != 1)


def test_leading_axes_that_do_not_merge_are_copied(device):
    inputs, upstream = make(device, 3, 4, 16)
    _, calls = check("rms_norm", inputs | {"x": inputs["x"].transpose(0, 1).contiguous().transpose(0, 1)}, upstream)
    assert calls[0].copied == ("x",)


@pytest.mark.parametrize(("name", "stride"), [("x", 2**31), ("gate", 2**32), ("out", 2**31)])
def test_huge_strides(device, name, stride):
    inputs, upstream = make(device, 2, 64, dtype=BF16, gate=True)
    holder = inputs if name in inputs else upstream
    holder[name] = with_huge_stride(holder[name], 0, stride)
    _, calls = check("rms_norm", inputs, upstream)
    assert not any(call.copied for call in calls)


@KINDS
@pytest.mark.parametrize(
    ("dtype", "name", "factor"),
    [(F16, "x", 1e4), (BF16, "x", 1e15), (BF16, "x", 1e-30), (F16, "x", 0), (BF16, "gate", 1e3)],
)
def test_extreme_values(backend, dtype, name, factor, kind):
    inputs, upstream = make(backend.device, 9, 72, dtype=dtype, gate=True)
    check(kind, inputs | {name: inputs[name] * factor}, upstream)


def test_a_large_mean_does_not_swamp_the_variance(backend):
    x = randn(9, 1000, device=backend.device) + 1e4
    # The float32 mean is off by about an ulp of 1e4. The mean of the squares would lose the variance entirely.
    torch.testing.assert_close(seqfuse.layer_norm(x).double(), reference.layer_norm(x.double()), rtol=0, atol=4e-3)


@EACH_VARIANT
def test_rows_do_not_affect_each_other(backend, variant):
    inputs, upstream = make_variant(variant, backend.device, 70, 40)
    whole = run_with_gradients(seqfuse.layer_norm, inputs, upstream)
    inputs["x"][8] = torch.nan
    rest = [
        {name: value[5:] if getattr(value, "ndim", 0) == 2 else value for name, value in each.items()}
        for each in (inputs, upstream)
    ]
    for name, value in run_with_gradients(seqfuse.layer_norm, *rest).items():
        if value.ndim == 2:
            assert_same_bits(torch.cat([value[:3], value[4:]]), torch.cat([whole[name][5:8], whole[name][9:]]), name)


@EACH_VARIANT
def test_repeats_give_the_same_bits(device, variant):
    inputs, upstream = make_variant(variant, device, 6000 if device == "cuda" else 200, 640, weight=F32, bias=F32)
    first = run_with_gradients(seqfuse.layer_norm, inputs, upstream)
    for _ in range(50 if device == "cuda" else 5):
        for name, value in run_with_gradients(seqfuse.layer_norm, inputs, upstream).items():
            assert_same_bits(value, first[name], name)


def test_the_thread_count_changes_no_bit():
    inputs, upstream = make("cpu", 300, 512, gate=True)
    assert_threads_change_no_bit(lambda: run_with_gradients(seqfuse.layer_norm, inputs, upstream))


def test_numpy_arrays():
    inputs, _ = make("cpu", 4, 24, dtype=F16, residual=F32, gate=True)
    arrays = all_changed(inputs, torch.Tensor.numpy)
    for actual, expected in zip(seqfuse.rms_norm(**arrays), seqfuse.rms_norm(**inputs), strict=True):
        numpy.testing.assert_array_equal(actual, expected.numpy())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", torch.zeros(()), r"x: got shape \(\), expected \(..., features\)"),
        ("x", torch.zeros(2, 0), r"x: got shape \(2, 0\), expected \(..., features\), at least 1"),
        ("x", torch.zeros(2, 8).double(), "x: got dtype float64, expected float32, float16 or bfloat16"),
        ("weight", torch.zeros(7), r"weight: got shape \(7\), expected \(features=8\)"),
        ("bias", torch.zeros(1, 8), r"bias: got shape \(1, 8\), expected \(features=8\)"),
        ("residual", torch.zeros(8), r"residual: got shape \(8\), expected \(2, 8\) like x"),
        ("gate", torch.zeros(2, 8).half(), "gate: got dtype float16, expected float32 like x"),
        ("group_size", 3, "group_size: got 3, expected a divisor of the 8 features"),
        ("group_size", -4, "group_size: got -4"),
        ("group_size", 0, "group_size: got 0"),
        ("gate_activation", "relu", 'gate_activation: got \'relu\', expected "silu" or "sigmoid"'),
        ("eps", -1.0, "eps: got -1, expected a finite"),
        ("eps", float("nan"), "eps: got nan"),
    ],
)
def test_bad_arguments_are_named(name, value, message):
    with pytest.raises(ValueError, match=message):
        seqfuse.rms_norm(**make("cpu", 2, 8)[0] | {name: value})


@pytest.mark.parametrize("name", ["x", "weight", "residual", "gate"])
def test_a_list_is_no_array(name):
    with pytest.raises(TypeError, match=f"{name}: got list"):
        seqfuse.rms_norm(**make("cpu", 2, 8)[0] | {name: [1.0]})
