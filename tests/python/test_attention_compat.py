"""flash_attn_func under FlashAttention 2's and 3's import names."""

import importlib
import inspect

import pytest
import torch

import seqfuse
from attention_cases import Problem
from helpers import assert_same_bits
from seqfuse import _native

pytestmark = pytest.mark.usefixtures("peers")

V2, V3 = "flash_attn", "flash_attn_interface"
each_version = pytest.mark.parametrize("module", [V2, V3])


def flash_attn_func(module):
    return importlib.import_module(module).flash_attn_func


def test_version_2_has_both_import_paths():
    assert flash_attn_func(V2) is flash_attn_func("flash_attn.flash_attn_interface")


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (V2, "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"),
        (
            V3,
            "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits "
            "pack_gqa deterministic sm_margin return_attn_probs",
        ),
    ],
)
def test_argument_names_and_order(module, names):
    assert list(inspect.signature(flash_attn_func(module)).parameters) == ["q", "k", "v", *names.split()]


@each_version
@pytest.mark.parametrize(
    ("options", "causal"),
    [({}, False), ({"causal": True}, True), ({"window_size": (-1, 0)}, True), ({"window_size": [-1, -1]}, False)],
)
def test_output_and_gradients(device, module, options, causal):
    problem = Problem(20, 33, device=device, heads=4, causal=causal, scale=0.2)
    *inputs, dout = tensors = problem.tensors()
    out = flash_attn_func(module)(*(each.requires_grad_() for each in inputs), softmax_scale=0.2, **options)
    gradients = torch.autograd.grad(out, inputs, dout)
    problem.judge({"out": out, **dict(zip(["dq", "dk", "dv"], gradients, strict=True))}, tensors)


@pytest.mark.parametrize(("module", "count", "empty_row"), [(V2, 3, torch.inf), (V3, 2, -torch.inf)])
def test_lse_of_a_query_that_sees_no_key(device, module, count, empty_row):
    q, k, v, _ = Problem(5, 3, device=device).tensors()
    out, lse = seqfuse.attention(q, k, v, causal=True, return_lse=True)
    lse[:, :, :2] = empty_row
    results = flash_attn_func(module)(q, k, v, causal=True, return_attn_probs=True)
    assert len(results) == count
    assert_same_bits(results[0], out)
    assert_same_bits(results[1], lse)
    assert all(dropout_mask.numel() == 0 for dropout_mask in results[2:])


@each_version
def test_deterministic_is_passed_on(monkeypatch, module):
    flags = []
    monkeypatch.setattr(_native, "attention_backward", lambda *arguments: flags.append(arguments[-1]))
    q = Problem(3, 3).tensors()[0].requires_grad_()
    for deterministic in (False, True):
        flash_attn_func(module)(q, q, q, deterministic=deterministic).sum().backward()
    assert flags == [False, True]


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        *((module, "window_size", value) for module in (V2, V3) for value in [(4, 0), (0, -1), (-1, 4)]),
        *((module, "softcap", 30.0) for module in (V2, V3)),
        (V2, "dropout_p", 0.1),
        (V2, "alibi_slopes", torch.ones(2)),
        *((V3, name, torch.ones(2, 2)) for name in ("qv", "q_descale", "k_descale", "v_descale")),
        (V3, "attention_chunk", 8),
        (V3, "num_splits", 4),
        (V3, "pack_gqa", True),
        (V3, "sm_margin", 8),
    ],
)
def test_an_option_that_is_not_built_raises(module, name, value):
    with pytest.raises(NotImplementedError, match=f"^{name}: got .*, expected "):
        flash_attn_func(module)(*Problem(9, 9).tensors()[:3], **{name: value})
