"""Mamba-2's names in mamba_ssm."""

import functools

import pytest
import torch
from torch.nn.functional import linear, silu

from helpers import assert_same_bits, changed, found_in, randn, run_with_gradients, signature_of, widen
from layer_cases import FEATURES, assert_agree, assert_as_accurate, check_layer, mamba_2, results_of, working_dtype
from matrix_scan_cases import BF16, F32, SSD, assert_accurate
from seqfuse.reference.causal_conv1d import causal_conv1d
from seqfuse.reference.norm import rms_norm

pytestmark = pytest.mark.usefixtures("peers")


find = functools.partial(found_in, "mamba_ssm")


SCAN, SPLIT = (f"ops.triton.ssd_combined.mamba_{name}_scan_combined" for name in ("chunk", "split_conv1d"))
SIGNATURES = {
    SCAN: "x dt A B C chunk_size D z dt_bias initial_states seq_idx cu_seqlens dt_softplus=False dt_limit=(0.0, inf) "
    "return_final_states=False return_varlen_states=False state_dtype",
    SPLIT: "zxbcdt conv1d_weight conv1d_bias dt_bias A D chunk_size initial_states seq_idx dt_limit=(0.0, inf) "
    "return_final_states=False activation=silu rmsnorm_weight rmsnorm_eps=1e-06 outproj_weight outproj_bias headdim "
    "ngroups=1 norm_before_gate=True state_dtype",
    "Mamba2": "d_model d_state=128 d_conv=4 conv_init expand=2 headdim=64 d_ssm ngroups=1 A_init_range=(1, 16) "
    "D_has_hdim=False rmsnorm=True norm_before_gate=False dt_min=0.001 dt_max=0.1 dt_init_floor=0.0001 "
    "dt_limit=(0.0, inf) bias=False conv_bias=True chunk_size=256 use_mem_eff_path=True layer_idx process_group "
    "sequence_parallel=True device dtype",
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures(path):
    assert signature_of(find(path)) == SIGNATURES[path]


def scan(initial_state=None, return_final_state=False, chunk_size=256, **inputs):
    return find(SCAN)(
        **inputs, chunk_size=chunk_size, initial_states=initial_state, return_final_states=return_final_state
    )


def ids(device, *lengths):
    return torch.repeat_interleave(torch.tensor(lengths))[None].to(device, torch.int32)


def test_chunk_size_changes_nothing(device):
    inputs = SSD.inputs(device, batch=1, length=200) | {"seq_idx": ids(device, 77, 123), "dt_limit": (0.1, 0.6)}
    upstream = SSD.upstream(inputs)
    expected = SSD.check(inputs, upstream)
    for chunk_size in (1, 40, 50, 64, 256):
        for name, value in run_with_gradients(scan, inputs | {"chunk_size": chunk_size}, upstream).items():
            assert_same_bits(value, expected[name], name)


def test_negative_steps_are_clamped_by_default(device):
    inputs = SSD.inputs(device, without=("dt_softplus", "return_final_state"))
    inputs["dt"].sub_(0.3)
    assert_same_bits(scan(**inputs), SSD.function(**inputs, dt_limit=(0, torch.inf)))


def test_mixed_dtypes():
    inputs = SSD.inputs("cpu")
    inputs |= {"B": inputs["B"].float(), "initial_state": inputs["initial_state"].bfloat16()}
    results = SSD.check(inputs, function=scan)
    assert (results["out"].dtype, results["final_state"].dtype) == (BF16, F32)


@pytest.mark.parametrize("state_dtype", [None, F32], ids=str)
def test_varlen_states(device, state_dtype):
    packed = SSD.inputs(device, length=100, lengths=[70, 1, 29])
    packed["initial_state"][1:] = 0
    exact_out, exact_states = SSD.reference(**changed(packed, widen))
    inputs = packed | {"initial_state": packed["initial_state"][:1], "seq_idx": ids(device, 70, 1, 29)}
    inputs["x"].requires_grad_()
    out, final_state, states = scan(**inputs, return_varlen_states=True, state_dtype=state_dtype)
    assert (states.dtype, states.requires_grad, out.requires_grad) == (state_dtype or BF16, False, True)
    assert_accurate({"out": out, "final_state": states}, {"out": exact_out, "final_state": exact_states})
    assert_accurate({"final_state": final_state}, {"final_state": exact_states[2:]})
    assert len(scan(**inputs | {"return_final_state": False}, return_varlen_states=True)) == 2


def test_cu_seqlens_alone_resets_nothing(device):
    inputs = SSD.inputs(device, lengths=[30, 40], without=("initial_state", "return_final_state"))
    assert_same_bits(scan(**inputs), scan(**inputs | {"cu_seqlens": None}))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"chunk_size": 0}, "chunk_size"),
        ({"chunk_size": 64.0}, "chunk_size"),
        ({"chunk_size": None}, "chunk_size"),
        ({"state_dtype": torch.int8}, "state_dtype"),
        ({"return_varlen_states": True}, "cu_seqlens"),
        ({"return_varlen_states": True, "cu_seqlens": torch.tensor([0, 5, 70])}, "seq_idx"),
    ],
)
def test_the_scans_errors(options, name):
    with pytest.raises(ValueError, match=f"^{name}: got .*expected"):
        scan(**SSD.inputs("cpu", batch=1) | options)


