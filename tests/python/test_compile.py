"""The operators under torch.compile and torch.export."""

import pytest
import torch

import seqfuse
from compile_cases import assert_compiles, opcheck
from helpers import randn


def conv(x, weight, bias, state):
    return seqfuse.causal_conv1d(x.mT, weight, bias, activation="silu", initial_state=state, return_final_state=True)


def conv_update(x, state, weight):
    return seqfuse.causal_conv1d_update(x, state, weight)


def test_conv(device):
    def inputs(length):
        return tuple(randn(*s, device=device).requires_grad_() for s in ((2, length, 8), (8, 4), (8,), (2, 8, 3)))

    assert_compiles(conv, inputs(11), inputs(70))
    assert opcheck(conv, *inputs(5)) == ["causal_conv1d"]


def test_conv_update(device):
    x, state, weight = (randn(*shape, device=device) for shape in ((2, 8), (2, 8, 3), (8, 4)))
    assert_compiles(conv_update, (x, state, weight))
    assert opcheck(conv_update, x, state, weight) == ["causal_conv1d_update"]
    out = torch.compile(conv_update, fullgraph=True, backend="aot_eager")(x, state, weight.requires_grad_())
    with pytest.raises(NotImplementedError, match="causal_conv1d_update has no gradient"):
        out.sum().backward()
