"""seqfuse.nn.GatedDeltaNet and Mamba2: their maths, caches, padding and packing."""

import itertools

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqfuse
from helpers import assert_same_bits, assert_same_results, randn
from layer_cases import (
    FEATURES,
    assert_agree,
    assert_output_may_change_in_place,
    check_layer,
    delta_net,
    mamba_2,
    results_of,
    working_dtype,
)
from matrix_scan_cases import BF16, F16, F32
from seqfuse.nn import GatedDeltaNet, Mamba2

pytestmark = pytest.mark.usefixtures("poison")

VARIANTS = {
    "delta_net": (delta_net, {}),
    "delta_net_bare": (delta_net, {"use_gate": False, "use_short_conv": False, "num_v_heads": None}),
    "delta_net_options": (delta_net, {"allow_neg_eigval": True, "conv_size": 2, "conv_bias": True}),
    "mamba2": (mamba_2, {}),
    "mamba2_unfused": (mamba_2, {"recompute": False, "conv_bias": False, "norm_before_gate": True}),
    "mamba2_no_norm": (mamba_2, {"rmsnorm": False, "D_has_hdim": True, "dt_limit": (0.1, 0.3), "d_conv": 3}),
    "mamba2_mlp": (mamba_2, {"d_ssm": 64, "bias": True, "ngroups": 1, "norm_before_gate": True}),
}
every_variant = pytest.mark.parametrize(("make", "options"), VARIANTS.values(), ids=VARIANTS)
both_layers = pytest.mark.parametrize("make", [delta_net, mamba_2])


def tokens(device, batch, length, dtype=None):
    return randn(batch, length, FEATURES, dtype=dtype or working_dtype(device), device=device)


def copy_of(cache):
    return type(cache)(*(state.clone() for state in cache))


def slot(cache, index):
    return type(cache)(*(state[index : index + 1] for state in cache))


@every_variant
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_the_output_and_every_gradient_match_float64(device, make, options, dtype):
    check_layer(make(device, dtype, **options), tokens(device, 2, 70, dtype))


@every_variant
def test_autocast(device, make, options):
    check_layer(make(device, **options).float(), tokens(device, 2, 35, F32), BF16)


@both_layers
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 1), (1, 2), (0, 4), (2, 0)])
def test_few_tokens(device, make, batch, length):
    layer = make(device, working_dtype(device))
    x = tokens(device, batch, 5)
    with torch.no_grad():
        expected = layer(x)[:, :length]
    results = results_of(layer, x[:, :length], torch.ones_like(expected))
    assert_agree(results["out"], expected)
    assert all(each.isfinite().all() for each in results.values())


@every_variant
@torch.no_grad()
def test_whole_equals_piecewise_equals_token_by_token(device, make, options):
    layer, x = make(device, working_dtype(device), **options), tokens(device, 2, 80)
    whole, piecewise, stepwise = (layer.new_cache(2) for _ in range(3))
    expected = layer(x)
    assert_agree(layer(x, whole), expected)
    pieces = [layer(piece, piecewise) for piece in x.split([2, 0, 1, 66, 3, 8], dim=1)]
    assert_agree(torch.cat(pieces, 1), expected)
    assert_agree(torch.stack([layer.step(token, stepwise) for token in x.unbind(1)], 1), expected)
    assert_agree(piecewise, whole)
    assert_agree(stepwise, whole)


@torch.no_grad()
def test_mamba2_carries_its_state_through_four_pieces(device):
    """At the sizes of the report that the original does not."""
    layer = Mamba2(512, d_state=64, device=device, dtype=working_dtype(device))
    x, cache = randn(1, 256, 512, dtype=working_dtype(device), device=device), layer.new_cache(1)
    assert_agree(torch.cat([layer(piece, cache) for piece in x.split(64, dim=1)], 1), layer(x))


@torch.no_grad()
def test_mamba2_steps_with_a_dt_limit_of_none():
    layer, x = mamba_2("cpu", F32, dt_limit=None), tokens("cpu", 2, 1)
    assert_agree(layer.step(x[:, 0], layer.new_cache(2)), layer(x)[:, 0])


@both_layers
def test_gradients_stop_at_a_cache_that_has_moved_on(device, make):
    layer, x = make(device, working_dtype(device)), tokens(device, 2, 30).requires_grad_()
    cache, dout = layer.new_cache(2), tokens(device, 2, 10)
    layer(x[:, :10], cache)
    out = layer(x[:, 10:20], cache)
    layer(x[:, 20:], cache)
    assert not any(state.requires_grad for state in cache)
    (actual,), (expected,) = (torch.autograd.grad(each, x, dout) for each in (out, layer(x)[:, 10:20]))
    assert not actual[:, :10].any()
    assert_agree(actual[:, 10:20], expected[:, 10:20])


@both_layers
@torch.no_grad()
def test_one_token_runs_as_a_step_under_autocast(device, make):
    layer, x = make(device).float(), tokens(device, 2, 9, F32)
    cache = layer.new_cache(2)
    with torch.autocast(device, F16):
        layer(x[:, :8], cache)
        with seqfuse.record_calls() as calls:
            out = layer(x[:, 8:], cache)
        torch.testing.assert_close(out, layer(x)[:, 8:], rtol=0, atol=0.01 * float(out.abs().max()))
    assert {"delta_rule_step", "selective_state_update"} & {call.op for call in calls}