HEADS, HEAD_SIZE, GROUPS, STATE = 4, 16, 2, 8
INNER, CONVOLVED = HEADS * HEAD_SIZE, HEADS * HEAD_SIZE + 2 * GROUPS * STATE
BARE = ["rmsnorm_weight", "outproj_weight", "outproj_bias"]  # without these, the output is the scan's


def split_inputs(device, mlp=0, without=()):
    inputs = {
        "zxbcdt": randn(1, 70, 2 * mlp + INNER + CONVOLVED + HEADS, dtype=BF16),
        "conv1d_weight": randn(CONVOLVED, 4, dtype=BF16) / 2,
        "conv1d_bias": randn(CONVOLVED),
        "dt_bias": randn(HEADS) - 1,
        "A": -torch.rand(HEADS),
        "D": randn(HEADS),
        "initial_states": randn(1, HEADS, HEAD_SIZE, STATE),
        "seq_idx": ids("cpu", 30, 40),
        "rmsnorm_weight": randn(INNER, dtype=BF16),
        "outproj_weight": randn(24, mlp + INNER, dtype=BF16),
        "outproj_bias": randn(24, dtype=BF16),
    }
    options = {"chunk_size": 50, "headdim": HEAD_SIZE, "ngroups": GROUPS, "return_final_states": True}
    return {name: None if name in without else each.to(device) for name, each in inputs.items()} | options


def split_statement(zxbcdt, activation="silu", norm_before_gate=True, dt_limit=None, **given):
    mlp = (zxbcdt.shape[2] - INNER - CONVOLVED - HEADS) // 2
    z0, x0, z, xBC, dt = zxbcdt.split([mlp, mlp, INNER, CONVOLVED, HEADS], dim=2)
    shared = {"seq_idx": given["seq_idx"]}
    xBC = causal_conv1d(xBC.mT, given["conv1d_weight"], given["conv1d_bias"], activation=activation, **shared).mT
    x, B, C = xBC.split([INNER, GROUPS * STATE, GROUPS * STATE], dim=2)
    x, B, C = x.unflatten(2, (HEADS, -1)), B.unflatten(2, (GROUPS, -1)), C.unflatten(2, (GROUPS, -1))
    shared |= {"D": given["D"], "dt_bias": given["dt_bias"], "initial_state": given["initial_states"]}
    y, state = SSD.reference(
        x, dt, given["A"], B, C, dt_softplus=True, dt_limit=dt_limit, return_final_state=True, **shared
    )
    if given["rmsnorm_weight"] is None:
        y = y.flatten(2) * silu(z)
    else:
        gate = {"gate": z, "gate_first": not norm_before_gate}
        y = rms_norm(y.flatten(2), given["rmsnorm_weight"], eps=1e-6, group_size=INNER // GROUPS, **gate)
    y = torch.cat((silu(z0) * x0, y), 2)
    return y if given["outproj_weight"] is None else linear(y, given["outproj_weight"], given["outproj_bias"]), state


@pytest.mark.usefixtures("poison")
@pytest.mark.parametrize(
    ("shape", "options", "unused"),
    [
        ({}, {}, None),
        ({"mlp": 8, "without": ["seq_idx"]}, {"norm_before_gate": False, "dt_limit": (0.1, 0.5)}, None),
        ({"without": [*BARE, "seq_idx"]}, {"activation": None}, None),
        ({"without": ["conv1d_bias", "D", "dt_bias", "initial_states", "outproj_bias"]}, {}, "final_state"),
        ({"mlp": 8}, {}, "out"),
        ({"without": BARE}, {}, "out"),
    ],
    ids=["everything", "mlp", "no_norm", "few_weights", "state_only", "bare_state_only"],
)
def test_split_operator(device, shape, options, unused):
    inputs = split_inputs(device, **shape) | options
    results = zip(("out", "final_state"), split_statement(**inputs), strict=True)
    upstream = {name: None if name == unused else torch.randn_like(value) for name, value in results}
    actual = run_with_gradients(find(SPLIT), inputs, upstream)
    exact, plain = (run_with_gradients(split_statement, each, upstream) for each in (changed(inputs, widen), inputs))
    assert_as_accurate(actual, exact, plain, BF16)
    assert_same_bits(find(SPLIT)(**inputs | {"return_final_states": False}), actual["out"])


@pytest.mark.parametrize("without", [[], ["outproj_weight", "outproj_bias"], BARE], ids=["all", "norm", "bare"])
def test_the_split_operators_output_may_be_changed_in_place(device, without):
    inputs = split_inputs(device, without=without) | {"return_final_states": False}
    upstream = {"out": torch.randn_like(find(SPLIT)(**inputs))}
    actual = run_with_gradients(lambda **given: find(SPLIT)(**given).mul_(2), inputs, upstream)
    for name, value in run_with_gradients(lambda **given: find(SPLIT)(**given) * 2, inputs, upstream).items():
        assert_same_bits(actual[name], value)


def test_split_operator_reads_the_head_size_from_a_wide_skip():
    inputs = split_inputs("cpu")
    wide = inputs | {"D": inputs["D"][:, None].expand(-1, HEAD_SIZE), "headdim": None}
    assert_same_bits(find(SPLIT)(**wide)[0], find(SPLIT)(**inputs)[0])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("zxbcdt", lambda each: each[0]),
        ("zxbcdt", lambda each: each[..., 2:]),
        ("conv1d_weight", lambda each: each[:, None]),
        ("conv1d_weight", lambda each: each[1:]),
        ("headdim", lambda each: None),
        ("ngroups", lambda each: 0),
        ("chunk_size", lambda each: -1),
        ("activation", lambda each: "relu"),
        ("outproj_weight", lambda each: None),
    ],
)
def test_the_split_operators_errors(name, change):
    inputs = split_inputs("cpu")
    with pytest.raises(ValueError, match=f"^{name}: got .*expected"):
        find(SPLIT)(**inputs | {name: change(inputs.get(name))})


