"""seqfuse.nn.Mamba and the norm layers: their maths, caches and first values."""

import copy
import functools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqfuse
from helpers import assert_same_bits, assert_within_bound, randn, run_with_gradients, widen
from layer_cases import assert_output_may_change_in_place, results_of
from layouts import surrounded_by_nan
from seqfuse.nn import LayerNorm, Mamba, MambaCache, RMSNorm
from seqfuse.reference.mamba import mamba as reference

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
FEATURES = 64


def make_layer(device, dtype=F32, **options):
    """Steps are long and the weights large, so that the states weigh as much in the output as the skip term does."""
    layer = Mamba(FEATURES, dt_min=0.02, dt_max=0.5, device=device, dtype=dtype, **options)
    with torch.no_grad():
        layer.x_proj.weight.mul_(6)
        layer.D.uniform_(-1, 1)
    return layer


def reference_results(layer, x, dout, convert=lambda tensor: tensor):
    inputs = {name: convert(value) for name, value in {"x": x, **layer.state_dict()}.items()}
    return run_with_gradients(lambda x, **parameters: reference(x, parameters), inputs, {"out": dout})


def assert_all_within_bound(actual, exact, plain):
    for name, value in actual.items():
        assert_within_bound(value, exact[name], plain[name], name)


def check(layer, x):
    dout = torch.randn_like(x)
    exact, plain = reference_results(layer, x, dout, widen), reference_results(layer, x, dout)
    assert_all_within_bound(results_of(layer, x, dout), exact, plain)


@pytest.mark.usefixtures("poison")
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_the_output_and_every_gradient_match_float64(backend, dtype, recompute):
    layer = make_layer(backend.device, dtype, recompute=recompute)
    check(layer, randn(2, 35, FEATURES, dtype=dtype, device=backend.device))


@pytest.mark.parametrize(
    "options", [{"bias": True, "conv_bias": False}, {"d_state": 5, "d_conv": 2, "expand": 1.5, "dt_rank": 7}], ids=str
)
def test_options(device, options):
    check(make_layer(device, BF16, **options), randn(3, 20, FEATURES, dtype=BF16, device=device))


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (3, 1), (1, 2), (0, 4), (2, 0)])
def test_few_tokens(device, batch, length):
    check(make_layer(device, BF16), randn(batch, length, FEATURES, dtype=BF16, device=device))


