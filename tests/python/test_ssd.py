"""SSD against its recurrence in float64."""

import math

import pytest
import torch

from helpers import randn
from matrix_scan_cases import BF16, F16, F32, SSD, assert_accurate

pytestmark = pytest.mark.usefixtures("poison")

inputs_for, check = SSD.inputs, SSD.check

OPTIONAL = ("D", "z", "dt_bias", "dt_softplus", "initial_state", "return_final_state")


def test_two_tokens_by_hand():
    """Pins the reference too. h is 1 * 3 * 2, then a quarter of that plus 2 * 5 * 1."""
    x, B, C = (torch.tensor(each).view(1, 2, 1, 1) for each in ([3.0, 5], [2.0, 1], [1.0, 2]))
    dt, A, D = torch.tensor([[[1.0], [2]]]), torch.tensor([math.log(0.5)]), torch.tensor([10.0])
    for function in (SSD.function, SSD.reference):
        out, state = function(x, dt, A, B, C, D=D, return_final_state=True)
        assert out.flatten().tolist() == pytest.approx([36, 73])
        assert state.item() == pytest.approx(11.5)


@pytest.mark.parametrize("without", [OPTIONAL, *((name,) for name in OPTIONAL), ("z", "initial_state")], ids="-".join)
def test_options_left_out(backend, without):
    check(inputs_for(backend.device, length=150, without=without))


@pytest.mark.parametrize("without", [(), ("z",)], ids=["gated", "plain"])
def test_skip_for_each_channel(backend, without):
    inputs = inputs_for(backend.device, without=without)
    check(inputs | {"D": randn(*inputs["x"].shape[2:], device=backend.device)})


@pytest.mark.parametrize("limit", [(0.1, 0.5), (0.3, math.inf), (-math.inf, 0.3), (0.25, 0.25)], ids=str)
def test_step_limits(backend, limit):
    check(inputs_for(backend.device) | {"dt_limit": limit})


@pytest.mark.parametrize("limit", [None, (0.0, math.inf)], ids=str)
def test_negative_steps(device, limit):
    inputs = inputs_for(device, without=("dt_softplus",)) | {"dt_limit": limit}
    inputs["dt"].sub_(0.2)
    check(inputs)


@pytest.mark.parametrize("dtypes", [(F32, BF16, BF16, BF16), (F16, F32, F16, F32)], ids=str)
def test_weights_of_any_dtype(device, dtypes):
    inputs = inputs_for(device)
    cast = {name: inputs[name].to(dtype) for name, dtype in zip(("dt", "A", "D", "dt_bias"), dtypes, strict=True)}
    results = check(inputs | cast)
    assert [results[f"d{name}"].dtype for name in cast] == list(dtypes)


def ids_for(device, *rows):
    """Each row lists its runs' lengths. Ids come back, and may be negative: only their changes count."""
    runs = [torch.tensor([7, -1, 3])[torch.arange(len(row)) % 3].repeat_interleave(torch.tensor(row)) for row in rows]
    return torch.stack(runs).to(device, torch.int32)


@pytest.mark.sanitize
def test_seq_idx(backend):
    seq_idx = ids_for(backend.device, [1, 62, 1, 1, 63, 22], [64, 85, 1], [150], [1] * 150)
    check(inputs_for(backend.device, batch=4, length=150) | {"seq_idx": seq_idx})


def test_seq_idx_within_packed_sequences(backend):
    """The id changes at the second sequence's first token, which still starts from its initial state."""
    inputs = inputs_for(backend.device, length=150, lengths=[40, 0, 100, 10])
    check(inputs | {"seq_idx": ids_for(backend.device, [40, 30, 80])})


def test_seq_idx_in_a_long_sequence_with_few_heads(device):
    inputs = inputs_for(device, batch=1, length=1100, heads=2, groups=1)
    inputs["A"].mul_(0.01)
    check(inputs | {"seq_idx": ids_for(device, [300, 724, 76])})


def test_seq_idx_equals_packing(device):
    inputs = inputs_for(device, length=150, lengths=[70, 1, 79], without=("initial_state", "return_final_state"))
    upstream = SSD.upstream(inputs)
    by_ids = inputs | {"cu_seqlens": None, "seq_idx": ids_for(device, [70, 1, 79])}
    assert_accurate(SSD.run(by_ids, upstream), SSD.exact(inputs, upstream))


@pytest.mark.parametrize("length", [197, 257])
def test_strong_decay_in_a_partial_chunk(backend, length):
    """Where exp of an unmasked difference has made other kernels' gradients NaN."""
    inputs = inputs_for(backend.device, batch=1, length=length, heads=8, groups=1, sizes=(64, 64), without=OPTIONAL[:4])
    inputs["A"].fill_(-16)
    inputs["dt"].fill_(1)
    check(inputs)


EXTREMES = {
    "no_decay": lambda x: x["A"].zero_(),
    "total_decay": lambda x: x["A"].fill_(-1e9),
    "some_total_decay": lambda x: x["dt"][:, 5::23].fill_(3000),
    "growth": lambda x: x["A"].mul_(-0.02),
    "no_step": lambda x: x["dt"].fill_(-1e4),
    "tiny_step": lambda x: x["dt"].sub_(12),
    "large_step": lambda x: x["dt"].mul_(20),
    "saturated_gate": lambda x: x["z"].mul_(200),
    "huge_values": lambda x: (x["x"].mul_(1e6), x["initial_state"].mul_(1e6)),
    "identical_couplings": lambda x: (x["B"].copy_(x["B"][:, :1].clone()), x["C"].copy_(x["B"])),
}


@pytest.mark.parametrize("extreme", EXTREMES)
def test_extreme_values(backend, extreme):
    inputs = inputs_for(backend.device, length=140)
    EXTREMES[extreme](inputs)
    check(inputs)
