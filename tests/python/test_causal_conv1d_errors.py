"""Bad input to the causal convolution gets an error that names the argument, and changes nothing."""

import re

import pytest
import torch

import seqfuse
from helpers import on_device
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops.causal_conv1d import SILU, causal_conv1d_backward

ones = torch.ones


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


IDS = ints([0] * 8)
FORWARD = [
    ({"x": ones(6, 8)}, ValueError, "x: got shape (6, 8), expected (batch, channels, length)"),
    ({"x": ones(1, 6, 8).double()}, ValueError, "x: got dtype float64, expected float32, float16 or bfloat16"),
    ({"weight": ones(6, 1, 4)}, ValueError, "weight: got shape (6, 1, 4), expected (channels=6, width)"),
    ({"weight": None}, ValueError, "weight: got nothing, expected a tensor"),
    ({"weight": ones(6, 0)}, NotImplementedError, "weight: got width 0, expected 2 to 8"),
    ({"weight": ones(6, 1)}, NotImplementedError, "weight: got width 1, expected 2 to 8"),
    ({"weight": ones(6, 9)}, NotImplementedError, "weight: got width 9, expected 2 to 8"),
    ({"bias": ones(5)}, ValueError, "bias: got shape (5), expected (channels=6)"),
    ({"bias": [0.0] * 6}, TypeError, "bias: got list"),
    ({"activation": "relu"}, ValueError, "activation: got 'relu', expected None or \"silu\""),
    ({"initial_state": ones(1, 6, 4)}, ValueError, "initial_state: got shape (1, 6, 4), expected (batch=1, channels=6"),
    ({"initial_state": ones(1, 6, 3).half()}, ValueError, "initial_state: got dtype float16, expected float32 like x"),
    ({"seq_idx": IDS.long()}, ValueError, "seq_idx: got dtype int64, expected int32"),
    ({"seq_idx": IDS[0]}, ValueError, "seq_idx: got shape (8), expected (batch=1, length=8)"),
    ({"seq_idx": IDS}, ValueError, "seq_idx: got it with final_state, expected cu_seqlens"),
    ({"seq_idx": IDS, "initial_state": ones(1, 6, 3)}, ValueError, "seq_idx: got it with initial_state"),
    ({"seq_idx": IDS, "cu_seqlens": ints(0, 8)}, ValueError, "seq_idx: got it with cu_seqlens"),
    ({"x": ones(2, 6, 8), "cu_seqlens": ints(0, 8, 16)}, ValueError, "x: got batch 2, expected 1 when"),
    ({"cu_seqlens": ints()}, ValueError, "cu_seqlens: got no entries"),
    ({"cu_seqlens": ints([0, 8])}, ValueError, "cu_seqlens: got shape (1, 2), expected (sequences + 1)"),
    ({"cu_seqlens": ints(1, 8)}, ValueError, "cu_seqlens: got 1 at position 0, expected 0"),
    ({"cu_seqlens": ints(0, 5, 4)}, ValueError, "cu_seqlens: got 4 after 5 at position 2"),
    ({"cu_seqlens": ints(0, 9)}, ValueError, "cu_seqlens: got 9 at the end, expected at most the 8 tokens given"),
]
UPDATE = [
    ({"x": ones(6)}, "x: got shape (6), expected (batch, channels) or (batch, channels, length)"),
    ({"x": ones(3, 6)}, "state: got shape (2, 6, 4), expected (batch=3, channels=6, columns)"),
    ({"x": ones(2, 6).half()}, "state: got dtype float32, expected float16 like x"),
    ({"weight": ones(6, 6)}, "state: got 4 columns, expected at least width - 1 = 5"),
    ({"state_indices": ints(0)}, "state_indices: got shape (1), expected (batch=2)"),
    ({"state_indices": ones(2)}, "state_indices: got dtype float32, expected int32 or int64"),
    ({"state_indices": ints(0, 2)}, "state_indices: got slot 2, expected one under 2"),
    ({"state_indices": ints(1, 1)}, "state_indices: got slot 1 twice"),
    ({"cache_seqlens": ints(0, -1)}, "cache_seqlens: got -1 at position 1, expected 0 to"),
]


@pytest.fixture(autouse=True)
def _check_indices_on_the_gpu_too(device):
    with seqfuse.override_settings(check="1" if device == "cuda" else "0"):
        yield


@pytest.mark.parametrize(("change", "error", "message"), FORWARD, ids=[case[2] for case in FORWARD])
def test_forward(device, change, error, message):
    arguments = on_device({"x": ones(1, 6, 8), "weight": ones(6, 4)} | change, device)
    with pytest.raises(error, match=re.escape(message)):
        seqfuse.causal_conv1d(**arguments, return_final_state=True)


@pytest.mark.parametrize(("change", "message"), UPDATE, ids=[case[1] for case in UPDATE])
def test_update(device, change, message):
    arguments = on_device({"x": ones(2, 6), "state": torch.zeros(2, 6, 4), "weight": ones(6, 4)} | change, device)
    with pytest.raises(ValueError, match=re.escape(message)):
        seqfuse.causal_conv1d_update(**arguments)
    assert not arguments["state"].any()


def test_strided_indices_are_checked_by_their_own_values(device):
    x, weight = ones(1, 6, 8, device=device), ones(6, 4, device=device)
    boundaries = ints(0, 99, 3, -1, 8, 7).to(device)
    assert seqfuse.causal_conv1d(x, weight, cu_seqlens=boundaries[::2])[0, 0].tolist() == [1, 2, 3, 1, 2, 3, 4, 4]
    with pytest.raises(ValueError, match="got -1 after 0 at position 1"):
        seqfuse.causal_conv1d(x, weight, cu_seqlens=boundaries[::3])


def test_overlapping_outputs(device):
    x, weight, dout = ones(2, 6, 8, device=device), ones(6, 4, device=device), ones(2, 6, 8, device=device)
    with pytest.raises(ValueError, match="state: got strides .* expected an output whose elements do not overlap"):
        seqfuse.causal_conv1d_update(x, ones(6, 4, device=device).expand(2, 6, 4), weight)
    with pytest.raises(ValueError, match="dx: got the memory of dout"):
        causal_conv1d_backward(FRAMEWORK, (x, weight, None, None, None, None), SILU, dout, dx=dout)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_mixed_devices(device):
    with pytest.raises(ValueError, match="weight: got device cpu, expected cuda:0 like x"):
        seqfuse.causal_conv1d(ones(1, 6, 8, device=device), ones(6, 4))
