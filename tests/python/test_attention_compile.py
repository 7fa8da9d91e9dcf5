"""Attention, its adapters and SDPA under torch.compile and torch.library.opcheck."""

import functools
import importlib

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import seqfuse
from attention_options import Case
from compile_cases import assert_compiles, opcheck
from helpers import assert_same_bits, randn

CASES = {
    "scores": Case(
        9, 13, 16, mask="b1qk", bias="1hqk", sinks=True, slopes="heads", softcap=3.0, dropout=0.2, scale=0.3
    ),
    "packed": Case(9, 13, 16, value_size=24, packed="qk", limits="query_lengths key_starts", window=4, chunk=8),
    "paged": Case(3, 56, 16, page_size=8, limits="key_lengths", causal=True, layout="bhsd", splits=2),
}


def split(case):
    """A function of a dict of tensors, and that dict."""
    arguments = case.but(deterministic=True).arguments()
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor) and name != "dout"}
    for name in ("q", "k", "v", "bias", "sinks") if not case.page_size else ():
        if name in tensors:
            tensors[name] = tensors[name].nan_to_num().requires_grad_()
    options = {name: x for name, x in arguments.items() if not isinstance(x, torch.Tensor)}
    return lambda tensors: seqfuse.attention(**tensors, **options, return_lse=True), tensors


def leaf(*shape, device):
    return randn(*shape, dtype=torch.bfloat16, device=device).requires_grad_()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_one_graph_for_any_lengths(device, case):
    function, short = split(case.but(device=device))
    _, long = split(case.but(device=device, queries=case.queries + 8, keys=case.keys + 24))
    assert_compiles(function, (short,), (long,))


@pytest.mark.parametrize("name", ["scores", "packed"])
def test_opcheck(device, name):
    function, tensors = split(CASES[name].but(device=device))
    assert opcheck(function, tensors) == ["attention"]


def test_a_compiled_call_draws_its_seed_each_time(device):
    q = leaf(1, 20, 2, 16, device=device)
    torch.compiler.reset()
    attend = functools.partial(seqfuse.attention, dropout=0.5)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.manual_seed(1)
    expected = [attend(q, q, q) for _ in range(2)]
    torch.manual_seed(1)
    for each in expected:
        assert_same_bits(compiled(q, q, q), each)


@pytest.mark.usefixtures("peers")
def test_the_flash_attention_functions(device):
    v2, v3 = map(importlib.import_module, ("flash_attn", "flash_attn_interface"))
    options = {"deterministic": True, "window_size": (5, 0), "softcap": 4.0}

    def stacked(qkv):
        return v2.flash_attn_qkvpacked_func(qkv[None], **options)

    def everything(qkv, cu, slopes):
        q, k, v = qkv.detach().unbind(1)
        return (
            stacked(qkv),
            v2.flash_attn_func(q[None], k[None], v[None], alibi_slopes=slopes, return_attn_probs=True),
            v2.flash_attn_varlen_kvpacked_func(q, qkv.detach()[:, 1:], cu, cu, 9, 9, **options),
            v3.flash_attn_func(q[None], k[None], v[None], causal=True),
            v3.flash_attn_varlen_func(q, k, v, cu, cu, 9, 9, return_attn_probs=True, **options),
        )

    def inputs(total):
        cu = torch.tensor([0, 4, total], dtype=torch.int32, device=device)
        return leaf(total, 3, 2, 16, device=device), cu, torch.rand(2, device=device)

    assert_compiles(everything, inputs(11))
    assert opcheck(stacked, inputs(5)[0]) == ["stacked_attention"]


@pytest.mark.usefixtures("peers")
def test_s_dmask():
    from flash_attn import flash_attn_varlen_qkvpacked_func as function

    arguments = (leaf(9, 3, 2, 16, device="cpu").detach(), torch.tensor([0, 4, 9]), 5, 0.3)
    torch.compiler.reset()
    results = []
    for each in (function, torch.compile(function, fullgraph=True, backend="eager")):
        torch.manual_seed(1)
        results.append(each(*arguments, return_attn_probs=True))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_sdpa(device):
    def attend(q, k, v, bias):
        first = seqfuse.scaled_dot_product_attention(q, k, v, bias, scale=-0.2, enable_gqa=True)
        return first, seqfuse.scaled_dot_product_attention(
            q.detach()[0], k.detach(), v.detach(), None, 0, True, enable_gqa=True
        )

    def inputs(length):
        shapes = [(3, 2, 4, length, 16), (2, 2, length + 2, 16), (2, 2, length + 2, 16), (length, length + 2)]
        return tuple(leaf(*shape, device=device) for shape in shapes)

    close = functools.partial(torch.testing.assert_close, rtol=0.02, atol=0.02)  # sums over broadcasts may be fused
    assert_compiles(attend, inputs(7), compare=assert_same_bits if device == "cpu" else close)


def test_sdpa_with_a_causal_bias_object():
    q, k = randn(1, 2, 3, 16), randn(1, 2, 7, 16)
    arguments = (q, k, k, causal_lower_right(3, 7))
    torch.compiler.reset()
    compiled = torch.compile(seqfuse.scaled_dot_product_attention, fullgraph=True, backend="eager")
    assert_same_bits(compiled(*arguments), seqfuse.scaled_dot_product_attention(*arguments))
