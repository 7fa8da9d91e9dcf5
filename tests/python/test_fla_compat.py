"""The names that seqfuse serves as fla."""

import functools

import pytest
import torch
from torch.nn.functional import rms_norm, silu

import seqfuse
from helpers import assert_same_bits, found_in, randn, run_with_gradients, signature_of
from layer_cases import FEATURES, assert_agree, check_layer, delta_net, working_dtype
from matrix_scan_cases import BF16, DELTA_RULE, F32, UNFUSED, assert_accurate
from seqfuse.reference.causal_conv1d import causal_conv1d

pytestmark = pytest.mark.usefixtures("peers")


find = functools.partial(found_in, "fla")


STATES = "scale initial_state output_final_state=False use_qk_l2norm_in_kernel=False"
BETA = "use_beta_sigmoid_in_kernel=False allow_neg_eigval=False state_v_first=False cu_seqlens"
GATE = "use_gate_in_kernel=False A_log dt_bias"
CHUNK = f"q k v g beta {STATES} {BETA} cu_seqlens_cpu chunk_indices cp_context {GATE} chunk_size=64 kwargs"
RECURRENT = f"q k v g gk gv beta {STATES} {GATE} {BETA} kwargs"
SIGNATURES = {
    "ops.gated_delta_rule.chunk_gated_delta_rule": CHUNK,
    "ops.gated_delta_rule.chunk_gdn": CHUNK,
    "ops.chunk_gated_delta_rule": CHUNK,
    "ops.gated_delta_rule.fused_recurrent_gated_delta_rule": RECURRENT,
    "ops.gated_delta_rule.fused_recurrent_gdn": RECURRENT,
    "layers.GatedDeltaNet": "hidden_size=2048 expand_v=2 head_dim=256 num_heads=6 num_v_heads mode=chunk use_gate=True "
    "use_short_conv=True allow_neg_eigval=False conv_size=4 conv_bias=False layer_idx norm_eps=1e-05 kwargs",
    "modules.FusedRMSNormGated": "hidden_size elementwise_affine=True eps=1e-05 activation=swish device dtype",
    "modules.ShortConvolution": "hidden_size kernel_size bias=False activation=silu backend=triton device dtype",
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures(path):
    assert signature_of(find(path)) == SIGNATURES[path]


def test_utils():
    expected = "cuda" if torch.cuda.is_available() else "cpu"
    assert [find(f"utils.{name}") for name in ("device", "device_platform", "IS_NPU")] == [expected, expected, False]


@pytest.mark.parametrize(
    "sizes",
    [{"hidden_size": 512, "head_dim": 64, "num_heads": 6, "expand_v": 2, "mode": "chunk"}, {}],
    ids=["512", "default"],
)
def test_the_layer_matches_float64(device, sizes):
    length = 128
    if device == "cpu":  # where PyTorch's bfloat16 projections are very slow: the same heads, but fewer features
        sizes, length = sizes | {"hidden_size": 64, "num_heads": 2}, 66
    layer = find("layers.GatedDeltaNet")(**sizes).to(device, BF16)
    check_layer(layer, randn(1, length, layer.hidden_size, dtype=BF16, device=device))


def with_fla_names(name, **more):
    def function(normalize_qk=False, beta_activation=None, return_final_state=False, **inputs):
        return find(f"ops.gated_delta_rule.{name}")(
            **inputs,
            **more,
            output_final_state=return_final_state,
            use_qk_l2norm_in_kernel=normalize_qk,
            use_gate_in_kernel="A_log" in inputs,
            use_beta_sigmoid_in_kernel=beta_activation is not None,
            allow_neg_eigval=beta_activation == "double_sigmoid",
        )

    return function


CALLS = {
    "plain": ({"without": UNFUSED}, {}),
    "fused": ({}, {"beta_activation": "double_sigmoid", "scale": 0.3}),
    "packed": ({"lengths": [3, 0, 60], "sizes": (32, 32)}, {"state_v_first": True}),
}


@pytest.mark.parametrize(("shape", "options"), CALLS.values(), ids=CALLS)
def test_operators_are_seqfuses(device, shape, options):
    inputs = DELTA_RULE.inputs(device, **shape) | options
    upstream = DELTA_RULE.upstream(inputs)
    expected = DELTA_RULE.run(inputs, upstream)
    for chunk_size in (64, 50):
        actual = run_with_gradients(with_fla_names("chunk_gdn", chunk_size=chunk_size), inputs, upstream)
        for name, value in actual.items():
            assert_same_bits(value, expected[name], name)
    inputs["gk"] = -inputs["v"].new_ones(*inputs["v"].shape[:3], inputs["k"].shape[3])
    results = with_fla_names("fused_recurrent_gdn")(**inputs), seqfuse.gated_delta_rule_step(**inputs)
    for actual, value in zip(*results, strict=True):
        assert_same_bits(actual, value)


@pytest.mark.parametrize("name", ["chunk_gdn", "fused_recurrent_gdn"])
def test_mixed_dtypes_and_no_final_state(name):
    inputs = DELTA_RULE.inputs("cpu", without=("return_final_state",))
    inputs |= {"q": inputs["q"].float(), "initial_state": inputs["initial_state"].bfloat16()}
    out, state = with_fla_names(name)(**inputs)
    assert (out.dtype, state) == (BF16, None)
    assert_accurate({"out": out}, {"out": DELTA_RULE.reference(**inputs | {"v": inputs["v"].double()})})


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"cp_context": object()}, NotImplementedError),
        ({"head_first": True}, NotImplementedError),
        ({"chunk_size": 0}, ValueError),
        ({"chunk_size": 64.0}, ValueError),
        ({"allow_neg_eigval": True}, ValueError),
        ({"A_log": None, "use_gate_in_kernel": True}, ValueError),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_options_that_raise(options, kind):
    inputs = DELTA_RULE.inputs("cpu")
    with pytest.raises(kind, match=f"^{next(iter(options))}: got "):
        find("ops.chunk_gdn")(*(inputs[name] for name in ("q", "k", "v", "g", "beta")), **options)


