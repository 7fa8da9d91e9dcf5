"""Mamba's names in mamba_ssm: the inner function, the state update, the norms and the layer."""

import functools
import importlib
import inspect

import pytest
import torch
from torch.nn.functional import layer_norm, rms_norm, silu

import seqfuse
from helpers import assert_matches_reference, assert_same_bits, found_in, randn, run_with_gradients, signature_of
from seqfuse.nn import Mamba

pytestmark = pytest.mark.usefixtures("peers")

BF16 = torch.bfloat16
BATCH, CHANNELS, STATE, RANK, FEATURES = 24, 32, 8, 4, 24


find = functools.partial(found_in, "mamba_ssm")


NORM = "x weight bias residual x1 weight1 bias1 eps=1e-06 dropout_p=0.0 rowscale prenorm=False residual_in_fp32=False"
GATED = "x weight bias z eps=1e-06 group_size norm_before_gate=True"
UPDATE = "state x dt A B C D z dt_bias dt_softplus=False state_batch_indices"
INNER = (
    "xz conv1d_weight conv1d_bias x_proj_weight delta_proj_weight out_proj_weight out_proj_bias A B C D delta_bias "
    "B_proj_bias C_proj_bias delta_softplus=True checkpoint_lvl=1 b_rms_weight c_rms_weight dt_rms_weight "
    "b_c_dt_rms_eps=1e-06"
)
SIGNATURES = {
    "mamba_inner_fn": INNER,
    "ops.selective_scan_interface.mamba_inner_ref": INNER,
    "ops.triton.selective_state_update.selective_state_update": UPDATE,
    "ops.triton.selective_state_update.selective_state_update_ref": UPDATE,
    "ops.triton.layernorm_gated.rmsnorm_fn": GATED,
    "ops.triton.layernorm_gated.layernorm_fn": f"{GATED} is_rms_norm=False",
    "ops.triton.layernorm_gated.RMSNorm": "hidden_size eps=1e-05 group_size norm_before_gate=True device dtype",
    "ops.triton.layer_norm.layer_norm_fn": f"{NORM} is_rms_norm=False return_dropout_mask=False",
    "ops.triton.layer_norm.rms_norm_fn": f"{NORM} return_dropout_mask=False",
    "ops.triton.layer_norm.RMSNorm": "hidden_size eps=1e-05 dropout_p=0.0 device dtype",
    "Mamba": "d_model d_state=16 d_conv=4 expand=2 dt_rank=auto dt_min=0.001 dt_max=0.1 dt_init=random dt_scale=1.0 "
    "dt_init_floor=0.0001 conv_bias=True bias=False use_fast_path=True layer_idx device dtype",
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures(path):
    parameters = inspect.signature(find(path)).parameters.values()
    assert all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)
    assert signature_of(find(path)) == SIGNATURES[path]


def test_the_state_update_and_its_twin_take_the_headed_form(device):
    state, (x, z), (B, C) = randn(5, 4, 8, 16), randn(2, 3, 4, 8), randn(2, 3, 2, 16)
    dt, (D, bias) = randn(3, 4, 1), randn(2, 4, 1)
    arguments = [each.to(device) for each in (x, dt, -torch.rand(4, 1, 1).to(BF16), B, C, D, z, bias)]
    for index, shape in {1: x.shape, 2: state.shape[1:], 5: x.shape[1:], 7: x.shape[1:]}.items():
        arguments[index] = arguments[index].expand(shape)
    results = []
    for name in ("selective_state_update", "selective_state_update_ref"):
        own = state.to(device, copy=True)
        update = find(f"ops.triton.selective_state_update.{name}")
        results.append((update(own, *arguments, True, torch.tensor([4, -1, 1], device=device)), own))
    torch.testing.assert_close(*results)
    assert not torch.equal(results[0][1].cpu(), state)


