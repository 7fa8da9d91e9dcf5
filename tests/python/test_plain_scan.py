"""The GPU's token-by-token kernels for the delta rule and SSD. test_matrix_scan.py also reaches them, in float32."""

import pytest
import torch

import seqfuse
from helpers import assert_same_bits, changed
from layouts import VIEWS, surrounded_by_nan, with_huge_stride
from matrix_scan_cases import BF16, DELTA_RULE, F16, F32, SSD, UNFUSED, both_scans

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poison")]


def inputs_for(scan, **shape):
    return scan.inputs("cuda", **{"dtype": F32, "sizes": (24, 40)} | shape)


@both_scans
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [(F32, (128, 128)), (F32, (256, 512)), (F32, (33, 5)), (BF16, (20, 64)), (F16, (64, 21))],
    ids=str,
)
def test_packed_with_spare_tokens(scan, dtype, sizes):
    inputs = inputs_for(scan, dtype=dtype, sizes=sizes, length=140, lengths=[65, 0, 1, 64, 2], heads=2, groups=1)
    upstream = scan.upstream(inputs)
    for tensor in (*(inputs[name] for name in scan.by_token), upstream["out"]):
        tensor[:, 132:] = torch.nan
    with seqfuse.record_calls() as calls:
        first = scan.check(inputs, upstream)
    assert all(call.kernel.startswith("sf_plain_scan_") for call in calls)
    for name, value in scan.run(inputs, upstream).items():
        assert_same_bits(value, first[name], name)


@both_scans
@pytest.mark.parametrize(
    "shape",
    [
        {"length": 0},
        {"batch": 0},
        {"lengths": []},
        {"batch": 65537, "length": 2, "heads": 1, "groups": 1, "sizes": (3, 2)},
    ],
    ids=str,
)
def test_nothing_or_very_many(scan, shape):
    scan.check(inputs_for(scan, **shape))


@both_scans
@pytest.mark.parametrize(
    "view", [VIEWS["axes_reversed"], lambda each: surrounded_by_nan(each, 3)], ids=["reversed", "odd"]
)
def test_strides(scan, view):
    inputs = inputs_for(scan)
    scan.check(changed(inputs, view), changed(scan.upstream(inputs), view))


@both_scans
@pytest.mark.large
def test_offsets_past_32_bits(scan):
    scan.check(changed(inputs_for(scan), lambda each: with_huge_stride(each, 0, 2**31 + 64), scan.by_token[:1]))


@both_scans
def test_split_equals_whole(scan):
    scan.check(inputs_for(scan, length=150), function=scan.in_pieces([0, 33, 149]))


@both_scans
@pytest.mark.parametrize("factor", [1e-4, 30])
def test_weak_and_strong_decay(scan, factor):
    inputs = inputs_for(scan, batch=1, length=600, sizes=(16, 16))
    scan.check(
        inputs | ({"A": inputs["A"] * factor} if scan is SSD else {"A_log": (inputs["A_log"].exp() * factor).log()})
    )


@pytest.mark.parametrize("g", [0, -1e9, -torch.inf])
def test_delta_rule_unfused_with_values_first(g):
    inputs = inputs_for(DELTA_RULE, without=UNFUSED)
    inputs["g"][:, ::7] = g
    DELTA_RULE.check(inputs | {"initial_state": inputs["initial_state"].mT.contiguous(), "state_v_first": True})


def test_ssd_with_ids_limits_and_a_skip_for_each_value():
    inputs = inputs_for(SSD, length=150, lengths=[70, 80], without=("z",))
    ids = (torch.arange(150, device="cuda")[None] // 32 + (torch.arange(150, device="cuda") >= 70)).int()
    SSD.check(inputs | {"seq_idx": ids, "dt_limit": (0.1, 0.6), "D": torch.randn(4, 40, device="cuda")})
