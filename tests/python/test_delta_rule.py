"""The chunked gated delta rule against its recurrence in float64: its options, and the whole of its stable range."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import normalize

from helpers import assert_same_bits, changed
from matrix_scan_cases import BF16, DELTA_RULE, F16, F32, UNFUSED, misses

pytestmark = pytest.mark.usefixtures("poison")

inputs_for, check = DELTA_RULE.inputs, DELTA_RULE.check


def test_two_tokens_by_hand():
    """Pins the reference too. The second token halves the state, then moves what its key recalls halfway to 8."""
    one_hot = torch.tensor([1.0, 0]).expand(1, 2, 1, 2)
    v, g, beta = torch.tensor([4.0, 8]), torch.tensor([-1, math.log(0.5)]), torch.tensor([1, 0.5])
    for function in (DELTA_RULE.function, DELTA_RULE.reference):
        out, state = function(
            one_hot, one_hot, v.view(1, 2, 1, 1), g.view(1, 2, 1), beta.view(1, 2, 1), scale=3, return_final_state=True
        )
        assert out.flatten().tolist() == pytest.approx([12, 15])
        assert state.flatten().tolist() == pytest.approx([5, 0])


@pytest.mark.parametrize(
    "without",
    [
        UNFUSED,
        ("A_log", "beta_activation", "initial_state", "return_final_state"),
        ("normalize_qk", "dt_bias"),
        ("g", "A_log"),
        ("beta", "beta_activation"),
        ("initial_state",),
        ("return_final_state",),
    ],
    ids="-".join,
)
def test_options_left_out(backend, without):
    check(inputs_for(backend.device, length=150, without=without))


@pytest.mark.parametrize("option", [{"scale": -0.7}, {"scale": 0.0}, {"beta_activation": "double_sigmoid"}], ids=str)
def test_options(backend, option):
    check(inputs_for(backend.device, length=150) | option)


@pytest.mark.parametrize("sizes", [(64, 128), (128, 128), (24, 40)], ids=str)
def test_state_with_values_first(device, sizes):
    inputs = inputs_for(device, batch=1, sizes=sizes) | {"state_v_first": True}
    results = check(changed(inputs, lambda state: state.mT.contiguous(), ["initial_state"]))
    assert results["final_state"].shape[2:] == sizes[::-1]
    assert results["final_state"].is_contiguous()


@pytest.mark.parametrize("dtypes", [(F32, F32, BF16, BF16), (F16, F32, F16, F32), (F32, BF16, F32, F16)], ids=str)
def test_gates_of_any_dtype(device, dtypes):
    inputs = inputs_for(device)
    cast = {name: inputs[name].to(dtype) for name, dtype in zip(("g", "beta", "A_log", "dt_bias"), dtypes, strict=True)}
    results = check(inputs | cast)
    assert [results[f"d{name}"].dtype for name in cast] == list(dtypes)


@pytest.mark.parametrize("length", [64, 128, 256])
@pytest.mark.parametrize("gated", [False, True])
def test_whole_chunks(backend, gated, length):
    """Where other kernels' dk and dbeta have been off by half."""
    without = (*UNFUSED, "initial_state") + ("g",) * (not gated)
    check(inputs_for(backend.device, batch=1, length=length, groups=4, sizes=(64, 64), without=without))


def _alternating(length):
    return (-1.0) ** torch.arange(length)[:, None]


