"""The recurrent form of the gated delta rule."""

import pytest
import torch

import seqfuse
from helpers import assert_same_bits, changed, on_device, randn, require_memory, widen
from layouts import VIEWS, surrounded_by_nan, with_huge_stride
from matrix_scan_cases import BF16, DELTA_RULE, F16, F32, ODD_SIZES, SIZES, UNFUSED, assert_accurate

pytestmark = pytest.mark.usefixtures("poison")

step = seqfuse.gated_delta_rule_step


def inputs_for(device, **shape):
    """The same values on every device."""
    inputs = DELTA_RULE.inputs("cpu", **{"batch": 3, "length": 3} | shape)
    return on_device(inputs, device)


def exact_for(inputs):
    return dict(zip(("out", "final_state"), DELTA_RULE.reference(**changed(inputs, widen)), strict=True))


def assert_matches(out, state, exact):
    """The arithmetic is float32, so the state is held to that dtype's bound and the output to its own."""
    assert_accurate({"out": out, "final_state": state}, exact, F32)


def check(inputs):
    before = inputs["initial_state"].clone() if "initial_state" in inputs else None
    assert_matches(*step(**inputs), exact_for(inputs))
    if before is not None:
        assert_same_bits(inputs["initial_state"], before)


def in_layout(inputs, v_first):
    if not v_first:
        return inputs
    return inputs | {"initial_state": inputs["initial_state"].mT.contiguous(), "state_v_first": True}


both_layouts = pytest.mark.parametrize("v_first", [False, True], ids=["k_first", "v_first"])


@pytest.mark.sanitize
@both_layouts
@pytest.mark.parametrize("sizes", SIZES + ODD_SIZES, ids=str)
def test_sizes(backend, sizes, v_first):
    check(in_layout(inputs_for(backend.device, sizes=sizes), v_first))


@pytest.mark.parametrize("length", [0, 1, 2, 17, 65])
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_lengths(backend, dtype, length):
    check(inputs_for(backend.device, length=length, dtype=dtype))


@pytest.mark.parametrize(
    "without", [UNFUSED, ("dt_bias",), ("g", "A_log"), ("beta", "beta_activation"), ("initial_state",)], ids="-".join
)
def test_options_left_out(backend, without):
    check(inputs_for(backend.device, without=without))


def test_options(backend):
    check(inputs_for(backend.device, heads=6) | {"scale": -0.7, "beta_activation": "double_sigmoid"})


def test_no_final_state(device):
    inputs = inputs_for(device)
    assert_same_bits(step(**inputs | {"return_final_state": False}), step(**inputs)[0])


@pytest.mark.sanitize
@both_layouts
@pytest.mark.parametrize("names", [["gk"], ["gv"], ["gk", "gv"]], ids="-".join)
def test_decay_for_each_channel(backend, names, v_first):
    inputs = inputs_for(backend.device, sizes=(24, 40))
    for name in names:
        size, dtype = (24, F32) if name == "gk" else (40, BF16)
        inputs[name] = -randn(3, 3, 4, size, dtype=dtype, device=backend.device).abs()
    check(in_layout(inputs, v_first))


@pytest.mark.sanitize
def test_packed_sequences_and_spare_tokens(backend):
    inputs = inputs_for(backend.device, length=12, lengths=[1, 0, 5, 2])
    for name in DELTA_RULE.by_token:
        inputs[name][:, 8:] = torch.nan
    check(inputs)


@both_layouts
def test_in_place(backend, v_first):
    inputs = in_layout(inputs_for(backend.device), v_first)
    expected_out, expected_state = step(**inputs)
    version = inputs["initial_state"]._version
    out, state = step(**inputs, in_place=True)
    assert state is inputs["initial_state"]
    assert state._version > version
    assert_same_bits(out, expected_out)
    assert_same_bits(state, expected_state)


@pytest.mark.sanitize
@both_layouts
@pytest.mark.parametrize(("index_dtype", "lengths"), [(torch.int32, None), (torch.int64, [2, 1, 0, 3])], ids=str)
def test_state_indices(backend, index_dtype, lengths, v_first):
    inputs = in_layout(inputs_for(backend.device, batch=4, length=6 if lengths else 2, lengths=lengths), v_first)
    exact = exact_for(inputs)
    pool = inputs["initial_state"].new_full((7, *inputs["initial_state"].shape[1:]), torch.nan)
    pool[[5, 0, 2]] = inputs["initial_state"][[0, 2, 3]]
    indices = torch.tensor([5, -1, 0, 2], dtype=index_dtype, device=backend.device)
    out, _ = step(**inputs | {"initial_state": pool}, in_place=True, state_indices=indices)
    padding = (0, 2) if lengths else 1
    assert not out[padding].any()
    exact["out"][padding] = 0
    assert_matches(out, pool[[5, 0, 2]], exact | {"final_state": exact["final_state"][[0, 2, 3]]})
    assert pool[[1, 3, 4, 6]].isnan().all()


