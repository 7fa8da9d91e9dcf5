"""FlashAttention 2's and 3's functions under their import names."""

import importlib

import numpy
import pytest
import torch

import seqfuse
from attention_options import Case, judge, run
from helpers import assert_same_bits, signature_of
from seqfuse import _native
from seqfuse.reference.attention import attention_scores

pytestmark = pytest.mark.usefixtures("peers")

V2, V3 = "flash_attn", "flash_attn_interface"
each_version = pytest.mark.parametrize("module", [V2, V3])

CU = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
OPTIONS_2 = (
    "dropout_p=0.0 softmax_scale causal=False window_size=(-1, -1) softcap=0.0 alibi_slopes deterministic=False "
    "return_attn_probs=False"
)
BAND_3 = "q_descale k_descale v_descale window_size=(-1, -1) attention_chunk=0 softcap=0.0"
OPTIONS_3 = (
    f"softmax_scale causal=False qv {BAND_3} num_splits=1 pack_gqa deterministic=False sm_margin=0 "
    "return_attn_probs=False"
)
SIGNATURES = {
    (V2, "func"): f"q k v {OPTIONS_2}",
    (V2, "kvpacked_func"): f"q kv {OPTIONS_2}",
    (V2, "qkvpacked_func"): f"qkv {OPTIONS_2}",
    (V2, "varlen_func"): f"q k v {CU} {OPTIONS_2} block_table",
    (V2, "varlen_kvpacked_func"): f"q kv {CU} {OPTIONS_2}",
    (V2, "varlen_qkvpacked_func"): f"qkv cu_seqlens max_seqlen {OPTIONS_2}",
    (V3, "func"): f"q k v {OPTIONS_3}",
    (V3, "varlen_func"): f"q k v {CU} seqused_q seqused_k {OPTIONS_3}",
    (V3, "qkvpacked_func"): f"qkv softmax_scale causal=False {BAND_3} deterministic=False num_heads_q sm_margin=0 "
    "return_attn_probs=False",
}
each_function = pytest.mark.parametrize(("module", "name"), SIGNATURES)

THEIR_NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "chunk": "attention_chunk",
    "dropout": "dropout_p",
    "query_lengths": "seqused_q",
    "key_lengths": "seqused_k",
    "splits": "num_splits",
}


def find(module, name="func"):
    return getattr(importlib.import_module(module), f"flash_attn_{name}")


def case_for(name, device="cpu", **options):
    """A case that the function of this name can take."""
    lengths = (37, 0, 70) if "varlen" in name else 70
    keys = lengths if "qkv" in name else (50, 9, 33) if "varlen" in name else 50
    common = {"head_size": 32, "sequences": 3, "kv_heads": 4 if "qkv" in name else 2}
    return Case(lengths, keys, device=device, packed="qk" if "varlen" in name else "", **common | options)


