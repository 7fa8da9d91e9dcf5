"""Routing to torch_npu's operators, with CPU tensors in the NPU's place and a stand-in for the package."""

import importlib
import sys
import types

import pytest
import torch

import npu_stand_in
import seqfuse
from attention_options import Case
from cache_cases import check_step, step_inputs
from form_cases import FORM, through_forms
from helpers import changed, randn, widen
from layer_cases import FEATURES, check_layer, delta_net
from matrix_scan_cases import BF16, DELTA_RULE, F16, F32, UNFUSED, assert_accurate
from seqfuse._forms import ascend

ATTENTION = ["npu_fusion_attention", "npu_fusion_attention_grad"]
CHUNKED, RECURRENT = "npu_chunk_gated_delta_rule", "npu_recurrent_gated_delta_rule"
BASE = Case(19, 27, 16)


@pytest.fixture
def npu(monkeypatch, poison):
    """`calls` are seqfuse's records, and `ran` the names of the vendor's operators as they were called."""
    module = types.ModuleType("torch_npu")
    module.ran = []
    for name in (*ATTENTION, CHUNKED, RECURRENT):

        def operator(*arguments, name=name, **options):
            module.ran.append(name)
            return getattr(npu_stand_in, name)(*arguments, **options)

        setattr(module, name, operator)
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    monkeypatch.setattr(ascend, "DEVICE", "cpu")
    with through_forms() as module.calls:
        yield module


def assert_refused(npu, words):
    assert (npu.ran, npu.calls[0].kernel) == ([], FORM)
    assert words in npu.calls[0].reason


@pytest.mark.parametrize(
    ("options", "pieces"),
    [
        ({}, 1),
        ({"causal": True, "dtype": F16, "layout": "bhsd", "scale": 0.1}, 1),
        ({"causal": True, "queries": 40}, 1),
        ({"causal": True, "top_left": True}, 1),
        ({"causal": True, "top_left": True, "queries": 40, "dtype": F32}, 1),
        ({"causal": True, "window": 6}, 1),
        ({"window": (4, -1)}, 1),
        ({"window": (-1, 3), "queries": 40}, 1),
        ({"window": (5, 2), "top_left": True, "queries": 27}, 1),
        ({"mask": "bhqk"}, 1),
        ({"mask": "11qk"}, 1),
        ({"packed": "qk", "queries": (3, 9, 6), "keys": (5, 9, 20), "sequences": 3, "causal": True}, 1),
        ({"packed": "qk", "queries": (3, 9, 6), "keys": (5, 4, 0), "sequences": 3, "causal": True}, 2),
        ({"limits": "key_lengths key_starts query_lengths"}, 2),
    ],
    ids=str,
)
def test_attention_goes_to_the_vendor(npu, options, pieces):
    BASE.but(**options).check()
    assert [call.kernel for call in npu.calls] == ATTENTION
    assert npu.ran == sorted(ATTENTION * pieces)


@pytest.mark.parametrize(("sequences", "calls"), [(1024, 1), (1025, 1025)])
def test_a_pack_is_one_call_up_to_the_limit(npu, sequences, calls):
    q, ends = randn(1, sequences, 1, 8), torch.arange(sequences + 1)
    assert torch.equal(seqfuse.attention(q, q, q, cu_seqlens_q=ends, cu_seqlens_k=ends), q)
    assert len(npu.ran) == calls


@pytest.mark.parametrize("slots", ["rows", 4])
def test_decoding_goes_to_the_vendor(npu, slots):
    check_step(step_inputs("cpu", slots=slots) | {"causal": True}, seqfuse.attention_with_cache)
    assert npu.ran == ATTENTION[:1] * 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bias": "bhqk"}, "bias"),
        ({"sinks": True}, "sinks"),
        ({"slopes": "heads"}, "alibi_slopes"),
        ({"softcap": 2.0}, "softcap"),
        ({"chunk": 8}, "chunk"),
        ({"dropout": 0.2}, "dropout_seed"),
        ({"value_size": 24}, "value heads"),
        ({"scale": 0.0}, "scale"),
        ({"window": 3, "top_left": True}, "top left"),
        ({"mask": "b11k"}, "broadcast"),
        ({"mask": "bhqk", "causal": True}, "beside causal"),
        ({"mask": "bhqk", "keys": 2}, "sees no key"),
    ],
    ids=str,
)
def test_other_attention_goes_to_the_form(npu, options, words):
    BASE.but(**options).check()
    assert_refused(npu, words)


@pytest.mark.parametrize(
    ("option", "kernels"),
    [
        ("dlse", [ATTENTION[0], FORM]),
        ("deterministic", [ATTENTION[0], FORM]),
        ("batch_invariant", [FORM, ATTENTION[1]]),
    ],
)
def test_each_pass_is_routed_by_itself(npu, option, kernels):
    BASE.but(causal=True, **{option: True}).check()
    assert [call.kernel for call in npu.calls] == kernels


def delta_inputs(**shape):
    """Within the vendor's limits, with a state that bfloat16 holds exactly."""
    inputs = DELTA_RULE.inputs("cpu", **{"length": 20, "sizes": (16, 24)} | shape)
    if "A_log" in inputs:
        inputs["A_log"] -= 2
    else:
        inputs |= {"g": inputs["g"].clamp(min=-1), "q": torch.nn.functional.normalize(inputs["q"], dim=3)}
    return changed(inputs, lambda state: state.bfloat16().float(), ["initial_state"])