@every_variant
def test_padding_is_skipped_wherever_it_lies(device, make, options):
    layer, x, dout = make(device, working_dtype(device), **options), tokens(device, 5, 12), tokens(device, 5, 12)
    rows = ["111111111111", "000001111111", "110000000000", "101100111010", "000000000000"]
    mask = torch.tensor([[int(each) for each in row] for row in rows], device=device)
    kept = mask.bool()
    x[~kept] = dout[~kept] = torch.nan
    actual = results_of(layer, x, dout, mask=mask)
    alone = [results_of(layer, x[row, kept[row]][None], dout[row, kept[row]][None]) for row in range(5)]
    for name, value in actual.items():
        if name in ("out", "dx"):
            assert not value[~kept].any()
            assert_agree(value[kept], torch.cat([each[name][0] for each in alone]), name)
        else:
            assert_agree(value, sum(each[name] for each in alone), name)


@both_layers
@torch.no_grad()
def test_padding_leaves_a_cache_as_each_sequence_alone_would(device, make):
    layer, x = make(device, working_dtype(device)), tokens(device, 3, 16)
    rows = ["0011111" "110" "1" "00000", "1111111" "000" "0" "11111", "0000001" "010" "1" "00110"]  # fmt: skip
    mask = torch.tensor([[each == "1" for each in row] for row in rows], device=device)
    cache, sizes = layer.new_cache(3), [7, 3, 1, 5]
    pieces = zip(x.split(sizes, dim=1), mask.split(sizes, dim=1), strict=True)
    out = torch.cat([layer(piece, cache, mask=part) for piece, part in pieces], 1)
    assert not out[~mask].any()
    for row in range(3):
        alone = layer.new_cache(1)
        assert_agree(out[row, mask[row]], layer(x[row, mask[row]][None], alone)[0])
        assert_agree(slot(cache, row), alone)


@both_layers
@torch.no_grad()
def test_packed_sequences_continue_their_own_slots(device, make):
    layer, x, boundaries = make(device, working_dtype(device)), tokens(device, 1, 80), [0, 2, 2, 70, 77]
    cache = layer.new_cache(4)
    layer(tokens(device, 4, 9), cache)
    alone = copy_of(cache)
    out = layer(x, cache, cu_seqlens=torch.tensor(boundaries, device=device))
    expected = [layer(x[:, a:b], slot(alone, index)) for index, (a, b) in enumerate(itertools.pairwise(boundaries))]
    assert_agree(out[:, :77], torch.cat(expected, 1))
    assert not out[:, 77:].any()
    assert_agree(cache, alone)


@both_layers
@torch.no_grad()
def test_state_indices(device, make):
    layer, x = make(device, working_dtype(device)), tokens(device, 3, 1)[:, 0]
    cache = layer.new_cache(4)
    layer(tokens(device, 4, 9), cache)
    alone = copy_of(cache)
    out = layer.step(x, cache, state_indices=torch.tensor([3, -1, 1], device=device))
    assert_agree(out[::2], torch.cat([layer.step(x[:1], slot(alone, 3)), layer.step(x[2:], slot(alone, 1))]))
    assert_agree(cache, alone)