def test_strided_inputs_and_gradients_change_nothing(device):
    layer, x = make_layer(device), randn(2, 9, FEATURES, device=device)
    expected = results_of(layer, x, torch.ones_like(x))
    for view in (surrounded_by_nan(x), x.permute(2, 1, 0).contiguous().permute(2, 1, 0)):
        torch.testing.assert_close(results_of(layer, view, x.new_ones(()).expand_as(x)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("recompute", [True, False])
def test_autocast(device, recompute):
    layer, x = make_layer(device, recompute=recompute, bias=True), randn(2, 35, FEATURES, device=device)
    dout = torch.randn_like(x).bfloat16()
    exact = reference_results(layer, x, dout, widen)
    plain = reference_results(copy.deepcopy(layer).bfloat16(), x.bfloat16(), dout)
    layer.forward = torch.autocast(device, BF16)(layer.forward)
    with seqfuse.record_calls() as calls:
        actual = results_of(layer, x, dout)
    assert (actual["out"].dtype, actual["dx"].dtype, actual["dout_proj.weight"].dtype) == (BF16, F32, F32)
    assert not any(call.copied for call in calls)
    assert_all_within_bound(actual, exact, plain)


@pytest.mark.parametrize("bias", [False, True])
def test_the_output_may_be_changed_in_place(device, bias):
    assert_output_may_change_in_place(make_layer(device, bias=bias), randn(2, 9, FEATURES, device=device))


def test_recomputation_keeps_three_activations_fewer(device):
    def kept_bytes(recompute):
        layer, storages = Mamba(FEATURES, recompute=recompute, device=device), {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer(randn(2, 512, FEATURES, device=device))
        return sum(storage.nbytes() for storage in storages.values())

    activation = 2 * 512 * 2 * FEATURES * 4
    assert kept_bytes(False) - kept_bytes(True) > 2.9 * activation  # the convolution's output, delta and the scan's


def test_repeats_and_checkpointing_give_the_same_bits(device):
    layer, x = make_layer(device, BF16), randn(2, 70, FEATURES, dtype=BF16, device=device).requires_grad_()
    calls = [layer] * 3 + [functools.partial(checkpoint, layer, use_reentrant=False)]
    first, *others = (torch.autograd.grad(call(x).square().sum(), [x, *layer.parameters()]) for call in calls)
    for gradients in others:
        for actual, expected in zip(gradients, first, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("lengths", [[23], [9, 0, 2, 1, 11], [1] * 23], ids=["prefill", "pieces", "tokens"])
@pytest.mark.parametrize("dtype", [F32, BF16])
@torch.no_grad()
def test_any_split_equals_the_whole(backend, dtype, lengths):
    layer = make_layer(backend.device, dtype)
    x = randn(2, 23, FEATURES, dtype=dtype, device=backend.device)
    parameters = layer.state_dict()
    exact = reference(widen(x), {name: widen(value) for name, value in parameters.items()})
    cache, whole_cache = layer.new_cache(2), layer.new_cache(2)
    with seqfuse.record_calls() as calls:
        out = torch.cat([layer(piece, cache) for piece in x.split(lengths, dim=1)], dim=1)
    assert sum(call.op == "selective_state_update" for call in calls) == lengths.count(1)
    assert_within_bound(out, exact, reference(x, parameters))

    layer(x, whole_cache)
    latest_inputs = layer.in_proj(x)[:, -4:, : layer.d_inner].transpose(1, 2)
    tolerance = 100 * torch.finfo(F32).eps if dtype == F32 else 2 * torch.finfo(BF16).eps  # products of other shapes
    for actual, expected in zip(cache, (latest_inputs, whole_cache.ssm_state), strict=True):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def test_gradients_stop_at_the_cache(device):
    layer, x = make_layer(device), randn(2, 12, FEATURES, device=device).requires_grad_()
    (expected,) = torch.autograd.grad(layer(x)[:, 7:11].sum(), x)
    cache = layer.new_cache(2)
    _, middle, _ = (layer(piece, cache) for piece in x.split([7, 4, 1], dim=1))
    (actual,) = torch.autograd.grad(middle.sum(), x)
    torch.testing.assert_close(actual[:, 7:], expected[:, 7:])
    assert not actual[:, :7].any()
    assert not any(state.requires_grad for state in cache)


@torch.no_grad()
def test_steps_use_the_slots_that_they_are_given(device):
    layer, x = make_layer(device), randn(3, 5, FEATURES, device=device)
    cache, slots = layer.new_cache(4), torch.tensor([3, -1, 0], device=device)
    out = torch.stack([layer.step(token, cache, state_indices=slots) for token in x.unbind(1)], dim=1)
    torch.testing.assert_close(out[[0, 2]], layer(x)[[0, 2]])
    assert not any(each.any() for each in (out[1], cache.conv_state[1:3], cache.ssm_state[1:3]))


@torch.no_grad()
def test_a_float32_layer_decodes_under_autocast(device):
    layer, x = make_layer(device), randn(2, 8, FEATURES, device=device)
    cache = layer.new_cache(2)
    with torch.autocast(device, BF16):
        whole, pieces = layer(x), torch.cat([layer(piece, cache) for piece in x.split([5, 1, 2], dim=1)], dim=1)
    assert pieces.dtype == BF16
    assert_within_bound(pieces, widen(layer(x)), whole)


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_replays_a_decode_step():
    layer, x = make_layer("cuda", BF16), randn(6, 2, FEATURES, dtype=BF16, device="cuda")
    cache, eager_cache, token = layer.new_cache(2), layer.new_cache(2), x[0].clone()
    layer.step(token, layer.new_cache(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer.step(token, cache)
    for each in x:
        token.copy_(each)
        graph.replay()
        assert_same_bits(out, layer.step(each, eager_cache))
    assert_same_bits(cache.ssm_state, eager_cache.ssm_state)


def test_parameters_have_the_names_shapes_and_first_values_of_the_original():
    layer = Mamba(40, dtype=BF16)
    assert {name: tuple(value.shape) for name, value in layer.state_dict().items()} == {
        "A_log": (80, 16),
        "D": (80,),
        "in_proj.weight": (160, 40),
        "conv1d.weight": (80, 1, 4),
        "conv1d.bias": (80,),
        "x_proj.weight": (35, 80),
        "dt_proj.weight": (80, 3),
        "dt_proj.bias": (80,),
        "out_proj.weight": (40, 80),
    }
    torch.testing.assert_close(layer.A_log.exp(), torch.arange(1.0, 17).expand(80, 16))
    torch.testing.assert_close(layer.D, torch.ones(80))

    layer = Mamba(512, dt_init="constant", dt_scale=2, dt_init_floor=0.002)
    steps = torch.nn.functional.softplus(layer.dt_proj.bias.detach())
    assert [steps.min(), steps.median(), steps.max()] == pytest.approx([0.002, 0.01, 0.1], rel=0.2)
    assert layer.dt_proj.weight.unique().item() == pytest.approx(2 / math.sqrt(32))


@pytest.mark.parametrize(
    "options", [{"d_state": 257}, {"d_conv": 1}, {"dt_rank": "all"}, {"dt_init": "x"}, {"dt_min": 1}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}: got"):
        Mamba(8, **options)


def test_a_bad_call_is_named_and_leaves_the_cache_alone():
    layer = Mamba(8)
    cache = layer.new_cache(2)
    with pytest.raises(ValueError, match=r"hidden_states: got shape \(2, 8\), expected \(batch, length, d_model=8\)"):
        layer(randn(2, 8))
    with pytest.raises(ValueError, match=r"conv_state: got shape \(2, 16, 4\), expected \(3, 16, 4\)"):
        layer(randn(3, 5, 8), cache)
    with pytest.raises(ValueError, match=r"ssm_state: got dtype torch.float64"):
        layer.step(randn(2, 8), MambaCache(cache.conv_state, cache.ssm_state.double()))
    with pytest.raises(TypeError, match="cache: got dict, expected a MambaCache"):
        layer(randn(2, 5, 8), {})
    assert not any(state.any() for state in cache)


@pytest.mark.parametrize(("ours", "theirs"), [(RMSNorm, torch.nn.RMSNorm), (LayerNorm, torch.nn.LayerNorm)])
@pytest.mark.parametrize("affine", [True, False])
def test_norm_layers_stand_in_for_pytorchs(device, affine, ours, theirs):
    layer, model = (each(24, eps=0.1, elementwise_affine=affine, device=device) for each in (ours, theirs))
    torch.testing.assert_close(layer.state_dict(), model.state_dict())
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    layer.load_state_dict(model.state_dict())
    x, residual, gate = randn(3, 5, 24, device=device)
    expected = model(x + residual) * torch.nn.functional.silu(gate), x + residual
    torch.testing.assert_close(layer(x, residual=residual, gate=gate, return_sum=True), expected)
    with pytest.raises(ValueError, match="got shape"):
        layer(x[:, :8])


def test_a_norm_layer_passes_its_options_on():
    options = {"group_size": 8, "gate_activation": "sigmoid", "gate_first": True}
    x, gate = randn(2, 5, 24)
    assert_same_bits(RMSNorm(24, bias=True, **options)(x, gate=gate), seqfuse.rms_norm(x, gate=gate, **options))