def test_gated_norms(device):
    (x, z), (weight, bias) = randn(2, 5, 24, device=device), randn(2, 24, device=device)
    gated = importlib.import_module("mamba_ssm.ops.triton.layernorm_gated")
    close = torch.testing.assert_close
    close(gated.layernorm_fn(x, weight, bias, z), layer_norm(x, (24,), weight, bias, 1e-6) * silu(z))
    close(gated.rmsnorm_fn(x, weight, None, z.half()), rms_norm(x, (24,), weight, 1e-6) * silu(z.half().float()))
    layer = gated.RMSNorm(24, 0.1, group_size=8, norm_before_gate=False, device=device)
    assert list(layer.state_dict()) == ["weight"]
    close(layer(x, z), rms_norm((x * silu(z)).view(5, 3, 8), (8,), eps=0.1).view(5, 24))


def test_residual_norms(device):
    (x, residual), (weight, bias) = randn(2, 5, 24, device=device), randn(2, 24, device=device)
    norms = importlib.import_module("mamba_ssm.ops.triton.layer_norm")
    close = torch.testing.assert_close
    close(norms.layer_norm_fn(x, weight, bias, residual), layer_norm(x + residual, (24,), weight, bias, 1e-6))
    expected = rms_norm(x + residual, (24,), weight, 1e-6), x + residual
    close(norms.rms_norm_fn(x, weight, None, residual, prenorm=True), expected)
    out, total = norms.RMSNorm(24, device=device)(x.to(BF16), prenorm=True, residual_in_fp32=True)
    close((out, total), (rms_norm(total, (24,), eps=1e-5).to(BF16), x.to(BF16).float()))


@pytest.mark.parametrize("name", ["x1", "weight1", "bias1", "rowscale", "dropout_p", "return_dropout_mask"])
def test_a_norm_option_that_is_not_built_raises(name):
    value = {"dropout_p": 0.1, "return_dropout_mask": True}.get(name, randn(4))
    with pytest.raises(NotImplementedError, match=f"{name}: got"):
        find("ops.triton.layer_norm.rms_norm_fn")(randn(4, 4), None, None, **{name: value})


def test_a_norm_layer_with_dropout_raises():
    with pytest.raises(NotImplementedError, match="dropout_p: got 0.1"):
        find("ops.triton.layer_norm.RMSNorm")(4, dropout_p=0.1)


def inner_inputs(device, form, dtype=BF16, length=21):
    """The bound compares largest errors, which is a matter of luck if a few tokens or channels make them. So there are
    many tokens, the channels are of one scale, and every device gets the same values."""

    def new(*shape, dtype=dtype):
        return randn(*shape, dtype=dtype).to(device)

    A = -(0.5 + torch.rand(CHANNELS, STATE)).to(device)
    size = 2 * STATE if form == "complex" else STATE
    extras = {
        "biases": {"B_proj_bias": new(size), "C_proj_bias": new(size), "out_proj_bias": new(FEATURES).float()},
        "norms": {f"{name}_rms_weight": 1 + new(CHANNELS if name == "dt" else size) / 8 for name in ("b", "c", "dt")},
        "constant B": {"B": new(CHANNELS, STATE).float()},
        "given B and C": {"B": new(BATCH, STATE, length), "C": new(BATCH, STATE, length)},
        "complex": {"A": torch.complex(A, new(CHANNELS, STATE).float())},
        "bare": {"conv1d_bias": None, "D": None, "delta_bias": None},
    }.get(form, {})
    return {
        "xz": new(BATCH, 2 * CHANNELS, length),
        "conv1d_weight": new(CHANNELS, 1, 3).sign() / 3,
        "conv1d_bias": new(CHANNELS) / 8,
        "x_proj_weight": new(RANK + size * sum(each not in extras for each in "BC"), CHANNELS) / 4,
        "delta_proj_weight": new(CHANNELS, RANK).sign() / 3,
        "out_proj_weight": new(FEATURES, CHANNELS) / 4,
        "out_proj_bias": None,
        "A": A,
        "D": new(CHANNELS).float(),
        "delta_bias": new(CHANNELS).float() / 4 - 1,
    } | extras


