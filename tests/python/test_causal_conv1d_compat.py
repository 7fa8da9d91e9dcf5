"""The causal_conv1d import name."""

import importlib
import inspect

import pytest
import torch

import seqfuse
from conv_cases import make_case, random_ids
from helpers import assert_same_bits, randn


@pytest.fixture
def interface(peers):
    return importlib.import_module("causal_conv1d.causal_conv1d_interface")


@pytest.fixture
def arrays(device):
    inputs, _ = make_case(device, layout="channel_last")
    return inputs["x"], inputs["weight"], inputs["bias"]


def test_signatures_are_the_packages(interface):
    package = importlib.import_module("causal_conv1d")
    signatures = {
        "fn": "x weight bias seq_idx initial_states return_final_states final_states_out activation",
        "update": "x conv_state weight bias activation cache_seqlens conv_state_indices",
    }
    for suffix, names in signatures.items():
        function = getattr(package, f"causal_conv1d_{suffix}")
        assert function is getattr(interface, function.__name__)
        assert list(inspect.signature(function).parameters) == names.split()


def test_activation_in_every_releases_position(interface, arrays):
    expected = seqfuse.causal_conv1d(*arrays, activation="silu")
    assert_same_bits(interface.causal_conv1d_fn(*arrays, activation="swish"), expected)
    assert_same_bits(interface.causal_conv1d_fn(*arrays, None, "silu"), expected)
    assert_same_bits(interface.causal_conv1d_fn(*arrays, "silu"), expected)
    assert_same_bits(interface.causal_conv1d_fn(*arrays), seqfuse.causal_conv1d(*arrays))
    with pytest.raises(NotImplementedError, match="activation: got 'relu'"):
        interface.causal_conv1d_fn(*arrays, activation="relu")


def test_seq_idx_and_dtype_under_autocast(interface, arrays, device):
    ids = random_ids(2, 40, device)
    with torch.autocast(device, dtype=torch.bfloat16):
        out = interface.causal_conv1d_fn(*arrays, ids)
    assert_same_bits(out, seqfuse.causal_conv1d(*arrays, seq_idx=ids))


@pytest.mark.parametrize("name", ["causal_conv1d_fn", "causal_conv1d_ref"])
def test_final_states_out(interface, arrays, device, name):
    function, x = getattr(interface, name), arrays[0]
    cache = randn(2, 3, 12, device=device).mT
    expected = seqfuse.causal_conv1d(*arrays, initial_state=cache)
    out, final_states = function(*arrays, initial_states=cache, return_final_states=True, final_states_out=cache)
    torch.testing.assert_close(out, expected)
    assert final_states is cache
    assert_same_bits(cache, x[:, :, -3:])

    x.requires_grad_()
    function(*arrays, return_final_states=True, final_states_out=cache)[1].sum().backward()
    assert x.grad[0, 0].tolist() == [0] * 37 + [1] * 3
    assert not cache.requires_grad
    with pytest.raises(ValueError, match="final_states_out: got shape"):
        function(*arrays, return_final_states=True, final_states_out=cache[:1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_update_with_a_float32_cache(interface, arrays, device, dtype):
    x, weight, bias = arrays[0][:, :, :2].to(dtype), *arrays[1:]
    cache = randn(3, 12, 5, device=device)
    expected_cache = cache[1:].clone()
    seen, slots = torch.tensor([[4, 7], [1, 2]], dtype=torch.int32, device=device)
    out = interface.causal_conv1d_update(x, cache, weight, bias, "swish", seen, slots)
    torch.testing.assert_close(out, interface.causal_conv1d_update_ref(x, expected_cache, weight, bias, "silu", seen))
    assert_same_bits(cache[1:], expected_cache)


def test_varlen_states(peers, device):
    varlen_states = importlib.import_module("causal_conv1d.causal_conv1d_varlen").causal_conv1d_varlen_states
    x = torch.arange(1.0, 9, device=device)[:, None].expand(8, 2)
    boundaries = torch.tensor([0, 2, 2, 7], dtype=torch.int32, device=device)
    assert varlen_states(x, boundaries, 3)[:, 1].tolist() == [[0, 1, 2], [0, 0, 0], [5, 6, 7]]
    assert varlen_states(x[:0], boundaries[:2] * 0, 3).tolist() == [[[0] * 3] * 2]
