"""seqfuse.scaled_dot_product_attention and route_sdpa, against torch's own function in float64."""

import concurrent.futures
import contextlib
import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as bound_early
from torch.utils.checkpoint import checkpoint

import seqfuse
from helpers import assert_matches_reference, assert_same_bits, randn, signature_of

sdpa = seqfuse.scaled_dot_product_attention


def torchs(query, key, value, attn_mask=None, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return bound_early(query, key, value, attn_mask, **options)


def tensors(device, *shapes, dtype=torch.float32):
    named = zip(("query", "key", "value"), shapes, strict=True)
    return {name: randn(*shape, dtype=dtype, device=device) for name, shape in named}


def check(inputs, **options):
    """Torch's math back end is float32 inside, so only there is it what the bound means by plain PyTorch."""
    upstream = {"out": torch.randn_like(torchs(**inputs, **options))}
    with seqfuse.record_calls() as calls:
        assert_matches_reference(*(functools.partial(each, **options) for each in (sdpa, torchs)), inputs, upstream)
    assert len(calls) == 2


def ops_of(calls):
    return [call.op.removeprefix("attention_") for call in calls]


def test_the_signature():
    assert signature_of(sdpa) == "query key value attn_mask dropout_p=0.0 is_causal=False scale enable_gqa=False"


@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (30, 70), (70, 30)])
@pytest.mark.parametrize("scale", [None, -0.3, 0.0])
def test_causal_is_top_left_with_any_scale(device, queries, keys, scale):
    check(tensors(device, (2, 3, queries, 16), (2, 3, keys, 16), (2, 3, keys, 24)), is_causal=True, scale=scale)


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "grouped"),
    [
        ((), (), (), (), False),
        ((3,), (3,), (3,), (3,), False),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 1, 2), False),
        ((2, 1, 3, 2), (2, 2, 1, 2), (2,), (2,), False),
        ((2, 4), (2, 1), (2, 1), (2, 1), False),
        ((2, 1), (1, 4), (2, 4), (4,), False),
        ((), (2, 3), (3,), (), False),
        ((2, 6), (2, 2), (2, 2), (1, 6), True),
        ((2, 6), (1, 2), (2, 3), (2, 1), True),
        ((2, 2, 4), (2, 2, 1), (2, 2, 2), (), True),
        ((0, 2), (0, 2), (0, 2), (), False),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_leading_axes_broadcast(device, query, key, value, mask, grouped, kind):
    inputs = tensors(device, (*query, 40, 16), (*key, 33, 16), (*value, 33, 16))
    bias = randn(*mask, 40, 33, device=device)
    check(inputs | {"attn_mask": bias > -1 if kind == "bool" else bias}, enable_gqa=grouped)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("head_size", [64, 20])