def their_call(module, name, q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    """Calls the function with seqfuse.attention's arguments."""
    tensors = [q, k, v] if cu_seqlens_q is None else [q[0], k[0], v[0]]
    if "packed" in name:
        first = 0 if "qkv" in name else 1
        tensors[first:] = [torch.stack(tensors[first:], dim=-3)]
    if cu_seqlens_q is not None:
        tensors += [cu_seqlens_q, 70] if "qkv" in name else [cu_seqlens_q, cu_seqlens_k, 70, torch.tensor(50)]
    given = {key: x for key, x in options.items() if key not in ("layout", "dropout_seed", "return_lse")}
    given = {THEIR_NAMES.get(key, key): x for key, x in given.items() if isinstance(x, torch.Tensor) or x}
    return find(module, name)(*tensors, **given)


def as_ours(module, name):
    def attend(**arguments):
        out, lse, *_ = their_call(module, name, return_attn_probs=True, **arguments)
        assert not (lse == (-torch.inf if module == V2 else torch.inf)).any()
        lse = lse.masked_fill(lse == torch.inf, -torch.inf)
        return (out[None], lse[None]) if "varlen" in name else (out, lse)

    return attend


def with_torchs_seed(arguments):
    """The arguments with the dropout seed that the next call will draw."""
    torch.manual_seed(3)
    seed = torch.randint(2**63 - 1, (1,), device=arguments["q"].device)
    torch.manual_seed(3)
    return arguments | {"dropout_seed": seed}


@each_function
def test_names_order_and_defaults(module, name):
    assert signature_of(find(module, name)) == SIGNATURES[module, name]
    if module == V2:
        assert find(V2, name) is find("flash_attn.flash_attn_interface", name)


@each_function
@pytest.mark.parametrize("variant", ["causal", "options", "odd_head_size"])
def test_output_lse_and_gradients(device, module, name, variant):
    own = {"slopes": "sequences", "dropout": 0.2} if module == V2 else {"chunk": 32}
    options = {
        "causal": {"causal": True},
        "options": {"scale": 0.2, "window": (20, 5), "softcap": 3.0, "dlse": True, **own},
        "odd_head_size": {"head_size": 21, "window": 9},
    }
    arguments = with_torchs_seed(case_for(name, device, **options[variant]).arguments())
    with seqfuse.record_calls() as calls:
        judge(run(arguments, as_ours(module, name)), arguments)
    assert [(call.op, call.copied) for call in calls] == [("attention_forward", ()), ("attention_backward", ())]
    assert not any("plain" in call.kernel for call in calls)


@each_function
def test_the_output_alone(module, name):
    arguments = case_for(name, causal=True).arguments()
    del arguments["dout"]
    out, _, *probs = their_call(module, name, return_attn_probs=True, **arguments)
    assert [each.numel() for each in probs] == [0] * (module == V2)
    assert_same_bits(their_call(module, name, **arguments), out)


def test_version_3s_seqused_and_value_size(device):
    options = {"limits": "query_lengths key_lengths", "value_size": 64, "causal": True, "splits": 2}
    arguments = case_for("varlen_func", device, **options).arguments()
    judge(run(arguments, as_ours(V3, "varlen_func")), arguments)


def test_version_3s_seqused_in_a_batch(device):
    given = Case(20, 30, device=device, limits="query_lengths key_lengths").arguments()
    q, k, v, *lengths = (given[name] for name in ("q", "k", "v", "query_lengths", "key_lengths"))
    out, lse = find(V3, "varlen_func")(q, k, v, None, None, None, None, *lengths, return_attn_probs=True)
    judge({"out": out, "lse": lse}, given)


def test_version_3s_grouped_heads_in_one_tensor(device):
    def attend(q, k, v, **_):
        return find(V3, "qkvpacked_func")(torch.cat([q, k, v], dim=2), num_heads_q=6, return_attn_probs=True)

    arguments = Case(40, 40, device=device, heads=6).arguments()
    judge(run(arguments, attend), arguments)


@each_version
def test_q_k_and_v_interleaved_by_head(device, module):
    def attend(q, k, v, **_):
        qkv = torch.stack([q, k, v], dim=3).transpose(2, 3)
        return find(module, "qkvpacked_func")(qkv, return_attn_probs=True)[:2]

    arguments = Case(20, 20, device=device, kv_heads=4).arguments()
    judge(run(arguments, attend), arguments)


def test_version_2s_block_table(device):
    given = Case(9, 50, device=device, sequences=3, packed="q", page_size=16, limits="key_lengths").arguments()
    cu_seqlens_k = torch.nn.functional.pad(given["key_lengths"].cumsum(0, dtype=torch.int32), (1, 0))
    tensors = given["q"][0], given["k"], given["v"], given["cu_seqlens_q"], cu_seqlens_k
    judge({"out": find(V2, "varlen_func")(*tensors, 9, 50, block_table=given["page_table"])[None]}, given)


@pytest.mark.parametrize("name", [name for module, name in SIGNATURES if module == V2])
def test_s_dmask_rebuilds_the_output(device, name):
    case = case_for(name, device, dtype=torch.float16, head_size=128, causal=True, dropout=0.3, slopes="heads")
    given = case.arguments()
    del given["dout"]
    out, lse, signed = their_call(V2, name, return_attn_probs=True, **given)
    assert (signed.shape, signed.dtype) == ((3, 4, 128, 128), torch.float16)
    block = importlib.import_module("flash_attn.flash_attn_interface")._get_block_size_n(device, 128, True, True)
    assert block == 32

    # The last sequence, less its first queries, which see no key.
    q, k, v = (given[each][-1].float() for each in "qkv")
    if "varlen" in name:
        rows, columns = (slice(*given[f"cu_seqlens_{side}"][-2:].tolist()) for side in "qk")
        q, k, v, out, lse = q[rows], k[columns], v[columns], out[None, rows], lse[None, :, rows]
    first = len(q) - len(k)
    scores = attention_scores(q[None], k[None], causal=True, alibi_slopes=given["alibi_slopes"])[0, :, first:]
    running = torch.stack([scores[..., j - j % block :].amax(dim=2) for j in range(len(k))], dim=2)
    weights = signed[-1, :, first : len(q), : len(k)] * (running - lse[-1, :, first:, None]).exp()
    torch.testing.assert_close(weights.abs(), scores.softmax(dim=2), rtol=2e-3, atol=1e-6)
    rebuilt = weights.relu() / 0.7 @ v.repeat_interleave(4 // case.kv_heads, dim=1).transpose(0, 1)
    torch.testing.assert_close(out[-1, first:].float(), rebuilt.transpose(0, 1), rtol=2e-3, atol=4e-3)


@each_function
def test_deterministic_is_passed_on(monkeypatch, module, name):
    flags = []
    monkeypatch.setattr(_native, "attention_backward", lambda *arguments: flags.append(arguments[-1]))
    for deterministic in (False, True):
        run(case_for(name, deterministic=deterministic).arguments(), as_ours(module, name))
    assert flags == [False, True]


@each_version
def test_numpy_arrays(module):
    q = numpy.ones((1, 3, 2, 8), "float32")
    assert numpy.array_equal(find(module)(q, q, q, window_size=[1, 0]), q)


@pytest.mark.parametrize("name", ["func", "varlen_func", "qkvpacked_func"])
def test_fp8_and_qv_raise(name):
    arguments = case_for(name).arguments()
    for option in ("q_descale", "k_descale", "v_descale", *(["qv"] if "qkv" not in name else [])):
        with pytest.raises(NotImplementedError, match=f"^{option}: got .*, expected None"):
            run(arguments | {option: torch.ones(3, 2)}, as_ours(V3, name))
    with pytest.raises(NotImplementedError, match="^q: got dtype torch.float8_e4m3fn.* FP8"):
        run(arguments | {each: arguments[each].to(torch.float8_e4m3fn) for each in "qkv"}, as_ours(V3, name))


@pytest.mark.parametrize(
    ("module", "name", "shapes", "options", "culprit"),
    [
        (V2, "qkvpacked_func", [(1, 4, 2, 2, 8)], {}, "qkv"),
        (V2, "kvpacked_func", [(1, 4, 2, 8), (1, 4, 2, 8)], {}, "kv"),
        (V2, "varlen_qkvpacked_func", [(1, 4, 3, 2, 8), (2,), ()], {}, "qkv"),
        (V2, "varlen_func", [(1, 4, 2, 8)] * 3 + [(2,), (2,), (), ()], {}, "q"),
        (V2, "varlen_func", [(4, 2, 8)] * 3 + [(2,), (1, 2), (), ()], {}, "cu_seqlens_k"),
        (V3, "varlen_func", [(4, 2, 8), (4, 16), (4, 2, 8), (2,), (2,), (), ()], {}, "k"),
        (V3, "qkvpacked_func", [(1, 4, 6, 8)], {}, "qkv"),
        (V3, "qkvpacked_func", [(1, 4, 6, 8)], {"num_heads_q": 3}, "num_heads_q"),
    ],
)
def test_a_bad_shape(module, name, shapes, options, culprit):
    with pytest.raises(ValueError, match=f"^{culprit}: got .*, expected "):
        find(module, name)(*map(torch.zeros, shapes), **options)


class TestPadding:
    MASK = ((0, 1, 1, 1), (0, 0, 0, 0), (1, 1, 0, 0))

    def test_there_and_back(self, device):
        from flash_attn.bert_padding import pad_input, unpad_input

        hidden, mask = torch.randn(3, 4, 2, 5, device=device, requires_grad=True), torch.tensor(self.MASK).to(device)
        rows, indices, cu_seqlens, longest, seqused = unpad_input(hidden, mask)
        assert torch.equal(rows, hidden[mask.bool()])
        assert [each.tolist() for each in (indices, cu_seqlens, seqused)] == [[1, 2, 3, 8, 9], [0, 3, 3, 5], [3, 0, 2]]
        assert [each.dtype for each in (indices, cu_seqlens, seqused)] == [torch.int64, torch.int32, torch.int32]
        assert (type(longest), longest) == (int, 3)
        padded = pad_input(rows, indices, 3, 4)
        assert torch.equal(padded, hidden * mask[..., None, None])
        assert torch.equal(torch.autograd.grad(padded, hidden, hidden.detach())[0], padded)

    def test_unused_rows_are_packed_but_not_counted(self):
        from flash_attn.bert_padding import unpad_input

        unused = torch.zeros(3, 4, dtype=torch.bool)
        unused[2, 2:] = True
        _, indices, cu_seqlens, longest, seqused = unpad_input(torch.randn(3, 4), torch.tensor(self.MASK), unused)
        assert indices.tolist() == [1, 2, 3, 8, 9, 10, 11]
        assert (cu_seqlens.tolist(), longest, seqused.tolist()) == ([0, 3, 3, 7], 4, [3, 0, 2])
        with pytest.raises(ValueError, match=r"^attention_mask: got shape \(3, 4\), expected "):
            unpad_input(torch.randn(4, 3), unused)
