"""Inputs and checks that the causal convolution's tests share."""

import itertools

import torch

import seqfuse
from helpers import assert_matches_reference, randn
from layouts import channel_last
from seqfuse.reference.causal_conv1d import causal_conv1d as reference

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["channel_first", "channel_last"]


def in_layout(tensor, layout):
    return channel_last(tensor) if layout == "channel_last" else tensor.contiguous()


def make_case(
    device,
    batch=2,
    channels=12,
    length=40,
    *,
    width=4,
    dtype=torch.float32,
    layout="channel_first",
    states=True,
    lengths=None,
    **overrides,
):
    """Returns (inputs, upstream gradients). `lengths` packs sequences into the first tokens of a batch of 1."""
    batch, sequences = (batch, batch) if lengths is None else (1, len(lengths))

    def draw(*shape):
        return randn(*shape, dtype=dtype, device=device)

    inputs = {
        "x": in_layout(draw(batch, channels, length), layout),
        "weight": draw(channels, width),
        "bias": draw(channels),
        "activation": "silu",
    }
    upstream = {"out": in_layout(draw(batch, channels, length), layout)}
    if lengths is not None:
        inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    if states:
        inputs |= {"initial_state": draw(sequences, channels, width - 1), "return_final_state": True}
        upstream["final_state"] = draw(sequences, channels, width - 1)
    return inputs | overrides, upstream


def random_ids(batch, length, device):
    """Runs of a few tokens. Ids come back after others, and -1 is among them."""
    ids = torch.randint(-1, 3, (batch, length))
    return ids.gather(1, (torch.rand(batch, length) < 0.3).cumsum(1).clamp(max=length - 1)).to(device, torch.int32)


def check(inputs, upstream):
    """Holds the outputs and every gradient to the error bound, and returns them."""
    return assert_matches_reference(seqfuse.causal_conv1d, reference, inputs, upstream)
