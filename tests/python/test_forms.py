"""The PyTorch forms, which serve every other device, against the references and bounds of the kernels."""

import functools

import pytest
import torch

import conv_cases
import scan_cases
import seqfuse
from attention_options import Case, check, random_case, with_faint_rows
from cache_cases import check_step, step_inputs
from form_cases import FORM, through_forms
from helpers import assert_matches_reference, assert_same_bits, assert_within_bound, changed, randn, widen
from layer_cases import FEATURES, assert_agree, check_layer, delta_net, mamba_2, results_of
from matrix_scan_cases import BF16, DELTA_RULE, F16, F32, SSD, UNFUSED, assert_accurate, both_scans
from seqfuse.nn import Mamba
from seqfuse.reference import causal_conv1d, norm, rotary, selective_state_update


@pytest.fixture(autouse=True)
def _forms(poison):
    with through_forms(elements=4096) as calls:
        yield
    assert FORM in {call.kernel for call in calls}


def check_in_place(function, reference, inputs, state):
    """Holds a decode step's output and the state that it leaves to the error bound."""

    def solved(function, inputs):
        inputs = changed(inputs, torch.clone, [state])
        return function(**inputs), inputs[state]

    exact = solved(reference, {name: widen(each) for name, each in inputs.items()})
    for results in zip(solved(function, inputs), exact, solved(reference, inputs), strict=True):
        assert_within_bound(*results)


@pytest.mark.parametrize(("kind", "seeds"), [("half", 12), ("decode", 8), ("fp32", 10)])
def test_attention_with_any_options(kind, seeds):
    for seed in range(seeds):
        with through_forms(elements=8192):
            random_case(seed, "cpu", kind).check()


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0), (1, 1), (23, 16), (45, 33)])
def test_attention_where_queries_see_little(queries, keys):
    case = Case(queries, keys, 16, causal=True)
    case.check()
    case.but(sinks=True, dlse=True).check()


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(("keys", "bias"), [(45, None), (150, -1e9)])
def test_attention_with_a_very_low_bias_throughout_some_rows(keys, bias, dtype):
    check(with_faint_rows(Case(12, keys, 16, dtype, heads=2, bias="11qk"), bias))


@both_scans
@pytest.mark.parametrize(
    "shape",
    [
        {"length": 0},
        {"length": 1},
        {"length": 5, "dtype": F16},
        {"length": 65, "dtype": F32},
        {"length": 80, "lengths": [3, 0, 66, 9]},
        {"length": 20, "without": (*UNFUSED, "initial_state", "dt_softplus", "D", "z", "return_final_state")},
    ],
    ids=str,
)
def test_matrix_scans(scan, shape):
    scan.check(scan.inputs("cpu", sizes=(8, 12), **shape))


@both_scans
def test_matrix_scans_with_several_chunks_in_a_span(scan):
    with through_forms():
        scan.check(scan.inputs("cpu", batch=1, length=140, sizes=(8, 12), dtype=F32))


def test_the_delta_rule_on_one_key_repeated_and_under_strong_decay():
    inputs = DELTA_RULE.inputs("cpu", batch=1, length=64, sizes=(8, 12), dtype=F32, without=("A_log",))
    inputs |= {"k": inputs["k"][:, :1].expand_as(inputs["k"]), "beta_activation": "double_sigmoid", "scale": 0.7}
    inputs |= {"initial_state": inputs["initial_state"].mT, "state_v_first": True}
    inputs["g"][:, 9] = -1e4
    DELTA_RULE.check(inputs)


@pytest.mark.parametrize("lengths", [None, [30, 38]])
def test_ssd_with_restarts_a_clamp_and_a_wide_skip(lengths):
    inputs = SSD.inputs("cpu", sizes=(8, 12), lengths=lengths, dtype=F32)
    ids = conv_cases.random_ids(len(inputs["x"]), 70, "cpu")
    SSD.check(inputs | {"seq_idx": ids, "dt_limit": (0.1, 0.6), "D": randn(4, 12)})


@pytest.mark.parametrize("shape", [{"batch": 3, "length": 1}, {"length": 9, "lengths": [2, 1, 5]}], ids=str)
@pytest.mark.parametrize("decays", [False, True])
def test_delta_rule_step_with_slots(shape, decays):
    inputs = DELTA_RULE.inputs("cpu", sizes=(8, 12), **shape)
    if decays:
        inputs |= {"gk": -torch.rand(*inputs["g"].shape, 8), "gv": -torch.rand(*inputs["g"].shape, 12)}
    out, final = DELTA_RULE.reference(**changed(inputs, widen))
    (out[0, 2:3] if "lengths" in shape else out[1]).zero_()
    pool = randn(5, 4, 8, 12).index_copy(0, torch.tensor([4, 0, 2]), inputs["initial_state"])
    expected = pool.double().index_copy(0, torch.tensor([4, 2]), final[[0, 2]])
    slots = {"initial_state": pool, "in_place": True, "state_indices": torch.tensor([4, -1, 2])}
    actual, _ = seqfuse.gated_delta_rule_step(**inputs | slots)
    assert_accurate({"out": actual}, {"out": out})
    assert_accurate({"final_state": pool}, {"final_state": expected}, F32)