@pytest.mark.gpu
@both_layers
@torch.no_grad()
def test_a_cuda_graph_replays_a_step(make):
    layer, x = make("cuda"), tokens("cuda", 2, 3, BF16)
    eager, replayed, token = layer.new_cache(2), layer.new_cache(2), x[:, 0].clone()
    expected = [layer.step(each.clone(), eager) for each in x.unbind(1)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer.step(token, replayed)
    for index in range(3):
        token.copy_(x[:, index])
        graph.replay()
        assert_agree(out, expected[index])


@both_layers
def test_repeats_and_checkpointing_give_the_same_bits_and_copy_nothing(device, make):
    layer = make(device, **{"headdim": 8, "expand": 4} if make is mamba_2 else {})  # rows aligned to 16 bytes
    x, dout = tokens(device, 2, 70, BF16).requires_grad_(), tokens(device, 2, 70, BF16)
    leaves = [x, *layer.parameters()]
    with seqfuse.record_calls() as calls:
        first = torch.autograd.grad(layer(x), leaves, dout)
    assert not any(call.copied for call in calls)
    for out in (layer(x), checkpoint(layer, x, use_reentrant=False)):
        for actual, expected in zip(torch.autograd.grad(out, leaves, dout), first, strict=True):
            assert_same_bits(actual, expected)


@every_variant
def test_the_output_may_be_changed_in_place(device, make, options):
    assert_output_may_change_in_place(make(device, **options), tokens(device, 2, 9, BF16))


def test_mamba2_recomputes_its_convolution_and_norm(device):
    def forward_calls(recompute):
        with seqfuse.record_calls() as calls:
            mamba_2(device, recompute=recompute)(tokens(device, 1, 9, BF16)).sum().backward()
        return [sum(call.op == f"{op}_forward" for call in calls) for op in ("causal_conv1d", "norm", "ssd")]

    assert (forward_calls(True), forward_calls(False)) == ([2, 2, 1], [1, 1, 1])


def shapes_of(layer):
    return {name: tuple(value.shape) for name, value in layer.state_dict().items()}


def test_gated_deltanet_has_the_originals_state_dict():
    assert shapes_of(GatedDeltaNet(32, num_heads=2, head_dim=8, num_v_heads=4)) == {
        "A_log": (4,),
        "dt_bias": (4,),
        **{f"{name}_proj.weight": (rows, 32) for name, rows in zip("qkvabg", (16, 16, 64, 4, 4, 64), strict=True)},
        **{f"{name}_conv1d.weight": (rows, 1, 4) for name, rows in zip("qkv", (16, 16, 64), strict=True)},
        "o_norm.weight": (16,),
        "o_proj.weight": (32, 64),
    }


def test_mamba2_has_the_originals_state_dict():
    assert shapes_of(Mamba2(64, d_state=8, headdim=32, ngroups=2)) == {
        "dt_bias": (4,),
        "A_log": (4,),
        "D": (4,),
        "in_proj.weight": (2 * 128 + 32 + 4, 64),
        "conv1d.weight": (160, 1, 4),
        "conv1d.bias": (160,),
        "norm.weight": (128,),
        "out_proj.weight": (64, 128),
    }


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(delta_net, {"num_heads": 2, "head_dim": 16, "conv_size": 3}), (mamba_2, {"headdim": 8, "ngroups": 3})],
)
def test_sizes_may_be_numpys_integers(make, sizes):
    plain, layer = make("cpu", **sizes), make("cpu", **{name: numpy.int64(size) for name, size in sizes.items()})
    layer.load_state_dict(plain.state_dict())
    x = tokens("cpu", 2, 9, BF16)
    assert_same_results(results_of(layer, x, x), results_of(plain, x, x))


def test_initial_values():
    delta, mamba = GatedDeltaNet(8, num_heads=512, head_dim=1), Mamba2(256, headdim=1, conv_init=0.01)
    for layer, least in ((delta, 0), (mamba, 1)):
        rates, steps = layer.A_log.exp(), torch.nn.functional.softplus(layer.dt_bias)
        assert least <= rates.min() < least + 0.5
        assert 15.5 < rates.max() <= 16
        assert 0.00099 < steps.min() < 0.0012
        assert 0.09 < steps.max() < 0.1001
    assert (mamba.D == 1).all()
    assert 0.009 < mamba.conv1d.weight.abs().max() <= 0.01


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        (GatedDeltaNet, {"num_v_heads": 8}, "num_v_heads"),
        (GatedDeltaNet, {"head_dim": 257}, "head_dim"),
        (GatedDeltaNet, {"head_dim": 5, "expand_v": 1.5}, "expand_v"),
        (GatedDeltaNet, {"conv_size": 9}, "conv_size"),
        (Mamba2, {"headdim": 48}, "headdim"),
        (Mamba2, {"d_ssm": 192}, "d_ssm"),
        (Mamba2, {"ngroups": 3}, "ngroups"),
        (Mamba2, {"d_state": 0}, "d_state"),
        (Mamba2, {"A_init_range": (0, 1)}, "A_init_range"),
        (Mamba2, {"dt_min": 1}, "dt_min"),
        (Mamba2, {"dt_limit": (1, 0)}, "dt_limit"),
    ],
)
def test_bad_options(kind, options, name):
    with pytest.raises(ValueError, match=f"^{name}: got .*expected"):
        kind(64, **options)


@both_layers
@pytest.mark.parametrize("length", [1, 5])
@torch.no_grad()
def test_bad_arguments_leave_the_cache(make, length):
    layer, x = make("cpu", F32), tokens("cpu", 2, length)
    cache, mask, boundaries = layer.new_cache(2), torch.ones(2, length), torch.tensor([0, 1, 1])
    for call, name in (
        (lambda: layer(x[0], cache), "hidden_states"),
        (lambda: layer(x[:1], cache), "conv_state"),
        (lambda: layer(x, tuple(cache)), "cache"),
        (lambda: layer(x, type(cache)(cache[0], cache[1][:, :1])), cache._fields[1]),
        (lambda: layer(x, type(cache)(cache[0], cache[1].double())), cache._fields[1]),
        (lambda: layer(x, cache, mask=mask[:, None]), "mask"),
        (lambda: layer(x, cache, mask=mask, cu_seqlens=boundaries), "mask"),
        (lambda: layer(x[:1], cache, cu_seqlens=boundaries[None]), "cu_seqlens"),
        (lambda: layer(x[:1], cache, cu_seqlens=boundaries * 9), "cu_seqlens"),
        (lambda: layer.step(x, cache), "hidden_states"),
        (lambda: layer.step(x[:, 0], cache, state_indices=torch.tensor([0, 2])), "state_indices"),
    ):
        with pytest.raises((ValueError, TypeError), match=f"^{name}: got .*expected"):
            call()
    assert not any(state.any() for state in cache)