def test_half_precision_on_the_tuned_kernels(device, dtype, head_size):
    inputs = tensors(device, *[(2, 2, 70, head_size)] * 3, dtype=dtype)
    mask = randn(2, 1, 1, 70, device=device) > -1
    with seqfuse.record_calls() as calls:
        out = sdpa(**inputs, attn_mask=mask)
    assert "plain" not in calls[0].kernel
    torch.testing.assert_close(out, torchs(**inputs, attn_mask=mask), rtol=0, atol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_causal_bias_objects(device, bias):
    inputs = tensors(device, (2, 2, 20, 16), (2, 2, 50, 16), (2, 2, 50, 16))
    expected = torchs(**inputs, attn_mask=bias(20, 50)._materialize(device))
    torch.testing.assert_close(sdpa(**inputs, attn_mask=bias(20, 50)), expected)
    with seqfuse.route_sdpa(), seqfuse.record_calls() as calls:
        torch.testing.assert_close(bound_early(**inputs, attn_mask=bias(20, 50)), expected)
    assert ops_of(calls) == ["forward"]


def test_dropout(device):
    inputs = tensors(device, *[(2, 2, 40, 16)] * 3)
    torch.manual_seed(1)
    expected = seqfuse.attention(*inputs.values(), layout="bhsd", dropout=0.4)
    torch.manual_seed(1)
    assert_same_bits(sdpa(**inputs, dropout_p=0.4), expected)
    assert not sdpa(**inputs, dropout_p=1.0).any()


@pytest.mark.parametrize("routed", [False, True])
def test_autocast(device, routed):
    inputs = tensors(device, *[(2, 2, 9, 16)] * 3) | {"attn_mask": randn(9, 9, dtype=torch.float16, device=device)}
    with torch.autocast(device, torch.bfloat16), seqfuse.route_sdpa():
        out = (bound_early if routed else sdpa)(**inputs)
    assert_same_bits(out, sdpa(**{name: value.bfloat16() for name, value in inputs.items()}))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("query", torch.zeros(8), ValueError),
        ("key", torch.zeros(3, 4, 5, 8), ValueError),
        ("key", torch.zeros(2, 2, 5, 8), ValueError),
        ("value", [1.0], TypeError),
        ("attn_mask", torch.zeros(5, 4), ValueError),
        ("attn_mask", torch.zeros(1, 2, 4, 5, 5), ValueError),
        ("attn_mask", 1.0, TypeError),
        ("attn_mask", lambda: causal_lower_right(3, 4), ValueError),
        ("dropout_p", 1.5, ValueError),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument(name, value, error):
    with pytest.raises(error, match=f"^{name}: got .*, expected "):
        sdpa(**tensors("cpu", *[(2, 4, 5, 8)] * 3) | {name: value() if callable(value) else value})


class TestRouting:
    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
    def test_only_inside_the_block(self, device, mode):
        inputs = tensors(device, (2, 4, 9, 16), (2, 2, 9, 16), (2, 2, 9, 16))
        call = functools.partial(bound_early, **inputs, is_causal=True, scale=0.2, enable_gqa=True)
        with seqfuse.record_calls() as calls, mode():
            with seqfuse.route_sdpa():
                with seqfuse.route_sdpa():
                    call()
                with concurrent.futures.ThreadPoolExecutor(1) as pool:
                    pool.submit(call).result()
                out = call()
            torch.testing.assert_close(out, call())
        assert ops_of(calls) == ["forward"] * 3

    def test_an_error_leaves_torch_as_it_was(self):
        q = torch.zeros(1, 1, 2, 8, dtype=torch.float64)
        with pytest.raises(ValueError, match="^q: got dtype float64"), seqfuse.route_sdpa():
            bound_early(q, q, q)
        assert torch.equal(bound_early(q, q, q), q)
        assert torch.backends.mha.get_fastpath_enabled()
        assert torch.backends.cuda.flash_sdp_enabled()

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=["strided", "jagged"])
    def test_nested_tensors_are_not_left_to_torch(self, device, layout):
        q = torch.nested.nested_tensor([torch.zeros(n, 2, 8) for n in (3, 5)], layout=layout, device=device)
        with seqfuse.route_sdpa(), pytest.raises((ValueError, RuntimeError), match="nested tensor|No viable backend"):
            bound_early(*[q.transpose(1, 2)] * 3)

    @pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
    def test_inside_torchs_modules(self, device, training):
        layer = torch.nn.TransformerEncoderLayer(32, 2, 16, dropout=0.0, batch_first=True, device=device)
        x = randn(2, 9, 32, device=device).requires_grad_()
        padding = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)

        def results():
            with torch.set_grad_enabled(training):
                out = checkpoint(layer.train(training), x, None, padding, use_reentrant=False)
            return [out[~padding], *(torch.autograd.grad(out, x, x.detach()) if training else ())]

        expected = results()
        with seqfuse.route_sdpa(), seqfuse.record_calls() as calls:
            torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-5)
        assert ops_of(calls) == (["forward", "forward", "backward"] if training else ["forward"])

    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
    def test_a_function_that_is_compiled_inside_the_block(self, mode):
        q = randn(1, 2, 9, 16).requires_grad_()
        function = torch.compile(lambda q: bound_early(q, q, q, is_causal=True), fullgraph=True, backend="aot_eager")
        for routed in (False, True, False):
            torch.compiler.reset()
            with seqfuse.route_sdpa() if routed else contextlib.nullcontext(), seqfuse.record_calls() as calls, mode():
                out = function(q)
            assert ops_of(calls) == ["forward"] * routed
            torch.testing.assert_close(out, torchs(q, q, q, is_causal=True))
