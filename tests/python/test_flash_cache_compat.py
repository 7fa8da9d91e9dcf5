"""FlashAttention's decoding and rotary functions under their import names."""

import importlib

import pytest
import torch

import seqfuse
from cache_cases import check_step, step_inputs
from helpers import assert_same_bits, randn, run_with_gradients, signature_of
from seqfuse.reference.rotary import rotary as reference_rotary

pytestmark = pytest.mark.usefixtures("peers")

V2, V3, ROTARY = "flash_attn", "flash_attn_interface", "flash_attn.layers.rotary"
each_version = pytest.mark.parametrize("module", [V2, V3])

CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
SIGNATURES = {
    (V2, "flash_attn_with_kvcache"): f"q k_cache v_cache k v {CACHE} block_table softmax_scale causal=False "
    "window_size=(-1, -1) softcap=0.0 rotary_interleaved=True alibi_slopes num_splits=0 return_softmax_lse=False",
    (V3, "flash_attn_with_kvcache"): f"q k_cache v_cache k v qv {CACHE} page_table cu_seqlens_q cu_seqlens_k_new "
    "max_seqlen_q rotary_seqlens q_descale k_descale v_descale softmax_scale causal=False window_size=(-1, -1) "
    "attention_chunk=0 softcap=0.0 rotary_interleaved=True scheduler_metadata num_splits=0 pack_gqa sm_margin=0 "
    "return_softmax_lse=False",
    (V3, "flash_attn_combine"): "out_partial lse_partial out out_dtype",
    (ROTARY, "apply_rotary_emb"): "x cos sin interleaved=False inplace=False seqlen_offsets=0 cu_seqlens max_seqlen",
    (ROTARY, "apply_rotary_emb_torch"): "x cos sin interleaved=False",
    (ROTARY, "RotaryEmbedding"): "dim base=10000.0 interleaved=False scale_base device",
}

THEIR_NAMES = {
    "cos": "rotary_cos",
    "sin": "rotary_sin",
    "interleaved": "rotary_interleaved",
    "offsets": "rotary_seqlens",
    "cache_lengths": "cache_seqlens",
    "cache_rows": "cache_batch_idx",
    "key_starts": "cache_leftpad",
    "cu_seqlens": "cu_seqlens_k_new",
    "scale": "softmax_scale",
    "window": "window_size",
    "chunk": "attention_chunk",
}


def with_kvcache(module):
    """The peer's function under attention_with_cache's keywords. It decides for itself whether queries advance."""
    names = THEIR_NAMES | ({"page_table": "block_table"} if module == V2 else {})

    def call(advance_queries=None, interleaved=False, **inputs):
        packed = "cu_seqlens" in inputs
        inputs = {names.get(name, name): x[0] if packed and name in "qkv" else x for name, x in inputs.items()}
        out = importlib.import_module(module).flash_attn_with_kvcache(**inputs, rotary_interleaved=interleaved)
        return out[None] if packed else out

    return call


@pytest.mark.parametrize(("module", "name"), SIGNATURES)
def test_signatures(module, name):
    assert signature_of(getattr(importlib.import_module(module), name)) == SIGNATURES[module, name]


@each_version
@pytest.mark.parametrize(
    ("slots", "options"),
    [
        ("", {"advance_queries": False, "scale": 0.1, "softcap": 2.0}),
        ("rows", {"causal": True, "interleaved": True}),
        (16, {"window": (4, 1)}),
    ],
    ids=str,
)
def test_a_step(device, module, slots, options):
    starts = {"key_starts": torch.tensor([2, 0, 30], device=device)}
    check_step(step_inputs(device, slots=slots) | starts | options, with_kvcache(module))


def test_slopes_of_version_2(device):
    check_step(step_inputs(device, rotary=False) | {"alibi_slopes": torch.rand(6, device=device)}, with_kvcache(V2))


def test_packed_tokens_chunks_and_rotary_positions_of_version_3(device):
    options = {"chunk": 8, "offsets": torch.tensor([9, 1, 0], device=device)}
    check_step(step_inputs(device, new=(2, 0, 5), slots=3) | options, with_kvcache(V3))


@each_version
def test_lengths_as_a_number_in_a_cache_for_a_larger_batch(device, module):
    function = importlib.import_module(module).flash_attn_with_kvcache
    q, k_cache, v_cache = (randn(batch, length, 2, 16, device=device) for batch, length in ((2, 1), (3, 9), (3, 9)))
    torch.testing.assert_close(function(q, k_cache, v_cache), seqfuse.attention(q, k_cache[:2], v_cache[:2]))
    out = function(q, k_cache, v_cache, q, q, cache_seqlens=4)
    assert_same_bits(k_cache[:2, 4:5], q)
    torch.testing.assert_close(out, seqfuse.attention(q, k_cache[:2, :5], v_cache[:2, :5]))
    with pytest.raises(ValueError, match="^cache_seqlens: got 9, expected room for 1 more"):
        function(q, k_cache, v_cache, q, q, cache_seqlens=9)