class Cache:
    """What the layer needs of fla's."""

    def __init__(self):
        self.layers, self.tokens = [], 0

    def __len__(self):
        return len(self.layers)

    def __getitem__(self, layer_idx):
        return self.layers[layer_idx]

    def update(self, *, layer_idx, recurrent_state, conv_state, offset):
        self.layers[layer_idx : layer_idx + 1] = [{"recurrent_state": recurrent_state, "conv_state": conv_state}]
        self.tokens += offset


def layer_pair(device, **options):
    theirs = delta_net(device, working_dtype(device), find("layers.GatedDeltaNet"), layer_idx=0, **options)
    ours = delta_net(device, working_dtype(device), **options)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


@pytest.mark.parametrize("options", [{}, {"use_short_conv": False}], ids=str)
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_the_layer_continues_from_its_cache(device, padded, options):
    theirs, ours = layer_pair(device, **options)
    x, cache, our_cache = randn(2, 20, FEATURES, dtype=working_dtype(device), device=device), Cache(), ours.new_cache(2)
    mask = torch.ones(2, 20, dtype=torch.long, device=device)
    mask[1, :5] = mask[0, 8] = not padded
    outputs = []
    for begin, end in ((0, 7), (7, 8), (8, 9), (9, 20)):
        out, weights, returned = theirs(x[:, begin:end], mask[:, :end] if padded else None, cache, True)
        assert weights is None
        assert returned is cache
        outputs.append(out)
    assert_agree(torch.cat(outputs, 1), ours(x, our_cache, mask=mask))
    assert cache.tokens == 20
    assert cache[0]["recurrent_state"].shape == (2, 4, 24, 16)
    assert_agree(cache[0]["recurrent_state"], our_cache.recurrent_state)
    if ours.use_short_conv:
        assert_agree(torch.cat(cache[0]["conv_state"], 1), our_cache.conv_state)


def test_gradients_pass_through_the_layers_cache(device):
    layer, cache = layer_pair(device)[0], Cache()
    x = randn(2, 20, FEATURES, dtype=working_dtype(device), device=device).requires_grad_()
    pieces = torch.cat([layer(piece, None, cache, True)[0] for piece in x.split([9, 1, 2, 8], dim=1)], 1)
    leaves, dout = [x, *layer.parameters()], torch.randn_like(x)
    assert_agree(*(torch.autograd.grad(out, leaves, dout) for out in (pieces, layer(x)[0])))


@torch.no_grad()
def test_the_layer_packs_sequences_and_writes_no_cache_unasked(device):
    layer, cache = layer_pair(device)[0], Cache()
    x = randn(2, 9, FEATURES, dtype=working_dtype(device), device=device)
    out = layer(x.view(1, 18, -1), None, cache, cu_seqlens=torch.tensor([0, 9, 18], device=device))[0]
    assert_agree(out.view_as(x), layer(x)[0])
    assert len(cache) == 0


def test_the_layers_errors():
    make, x = find("layers.GatedDeltaNet"), randn(1, 3, 8)
    with pytest.raises(ValueError, match="^mode: got 'parallel'"):
        make(8, mode="parallel")
    with pytest.raises(ValueError, match="^layer_idx: got None"):
        make(8, head_dim=8)(x, None, Cache(), True)
    with pytest.raises(ValueError, match="^attention_mask: got shape"):
        make(8, head_dim=8)(x, torch.ones(1, 3, 3))


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
def test_gated_norm(device, activation):
    norm = find("modules.FusedRMSNormGated")(24, activation=activation, device=device)
    torch.nn.init.normal_(norm.weight)
    x, g, residual = randn(3, 2, 5, 24, device=device)
    out, total = norm(x, g, residual, True)
    torch.testing.assert_close(total, x + residual)
    factor = silu(g) if activation == "swish" else g.sigmoid()
    torch.testing.assert_close(out, rms_norm(x + residual, (24,), norm.weight, 1e-5) * factor)


@pytest.mark.parametrize("activation", ["silu", None])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_short_convolution(device, activation, with_gradients):
    conv = find("modules.ShortConvolution")(24, 4, True, activation, device=device)
    x, residual = randn(2, 2, 9, 24, dtype=F32, device=device)
    mask = torch.arange(9, device=device) >= torch.tensor([[0], [3]], device=device)
    inputs = (x * mask[..., None]).mT
    expected = causal_conv1d(inputs, conv.weight[:, 0], conv.bias, activation=activation).mT + residual
    outputs, cache = [], None
    with torch.set_grad_enabled(with_gradients):
        for piece in (slice(0, 2), slice(2, 3), slice(3, 8), slice(8, 9)):
            given = cache
            out, cache = conv(x[:, piece], residual[:, piece], mask[:, piece], cache, True)
            outputs.append(out)
        assert cache is given
        assert conv(x)[1] is None
    torch.testing.assert_close(torch.cat(outputs, 1), expected)
    assert torch.equal(cache, inputs[..., -4:])