@pytest.mark.usefixtures("poison")
@pytest.mark.parametrize("checkpoint_lvl", [0, 1])
@pytest.mark.parametrize("form", ["usual", "biases", "norms", "constant B", "given B and C", "complex", "bare"])
def test_the_inner_function_matches_its_twin_in_float64(device, form, checkpoint_lvl):
    inputs = inner_inputs(device, form) | {"checkpoint_lvl": checkpoint_lvl}
    upstream = {"out": randn(BATCH, 21, FEATURES, dtype=BF16).to(device)}
    assert_matches_reference(
        find("mamba_inner_fn"), find("ops.selective_scan_interface.mamba_inner_ref"), inputs, upstream
    )


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2)], ids=["channel-last", "channels outermost"])
def test_the_inner_function_takes_any_layout(device, order):
    inputs, upstream = inner_inputs(device, "norms", torch.float32), {"out": randn(BATCH, 21, FEATURES, device=device)}
    expected = run_with_gradients(find("mamba_inner_fn"), inputs, upstream)
    inputs["xz"] = inputs["xz"].permute(order).contiguous().permute(order)
    for name, value in run_with_gradients(find("mamba_inner_fn"), inputs, upstream).items():
        assert (value - expected[name]).abs().max() < 1e-5 * expected[name].abs().max(), name  # sums in another order


@pytest.mark.parametrize(
    ("form", "name", "value"),
    [
        ("usual", "xz", torch.zeros(2, CHANNELS, 5)),
        ("usual", "conv1d_weight", torch.zeros(CHANNELS, 3)),
        ("usual", "x_proj_weight", torch.zeros(RANK + STATE, CHANNELS)),
        ("usual", "dt_rms_weight", torch.zeros(RANK)),
        ("usual", "checkpoint_lvl", 2),
        ("constant B", "B_proj_bias", torch.zeros(STATE)),
    ],
)
def test_the_inner_function_names_a_bad_argument(form, name, value):
    with pytest.raises(ValueError, match=f"{name}: got"):
        find("mamba_inner_fn")(**inner_inputs("cpu", form) | {name: value})


@pytest.mark.parametrize("with_autograd", [False, True])
def test_the_layer_decodes_through_inference_params(device, with_autograd):
    layer = find("modules.mamba_simple.Mamba")(16, layer_idx=3, device=device)
    native = Mamba(16, device=device)
    native.load_state_dict(layer.state_dict())
    x = randn(2, 12, 16, device=device)
    assert_same_bits(layer(x), native(x))

    params = find("utils.generation.InferenceParams")(max_seqlen=12, max_batch_size=2)
    for _ in range(2):  # the second prefill finds a used cache
        params.reset(12, 2)
        outs = []
        for piece in x[:, :11].split([6, 1, 4], dim=1):
            with torch.set_grad_enabled(with_autograd):
                outs.append(layer(piece, params))
            params.seqlen_offset += piece.shape[1]
        states = params.key_value_memory_dict[3]
        out, *returned = layer.step(x[:, 11:], *states)
        assert all(each is state for each, state in zip(returned, states, strict=True))
        torch.testing.assert_close(torch.cat([*outs, out], dim=1), native(x))


def test_the_layer_allocates_caches_and_refuses_what_it_cannot_do():
    layer, x = find("Mamba")(8, layer_idx=0), randn(2, 3, 8)
    states = layer.allocate_inference_cache(2, 100, dtype=BF16)
    assert [(state.shape, state.dtype) for state in states] == [((2, 16, 4), BF16), ((2, 16, 16), BF16)]
    params = find("utils.generation.InferenceParams")
    with pytest.raises(ValueError, match="hidden_states: got 3 tokens, expected 1"):
        layer.step(x, *states)
    with pytest.raises(NotImplementedError, match="batch_size_offset: got 2"):
        layer(x, params(9, 4, batch_size_offset=2))
    with pytest.raises(ValueError, match="layer_idx: got None"):
        find("Mamba")(8)(x, params(9, 2))


@pytest.mark.parametrize("use_fast_path", [True, False])
def test_only_the_fast_path_recomputes(use_fast_path):
    with seqfuse.record_calls() as calls:
        find("Mamba")(8, use_fast_path=use_fast_path)(randn(2, 3, 8)).sum().backward()
    assert sum(call.op == "causal_conv1d_forward" for call in calls) == 1 + use_fast_path