def check_inference(function, inputs):
    exact = DELTA_RULE.reference(**changed(inputs, widen))
    assert_accurate(*(dict(zip(("out", "final_state"), each, strict=True)) for each in (function(**inputs), exact)))


@pytest.mark.parametrize(
    ("function", "shape", "kernel"),
    [
        (seqfuse.gated_delta_rule, {}, CHUNKED),
        (seqfuse.gated_delta_rule, {"lengths": [5, 1, 12], "without": (*UNFUSED, "initial_state")}, CHUNKED),
        (seqfuse.gated_delta_rule, {"length": 3, "sizes": (128, 128)}, CHUNKED),
        (seqfuse.gated_delta_rule_step, {"length": 1}, RECURRENT),
        (seqfuse.gated_delta_rule_step, {"lengths": [8, 1, 3]}, RECURRENT),
        (seqfuse.gated_delta_rule_step, {"length": 9}, CHUNKED),
    ],
)
def test_delta_rule_inference_goes_to_the_vendor(npu, function, shape, kernel):
    check_inference(function, delta_inputs(**shape))
    assert npu.ran == [call.kernel for call in npu.calls] == [kernel]


def test_a_step_moves_its_slots_and_no_others(npu):
    inputs = delta_inputs(batch=3, length=2) | {"gk": -torch.rand(3, 2, 4, 16), "state_v_first": True}
    inputs["initial_state"] = inputs["initial_state"].mT
    out, final = DELTA_RULE.reference(**changed(inputs, widen))
    out[1] = 0
    pool = randn(5, 4, 24, 16).index_copy(0, torch.tensor([4, 0, 2]), inputs["initial_state"])
    before, slots = pool.clone(), {"initial_state": pool, "in_place": True, "state_indices": torch.tensor([4, -1, 2])}
    actual, _ = seqfuse.gated_delta_rule_step(**inputs | slots)
    assert_accurate({"out": actual, "final_state": pool[[4, 2]]}, {"out": out, "final_state": final[[0, 2]]})
    assert torch.equal(pool[[0, 1, 3]], before[[0, 1, 3]])
    assert npu.ran == [RECURRENT]


@pytest.mark.parametrize(
    ("shape", "changes", "words"),
    [
        ({"dtype": F16}, {}, "only bfloat16"),
        ({"sizes": (136, 8)}, {}, "sizes up to 128"),
        ({"heads": 66, "sizes": (4, 4)}, {}, "64 heads"),
        ({"lengths": [4, 0, 9]}, {}, "empty sequence"),
        ({}, {"A_log": torch.ones(4)}, "[-1, 0]"),
        ({"without": UNFUSED}, {"q": torch.ones(2, 20, 2, 16, dtype=BF16)}, "normalised"),
        ({}, {"gk": -torch.ones(2, 20, 4, 16)}, "no gk"),
        ({"length": 1}, {"gv": -torch.ones(2, 1, 4, 24)}, "no gv"),
    ],
)
def test_other_inference_goes_to_the_form(npu, shape, changes, words):
    check_inference(seqfuse.gated_delta_rule_step, delta_inputs(**shape) | changes)
    assert_refused(npu, words)


def test_gated_deltanet_trains_through_the_forms_and_decodes_on_the_vendors(npu):
    layer, x = delta_net("cpu", BF16), randn(2, 20, FEATURES, dtype=BF16)
    check_layer(layer, x)
    assert npu.ran == []
    assert f"{CHUNKED} has no backward pass" in {call.reason for call in npu.calls}
    whole = layer(x).detach()
    with torch.no_grad():
        cache = layer.new_cache(2)
        layer(x[:, :19], cache)
        assert_accurate({"out": layer.step(x[:, 19], cache)}, {"out": whole[:, 19]}, slack=2)
    assert npu.ran[-1] == RECURRENT


def test_an_older_torch_npu(npu):
    delattr(npu, CHUNKED)
    check_inference(seqfuse.gated_delta_rule, delta_inputs())
    assert_refused(npu, f"torch_npu has no {CHUNKED}")


def test_explain_names_the_vendors_operator_and_does_not_run_it(npu):
    q = randn(1, 4, 2, 8)
    assert seqfuse.explain("attention", q, q, q).kernel == ATTENTION[0]
    assert npu.ran == []


@pytest.mark.parametrize(
    ("backend", "hip", "expected"),
    [
        ("npu", None, ("npu", "npu", True)),
        ("xpu", None, ("xpu", "xpu", False)),
        ("mps", None, ("mps", "mps", False)),
        ("cuda", "6.4", ("cuda", "hip", False)),
        ("cuda", None, ("cuda", "cuda", False)),
        (None, None, ("cpu", "cpu", False)),
    ],
)
def test_fla_says_where_it_runs(monkeypatch, backend, hip, expected):
    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    monkeypatch.setattr(torch.version, "hip", hip)
    for name in "npu", "cuda", "xpu", "mps":
        module = types.SimpleNamespace(is_available=lambda name=name: name == backend)
        monkeypatch.setattr(torch.backends if name == "mps" else torch, name, module, raising=False)
    try:
        utils = importlib.reload(importlib.import_module("seqfuse.compat.fla.utils"))
        assert (utils.device, utils.device_platform, utils.IS_NPU) == expected
    finally:
        monkeypatch.undo()
        importlib.reload(importlib.import_module("seqfuse.compat.fla.utils"))