@pytest.mark.parametrize(
    "options",
    [
        {"length": 0},
        {"length": 1},
        {"dtype": BF16, "B": 2, "C": "constant"},
        {"dtype": F16, "without": scan_cases.OPTIONAL},
        {"is_complex": True, "B": "constant", "C": 4},
        {"is_complex": True, "reverse": True},
        {"lengths": [5, 0, 19, 7], "reverse": True},
    ],
    ids=str,
)
def test_selective_scan(options):
    scan_cases.check(scan_cases.scan_inputs("cpu", **{"length": 37} | options))


@pytest.mark.parametrize(("channels", "groups"), [((12,), ()), ((12,), (3,)), ((4, 5), (2,)), ((4, 5), ())])
@pytest.mark.parametrize("indices", [None, torch.tensor([2, -1, 0])], ids=["", "slots"])
def test_selective_state_update(channels, groups, indices):
    inputs = {name: randn(3, *channels, dtype=BF16) for name in ("u", "delta", "z")}
    inputs |= {name: randn(3, *groups, 8, dtype=BF16) for name in "BC"}
    inputs |= {"state": randn(3, *channels, 8), "A": -torch.rand(*channels, 8), "D": randn(*channels)}
    inputs |= {"delta_bias": randn(*channels), "delta_softplus": True, "state_indices": indices}
    check_in_place(seqfuse.selective_state_update, selective_state_update.selective_state_update, inputs, "state")


@pytest.mark.parametrize(
    "options",
    [
        {"length": 0},
        {"length": 2, "width": 8},
        {"length": 100, "dtype": BF16, "layout": "channel_last"},
        {"lengths": [1, 0, 30, 2], "dtype": F16, "activation": None, "bias": None},
        {"length": 100, "states": False, "seq_idx": True, "dtype": BF16},
    ],
    ids=str,
)
def test_causal_conv1d(options):
    ids = {"seq_idx": conv_cases.random_ids(2, 100, "cpu")} if "seq_idx" in options else {}
    conv_cases.check(*conv_cases.make_case("cpu", **options | ids))


@pytest.mark.parametrize("tokens", [(), (2,), (7,)], ids=str)
@pytest.mark.parametrize("indices", [{}, {"state_indices": [2, -1, 0], "cache_seqlens": [0, 3, 11]}], ids=["", "ring"])
def test_causal_conv1d_update(tokens, indices):
    inputs = {"x": randn(3, 6, *tokens, dtype=BF16), "state": randn(3, 6, 5, dtype=BF16), "weight": randn(6, 4)}
    inputs |= {"bias": randn(6), "activation": "silu"} | {name: torch.tensor(each) for name, each in indices.items()}
    check_in_place(seqfuse.causal_conv1d_update, causal_conv1d.causal_conv1d_update, inputs, "state")


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize(
    "options",
    [{}, {"gate_first": True, "group_size": 16}, {"gate_activation": "sigmoid", "float32_sum": True}],
    ids=str,
)
def test_norms(name, options):
    inputs = {each: randn(3, 50, 48, dtype=BF16) for each in ("x", "residual", "gate")}
    inputs |= {"weight": randn(48, dtype=BF16), "bias": randn(48, dtype=BF16), "return_sum": True, **options}
    upstream = {each: randn(3, 50, 48, dtype=BF16) for each in ("out", "sum")}
    assert_matches_reference(getattr(seqfuse, name), getattr(norm, name), inputs, upstream)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_rotary(interleaved, packed):
    angles, x = 7 * randn(90, 6), randn(1 if packed else 3, 70, 4, 16, dtype=BF16)
    options = {"cos": angles.cos(), "sin": angles.sin(), "interleaved": interleaved, "offsets": 5}
    if packed:
        options |= {"cu_seqlens": torch.tensor([0, 9, 9, 68]), "offsets": torch.tensor([3, 0, 20]), "inverse": True}
    functions = (functools.partial(each, **options) for each in (seqfuse.rotary, rotary.rotary))
    out = assert_matches_reference(*functions, {"x": x}, {"out": torch.randn_like(x)})["out"]
    assert_same_bits(seqfuse.rotary(x, **options, in_place=True), out)


@pytest.mark.parametrize("slots", ["", "rows", 4])
@pytest.mark.parametrize(("new", "turned"), [(3, True), ((2, 0, 5), True), (1, False)])
def test_attention_with_cache(slots, new, turned):
    inputs = step_inputs("cpu", new=new, slots=slots, rotary=turned)
    check_step(inputs | {"causal": True, "advance_queries": slots != "rows"}, seqfuse.attention_with_cache)


@pytest.mark.parametrize("make", [delta_net, mamba_2])
def test_layers_forward_and_backward_in_bfloat16(make):
    check_layer(make("cpu", BF16), randn(2, 70, FEATURES, dtype=BF16))


def test_gated_deltanet_under_autocast():
    check_layer(delta_net("cpu", F32), randn(2, 20, FEATURES), BF16)


@pytest.mark.parametrize(
    "make", [delta_net, mamba_2, lambda *_: Mamba(FEATURES)], ids=["delta_net", "mamba_2", "mamba"]
)
def test_layers_agree_with_the_kernels_and_decode(make):
    layer, x = make("cpu", F32), randn(2, 20, FEATURES)
    actual = results_of(layer, x, x)
    with seqfuse.override_settings(forms="auto"):
        assert_agree(actual, results_of(layer, x, x))
    with torch.inference_mode():
        cache = layer.new_cache(2)
        layer(x[:, :19], cache)
        assert_agree(layer.step(x[:, 19], cache), actual["out"][:, 19])