def test_steps_continue_a_chunked_call(device):
    inputs = inputs_for(device, length=80)
    out, state = DELTA_RULE.function(**DELTA_RULE.tokens(inputs, 0, 70))
    steps = [
        step(**DELTA_RULE.tokens(inputs, token, token + 1) | {"initial_state": state}, in_place=True)[0]
        for token in range(70, 80)
    ]
    assert_accurate({"out": torch.cat([out, *steps], 1), "final_state": state}, exact_for(inputs))


@pytest.mark.parametrize("view", [*VIEWS, "slices", "odd_slices"])
def test_strided_inputs(backend, view):
    views = VIEWS | {"slices": surrounded_by_nan, "odd_slices": lambda each: surrounded_by_nan(each, 3)}
    check(changed(inputs_for(backend.device), views[view]))


def test_a_slice_of_a_cache_in_place(backend):
    inputs = inputs_for(backend.device)
    exact, state = exact_for(inputs), surrounded_by_nan(inputs["initial_state"])
    assert_matches(*step(**inputs | {"initial_state": state}, in_place=True), exact)
    assert int((~state._base.isnan()).sum()) == state.numel()


def test_slots_past_32_bits(device):
    require_memory(device, 12)
    inputs = inputs_for(device, batch=2)
    exact, pool = exact_for(inputs), with_huge_stride(inputs["initial_state"].flip(0), 0, 2**31 + 64)
    out, _ = step(**inputs | {"initial_state": pool}, in_place=True, state_indices=torch.tensor([1, 0], device=device))
    assert_matches(out, torch.stack([pool[1], pool[0]]), exact)


@pytest.mark.parametrize("shape", [(65537, 1), (1, 65537), (0, 4), (2, 0)], ids=str)
def test_very_many_or_no_states(device, shape):
    check(inputs_for(device, batch=shape[0], length=1, heads=shape[1], groups=shape[1], sizes=(8, 8)))


@pytest.mark.parametrize("g", [0, -1e9, -torch.inf])
def test_no_decay_and_total_decay(backend, g):
    inputs = inputs_for(backend.device, without=("A_log",))
    inputs["g"].fill_(g)
    inputs["k"][:, 1] = 0
    check(inputs)


def test_it_runs_under_autograd_but_has_no_gradient(device):
    inputs = inputs_for(device)
    inputs["v"].requires_grad_()
    out, _ = step(**inputs, in_place=True)
    with pytest.raises(NotImplementedError, match="gated_delta_rule_step has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in_place": False}, "in_place: got False"),
        ({"state_indices": torch.tensor([0, 0, 1])}, "state_indices: got "),
        ({"state_indices": torch.tensor([0, 1, 3])}, "state_indices: got "),
        ({"state_indices": torch.tensor([0, 1])}, "state_indices: got shape"),
        ({"gk": torch.zeros(3, 3, 4, 7)}, "gk: got shape"),
        ({"initial_state": None}, "initial_state: got NoneType"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments_leave_the_state(device, change, message):
    inputs = inputs_for(device) | {"in_place": True, "state_indices": torch.arange(3, device=device)}
    before = inputs["initial_state"].clone()
    change = on_device(change, device)
    with seqfuse.override_settings(check="1"), pytest.raises((ValueError, TypeError), match=f"^{message}"):
        step(**inputs | change)
    assert_same_bits(inputs["initial_state"], before)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_gpu_stays_inside_the_state_with_indices_that_it_cannot_check():
    inputs = inputs_for("cuda")
    state = surrounded_by_nan(inputs["initial_state"])
    indices = torch.tensor([3, 2**40, -(2**40)], device="cuda")
    with seqfuse.override_settings(check="0"):
        step(**inputs | {"initial_state": state}, in_place=True, state_indices=indices)
    assert int((~state._base.isnan()).sum()) == state.numel()


@pytest.mark.gpu
def test_cuda_graph_replays_move_the_state_on():
    inputs = inputs_for("cuda", length=1)
    expected = step(**inputs)
    expected = step(**inputs | {"initial_state": expected[1]})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(**inputs, in_place=True)
    graph.replay()
    graph.replay()
    for actual, value in zip(captured, expected, strict=True):
        assert_same_bits(actual, value)