def make_layer(device, dtype=None, **options):
    return mamba_2(device, dtype or working_dtype(device), find("modules.mamba2.Mamba2"), layer_idx=0, **options)


def tokens(device, batch, length):
    return randn(batch, length, FEATURES, dtype=working_dtype(device), device=device)


@pytest.mark.parametrize("use_mem_eff_path", [True, False])
def test_the_layer_matches_float64(device, use_mem_eff_path):
    check_layer(make_layer(device, BF16, use_mem_eff_path=use_mem_eff_path), tokens(device, 2, 70).bfloat16())


@pytest.mark.parametrize("use_mem_eff_path", [True, False])
def test_the_layer_separates_sequences(device, use_mem_eff_path):
    layer, x, dout = make_layer(device, use_mem_eff_path=use_mem_eff_path), tokens(device, 2, 9), tokens(device, 2, 9)
    expected = changed(results_of(layer, x, dout), lambda each: each.flatten(0, 1), ["out", "dx"])
    boundaries = torch.tensor([0, 9, 18], dtype=torch.int32, device=device)
    for arguments in ((9,), (18, ids(device, 9, 9)), (18, None, boundaries), (18, ids(device, 9, 9), boundaries)):
        assert_agree(results_of(layer, x.flatten(0, 1), dout.flatten(0, 1), *arguments), expected)


@torch.no_grad()
def test_the_layer_decodes_and_starts_afresh(device):
    layer, x, params = make_layer(device), tokens(device, 2, 20), find("utils.generation.InferenceParams")(20, 2)
    for _ in range(2):
        params.reset(20, 2)
        outputs = []
        for piece in x[:, :19].split([10, 1, 8], dim=1):
            outputs.append(layer(piece, inference_params=params))
            params.seqlen_offset += piece.shape[1]
        out, *states = layer.step(x[:, 19:], *params.key_value_memory_dict[0])
        assert_agree(torch.cat([*outputs, out], 1), layer(x))
    assert [state.shape for state in states] == [state.shape for state in layer.allocate_inference_cache(2, 20)]
    assert [state.shape for state in states] == [(2, 96 + 96, 4), (2, 6, 16, 24)]


@torch.no_grad()
def test_a_packed_prefill_fills_a_slot_for_each_sequence(device):
    layer, x, params = make_layer(device), tokens(device, 2, 10), find("utils.generation.InferenceParams")(20, 2)
    boundaries = torch.tensor([0, 9, 11], dtype=torch.int32, device=device)
    layer(torch.cat([x[:1, :9], x[1:, :2]], 1), None, ids(device, 9, 2), boundaries, params)
    params.seqlen_offset = 9
    out = layer(torch.stack([x[0, 9:], x[1, 2:3]]), inference_params=params)
    assert_agree(out[:, 0], layer(x)[[0, 1], [9, 2]])


@torch.no_grad()
def test_a_prefill_by_ids_leaves_the_last_sequence_in_the_cache(device):
    layer, x, params = make_layer(device), tokens(device, 1, 12), find("utils.generation.InferenceParams")(20, 1)
    layer(x[:, :11], None, ids(device, 9, 2), None, params)
    params.seqlen_offset = 11
    assert_agree(layer(x[:, 11:], inference_params=params), layer(x[:, 9:])[:, 2:])
    with pytest.raises(NotImplementedError, match="^seq_idx: got a tensor"):
        layer(x, None, ids(device, 9, 3), None, params)


def test_the_layers_errors():
    with pytest.raises(NotImplementedError, match="^process_group: got "):
        make_layer("cpu", process_group=object())
    with pytest.raises(ValueError, match="^chunk_size: got 0"):
        make_layer("cpu", chunk_size=0)
    with pytest.raises(ValueError, match="^seqlen: got 4"):
        make_layer("cpu")(tokens("cpu", 1, 9)[0], 4)
