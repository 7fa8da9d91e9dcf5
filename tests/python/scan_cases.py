"""Inputs and checks that the selective scan's tests share."""

import itertools

import torch

import seqfuse
from helpers import assert_within_bound, changed, on_device, randn, run_reference, run_with_gradients, widen
from seqfuse.reference.selective_scan import selective_scan as reference

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
OPTIONAL = ("D", "z", "delta_bias", "delta_softplus", "initial_state")
BY_TOKEN = ("u", "delta", "z", "B", "C")

# In a small case one or two values decide the largest float32 error, so it scatters: a second PyTorch loop, with its
# products in another order, misses the bound that the reference sets in 1.5% of results, by up to 3 epsilons of the
# largest value. Small cases allow for that. test_error_bound has enough values not to, and allows nothing.
SCATTER = 8 * torch.finfo(torch.float32).eps


def scan_inputs(
    device,
    batch=2,
    channels=20,
    length=70,
    state=16,
    *,
    dtype=torch.float32,
    B="varying",
    C="varying",
    is_complex=False,
    lengths=None,
    without=(),
    reverse=False,
):
    """Keyword arguments for a scan with every option but those named in `without`. Its states remember from one token
    to some hundreds. B and C are "constant", "varying" or a number of groups; `lengths` packs sequences."""
    weight = torch.complex64 if is_complex else torch.float32
    batch, sequences = (batch, batch) if lengths is None else (1, len(lengths))

    def coupling(form):
        if form == "constant":
            return randn(channels, state, dtype=weight)
        groups = () if form == "varying" else (form,)
        return randn(batch, *groups, state, length * (1 + is_complex), dtype=dtype)

    u, delta, z = (randn(batch, channels, length, dtype=dtype) for _ in range(3))
    A, bias = -4 * torch.rand(channels, state) - 0.05, randn(channels) - 2
    if "delta_softplus" in without:
        delta, bias = 0.2 * delta.abs(), 0.1 * torch.rand(channels)
    inputs = {
        "u": u,
        "delta": delta,
        "A": torch.complex(A, 3 * randn(channels, state)) if is_complex else A,
        "B": coupling(B),
        "C": coupling(C),
        "D": randn(channels),
        "z": z,
        "delta_bias": bias,
        "delta_softplus": True,
        "initial_state": randn(sequences, channels, state, dtype=weight),
        "return_final_state": True,
        "reverse": reverse,
    }
    if lengths is not None:
        inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return on_device({name: each for name, each in inputs.items() if name not in without}, device)


def upstream_for(inputs):
    """Random gradients of the outputs."""
    u, A = inputs["u"], inputs["A"]
    upstream = {"out": randn(*u.shape, dtype=u.dtype).to(u.device)}
    if inputs.get("return_final_state"):
        sequences = len(inputs["cu_seqlens"]) - 1 if "cu_seqlens" in inputs else len(u)
        upstream["final_state"] = randn(sequences, *A.shape, dtype=A.dtype).to(u.device)
    return upstream


def check(inputs, upstream=None, function=seqfuse.selective_scan, oracle=reference):
    """Holds the outputs and every gradient to the error bound, and returns them."""
    upstream = upstream or upstream_for(inputs)
    actual = run_with_gradients(function, inputs, upstream)
    plain = run_reference(oracle, inputs, upstream)
    exact = run_reference(oracle, changed(inputs, widen), upstream)
    for name, value in actual.items():
        size = exact[name].abs().max().item() if value.numel() else 0
        assert_within_bound(value, exact[name], plain[name], name, floor=SCATTER * size)
    return actual