# Each makes (length, size) keys out of random ones. Random keys are nearly orthogonal, which hides a poor inverse.
KEYS = {
    "random": lambda k: k,
    "identical": lambda k: k[:1].expand_as(k),
    "opposite": lambda k: k[:1] * _alternating(len(k)),
    "clustered": lambda k: k[:1] + 0.1 * k,
    "three": lambda k: k[torch.arange(len(k)) % 3],
    "runs": lambda k: k[torch.arange(len(k)) // 24],
    "drifting": lambda k: k.cumsum(0),
    "positive": lambda k: k.abs(),
    "one_hot": lambda k: torch.eye(k.shape[1])[torch.arange(len(k)) % 20],
}
BETAS = {
    "0": torch.zeros,
    "small": lambda length: 0.02 * torch.rand(length),
    "to_2": lambda length: 2 * torch.rand(length),
    "1": torch.ones,
    "2": lambda length: torch.full((length,), 2.0),
}
DECAYS = {
    "none": torch.zeros,
    "weak": lambda length: -0.02 * torch.rand(length),
    "strong": lambda length: -6 * torch.rand(length),
    "bursts": lambda length: -30.0 * (torch.arange(length) % 37 == 20),
}


@pytest.mark.parametrize(
    ("keys", "dtype"), [*((keys, BF16) for keys in KEYS), ("identical", F16), ("clustered", F16), ("identical", F32)]
)
def test_stable_range(device, keys, dtype):
    """Each batch item has a kind of decay and each head a kind of beta, and each pair is held to the bounds alone."""
    length, size = 150, 64 if device == "cuda" else 32
    shape = {"batch": len(DECAYS), "length": length, "heads": len(BETAS), "groups": len(BETAS), "sizes": (size, size)}
    inputs = inputs_for(device, **shape, dtype=dtype, without=("A_log", "beta_activation"))
    for (item, decay), (head, beta) in itertools.product(enumerate(DECAYS.values()), enumerate(BETAS.values())):
        inputs["k"][item, :, head] = KEYS[keys](torch.randn(length, size))
        inputs["g"][item, :, head] = decay(length)
        inputs["beta"][item, :, head] = beta(length)
    upstream = DELTA_RULE.upstream(inputs)
    actual = changed(DELTA_RULE.run(inputs, upstream), torch.Tensor.cpu)
    exact = changed(DELTA_RULE.exact(inputs, upstream), torch.Tensor.cpu)

    def pair(results, item, head):
        return {name: each[item, head] if "state" in name else each[item, :, head] for name, each in results.items()}

    found = [
        f"decay {decay}, beta {beta}: {'; '.join(missed)}"
        for (item, decay), (head, beta) in itertools.product(enumerate(DECAYS), enumerate(BETAS))
        if (missed := misses(pair(actual, item, head), pair(exact, item, head), dtype))
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_chunk_of_identical_unit_keys(backend, dtype, beta):
    """The keys' norm is exactly 1 as they are given."""
    without = (*UNFUSED, "g", "initial_state")
    inputs = inputs_for(backend.device, batch=1, length=64, sizes=(64, 64), dtype=dtype, without=without)
    inputs["k"][:] = inputs["k"][:, :1].sign() / 8
    inputs["beta"].fill_(beta)
    check(inputs)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("sizes", [(40, 72), (128, 128), (256, 72)], ids=str)
def test_alike_keys_in_some_chunks(sizes):
    """The GPU rounds each chunk as its keys and gates require. Here every way meets the others, in shared key heads."""
    without = ("A_log", "beta_activation")
    inputs = inputs_for("cuda", length=300, lengths=[225, 70], heads=2, groups=1, sizes=sizes, without=without)
    inputs["k"][:, 64:128] = inputs["k"][:, :1]
    inputs["k"][:, 192:260] += 5 * inputs["k"][:, 1:2]
    inputs["g"][..., 1] = 0
    inputs["beta"][:, 64:, 1] = 2
    check(inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", ["random", "identical"])
def test_reflections_that_never_forget(keys):
    """With beta = 2 and no decay no error fades, so one that each chunk made anew would pile up. Time is split, too."""
    without = ("g", "A_log", "beta_activation", "return_final_state")
    inputs = inputs_for("cuda", batch=1, length=1600, heads=1, groups=1, without=without)
    inputs["k"][0, :, 0] = KEYS[keys](inputs["k"][0, :, 0].clone())
    inputs["beta"].fill_(2)
    check(inputs)


@pytest.mark.parametrize("norm", [1 / 16, 16])
def test_keys_of_any_norm_with_a_beta_to_suit(device, norm):
    inputs = inputs_for(device, length=150, without=UNFUSED)
    inputs["k"] = (norm * normalize(inputs["k"].float() + 0.1, dim=-1)).to(BF16)
    inputs["beta"] = 1.9 * inputs["beta"].float() / norm**2
    check(inputs)


EXTREMES = {
    "zero_keys_and_queries": lambda x: (x["k"][:, ::3].zero_(), x["q"][:, ::5].zero_()),
    "tiny_keys_and_queries": lambda x: (x["k"].mul_(1e-4), x["q"].mul_(1e-4)),
    "huge_keys_and_queries": lambda x: (x["k"].mul_(1e4), x["q"].mul_(1e4)),
    "huge_values": lambda x: (x["v"].mul_(1e6), x["initial_state"].mul_(1e6)),
    "saturated_beta": lambda x: x["beta"].mul_(200),
    "closed_gate": lambda x: x["g"].fill_(-1e4),
    "wide_gate": lambda x: x["g"].mul_(20),
    "fast_decay": lambda x: x["A_log"].add_(2.5),
}


@pytest.mark.parametrize("extreme", EXTREMES)
def test_extreme_values(backend, extreme):
    inputs = inputs_for(backend.device, length=140)
    EXTREMES[extreme](inputs)
    check(inputs)


@pytest.mark.parametrize("every", [1, 23])
@pytest.mark.parametrize("g", [-100, -1e9, -math.inf])
def test_total_decay(backend, g, every):
    """The tokens after such a one, in its chunk, still decay by their own small amounts."""
    inputs = inputs_for(backend.device, length=140, without=("A_log",))
    inputs["g"][:, 5::every] = g
    check(inputs)


def test_a_token_with_no_beta_and_no_decay_leaves_the_state(backend):
    inputs = inputs_for(backend.device, without=UNFUSED)
    inputs["g"].zero_()
    inputs["beta"].zero_()
    assert_same_bits(DELTA_RULE.function(**inputs)[1], inputs["initial_state"])