def test_batch_indices_pick_rows_of_a_page_table(device):
    inputs = step_inputs(device, slots=4) | {"causal": True}
    order = torch.tensor([2, 0, 1], device=device)
    picked = {"page_table": inputs["page_table"][order], "cache_rows": order.argsort()}
    check_step(inputs, lambda **given: with_kvcache(V3)(**given | picked))


@pytest.mark.parametrize(("module", "count", "empty"), [(V2, 2, torch.inf), (V3, 4, -torch.inf)])
def test_lse(device, module, count, empty):
    inputs = step_inputs(device, rotary=False) | {"k": None, "v": None}
    results = with_kvcache(module)(**inputs, return_softmax_lse=True)
    assert len(results) == count
    assert (results[1][1] == empty).all()
    assert_same_bits(results[1][::2], seqfuse.attention_with_cache(**inputs, return_lse=True)[1][::2])


def test_scheduler_metadata_is_accepted_and_fp8_options_are_not():
    inputs = step_inputs("cpu") | {"causal": True}
    hint = importlib.import_module(V3).get_scheduler_metadata(3, 3, 40, 6, 3, 32, inputs["cache_lengths"], causal=True)
    check_step(inputs, lambda **given: with_kvcache(V3)(**given, scheduler_metadata=hint))
    with pytest.raises(NotImplementedError, match="^qv: got "):
        with_kvcache(V3)(**inputs, qv=inputs["q"])


def test_combine_joins_parts_and_ignores_an_empty_one():
    q, k, v = randn(2, 3, 4, 8), randn(2, 10, 4, 8), randn(2, 10, 4, 8)
    parts = [
        seqfuse.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(3), slice(0), slice(3, 10))
    ]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    outs[1] = torch.nan
    combine = importlib.import_module(V3).flash_attn_combine
    out, lse = combine(outs, lses.mT)
    torch.testing.assert_close((out, lse.mT), seqfuse.attention(q, k, v, return_lse=True))
    assert combine(outs, lses.mT, out_dtype=torch.float16)[0].dtype == torch.float16
    assert combine(outs[1:2], lses.mT[1:2], out=out)[0] is out
    assert not out.any()


def assert_same_function(function, reference, x):
    """The same values and gradient. `function` may write over its argument."""
    upstream = {"out": torch.randn_like(x)}
    expected = run_with_gradients(reference, {"x": x}, upstream)
    torch.testing.assert_close(run_with_gradients(function, {"x": x.clone()}, upstream), expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_apply_rotary_emb(device, inplace):
    module = importlib.import_module(ROTARY)
    x, (cos, sin) = randn(2, 5, 3, 16, device=device), randn(2, 9, 4, device=device)
    assert_same_function(
        lambda x: module.apply_rotary_emb(x, cos, sin, True, inplace, 2),
        lambda x: module.apply_rotary_emb_torch(x, cos[2:7], sin[2:7], True),
        x,
    )
    bounds, offsets = torch.tensor([0, 2, 5], device=device), torch.tensor([7, 1], device=device)
    expected = reference_rotary(x[:1], cos, sin, offsets=offsets, cu_seqlens=bounds)[0]
    out = module.apply_rotary_emb(x[0], cos, sin, False, inplace, offsets, bounds, 3)
    torch.testing.assert_close(out, expected)
    assert torch.equal(x[0], out) == inplace


@pytest.mark.parametrize("scale_base", [None, 32])
@pytest.mark.parametrize("form", ["qkv", "grouped", "q_and_kv"])
def test_rotary_embedding(device, form, scale_base):
    layer = importlib.import_module(ROTARY).RotaryEmbedding(8, base=100, scale_base=scale_base, device=device)
    positions, pairs = torch.arange(7.0, device=device)[:, None], torch.arange(4.0, device=device)
    angles = positions * 100 ** (-pairs / 4)
    gain = ((2 * pairs + 3.2) / 11.2) ** ((positions - 3) / scale_base) if scale_base else 1

    def reference(x):
        q, k, v = x.split((4, 1, 1) if form == "grouped" else 2, dim=2)
        q, k = (
            reference_rotary(y, angles.cos() * g, angles.sin() * g, offsets=2) for y, g in ((q, gain), (k, 1 / gain))
        )
        return torch.cat([q, k, v], 2)

    def function(x):
        if form == "grouped":
            return layer(x, seqlen_offset=2, num_heads_q=4)
        if form == "qkv":
            return layer(x.unflatten(2, (3, 2)), seqlen_offset=2).flatten(2, 3)
        q, kv = layer(x[:, :, :2], x[:, :, 2:].unflatten(2, (2, 2)), 2)
        return torch.cat([q, kv.flatten(2, 3)], 2)

    assert_same_function(function, reference, randn(2, 5, 6, 12, device=device))
    assert not layer.state_dict()
