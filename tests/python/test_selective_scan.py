"""The selective scan in each of its forms against the float64 recurrence: outputs, states and every gradient."""

import cmath
import itertools
import math

import hypothesis
import pytest
import torch
from hypothesis import strategies

import seqfuse
from helpers import assert_matches_reference, assert_same_bits, changed, run_with_gradients
from layouts import channel_last
from scan_cases import BY_TOKEN, DTYPES, OPTIONAL, check, reference, scan_inputs, upstream_for

pytestmark = pytest.mark.usefixtures("poison")

directions = pytest.mark.parametrize("reverse", [False, True], ids=["onward", "reverse"])


def test_reference_follows_the_definition():
    """The oracle against the same recurrence on Python numbers, with complex grouped B and constant C."""
    inputs = scan_inputs("cpu", 1, 4, 5, 2, B=2, C="constant", is_complex=True, lengths=[3, 1], reverse=True)
    inputs = changed(inputs, lambda each: each.to(torch.complex128 if each.is_complex() else torch.float64))
    out, final_state = reference(**inputs)
    u, delta, z, B = (inputs[name][0].tolist() for name in ("u", "delta", "z", "B"))
    A, C, D, bias, initial = (inputs[name].tolist() for name in ("A", "C", "D", "delta_bias", "initial_state"))
    for (sequence, tokens), c in itertools.product(enumerate([(2, 1, 0), (3,)]), range(4)):
        h = initial[sequence][c]
        for i in tokens:
            t = math.log1p(math.exp(delta[c][i] + bias[c]))
            h = [
                cmath.exp(t * A[c][n]) * h[n] + t * complex(*B[c // 2][n][2 * i : 2 * i + 2]) * u[c][i] for n in (0, 1)
            ]
            y = 2 * (C[c][0] * h[0] + C[c][1] * h[1]).real + D[c] * u[c][i]
            assert out[0, c, i].item() == pytest.approx(y * z[c][i] / (1 + math.exp(-z[c][i])), rel=1e-12)
        assert final_state[sequence, c].tolist() == pytest.approx(h, rel=1e-12)
    assert not out[..., 4].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_error_bound(backend, dtype):
    inputs = scan_inputs(backend.device, 2, 256, 200, dtype=dtype)
    assert_matches_reference(seqfuse.selective_scan, reference, inputs, upstream_for(inputs))


@pytest.mark.sanitize
@directions
@pytest.mark.parametrize("layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_layouts_and_directions(backend, dtype, layout, reverse):
    inputs = scan_inputs(backend.device, 2, 72, 136, dtype=dtype, reverse=reverse)
    upstream = upstream_for(inputs)
    if layout == "channel_last":
        inputs, upstream = changed(inputs, channel_last, BY_TOKEN), changed(upstream, channel_last, ["out"])
    results = check(inputs, upstream)
    for name in ("out", "du", "ddelta", "dz"):
        assert (results[name].dtype, results[name].stride()) == (dtype, inputs["u"].stride())
    assert results["final_state"].dtype == torch.float32


FORMS = [("varying", "varying"), (3, 3), ("constant", "constant"), ("constant", 3), ("varying", "constant")]


@pytest.mark.sanitize
@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize(("B", "C"), FORMS)
def test_forms_of_b_and_c(backend, B, C, is_complex):
    check(scan_inputs(backend.device, 2, 21, 70, 6, B=B, C=C, is_complex=is_complex))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(
    ("B", "C", "is_complex"), [("constant", "varying", False), (2, 2, True), (2, "constant", True)]
)
def test_forms_packed_and_reversed_in_16_bits(backend, B, C, is_complex, dtype):
    forms = {"B": B, "C": C, "is_complex": is_complex}
    check(scan_inputs(backend.device, 1, 18, 90, 5, dtype=dtype, lengths=[70, 0, 17], reverse=True, **forms))


@pytest.mark.parametrize(("channels", "groups"), [(12, 1), (12, 12), (96, 4), (280, 2)])
def test_group_sizes(backend, channels, groups):
    check(scan_inputs(backend.device, 2, channels, 40, 8, B=groups, C=groups))


@pytest.mark.parametrize("state", [1, 2, 3, 4, 5, 8, 15, 17, 32, 33, 64, 100, 128, 255, 256])
def test_state_sizes(backend, state):
    check(scan_inputs(backend.device, 1, 17, 67, state))


def test_largest_complex_state(backend):
    check(scan_inputs(backend.device, 1, 5, 67, 256, is_complex=True))


@pytest.mark.parametrize("without", [*((name,) for name in OPTIONAL), OPTIONAL], ids="+".join)
def test_optional_inputs(backend, without):
    check(scan_inputs(backend.device, without=without))


def test_without_the_final_state(backend):
    check(scan_inputs(backend.device, without=["return_final_state"]))


@pytest.mark.parametrize("unused", ["out", "final_state"])
def test_loss_that_uses_one_output(backend, unused):
    inputs = scan_inputs(backend.device)
    check(inputs, upstream_for(inputs) | {unused: None})


@pytest.mark.sanitize
@directions
@pytest.mark.parametrize("layout", ["channel_first", "channel_last"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_packed_sequences(backend, dtype, layout, reverse):
    inputs = scan_inputs(backend.device, 1, 24, 280, dtype=dtype, lengths=[0, 1, 65, 0, 3, 139, 64, 0], reverse=reverse)
    check(changed(inputs, channel_last, BY_TOKEN) if layout == "channel_last" else inputs)


def test_long_sequence_with_few_channels(backend):
    """A back end may cut time into pieces when there is nothing else to share out."""
    inputs = scan_inputs(backend.device, 1, 8, 2100)
    inputs["A"][:, :4] *= 0.01
    check(inputs)


def test_cpu_sums_over_tokens_do_not_drift():
    """Equal sequences give equal terms, whose rounding errors would all fall the same way."""
    inputs = scan_inputs("cpu", 1, 8, 1, 2, C="constant")
    upstream = upstream_for(inputs)
    one = run_with_gradients(seqfuse.selective_scan, inputs, upstream)
    count = 2**16
    names = ["u", "delta", "z", "B", "initial_state", *upstream]
    inputs, upstream = (changed(each, lambda x: x.expand(count, -1, -1), names) for each in (inputs, upstream))
    many = run_with_gradients(seqfuse.selective_scan, inputs, upstream)
    for name in ("dA", "dC", "dD", "ddelta_bias"):
        torch.testing.assert_close(many[name], count * one[name], rtol=1e-6, atol=0)


def in_pieces(cuts):
    """The scan as a chain of calls joined by their states, under one autograd graph."""

    def chain(initial_state, **inputs):
        pieces = list(itertools.pairwise([0, *cuts, inputs["u"].shape[2]]))
        outs = {}
        for begin, end in reversed(pieces) if inputs["reverse"] else pieces:
            piece = changed(inputs, lambda each, part=slice(begin, end): each[..., part], BY_TOKEN)
            outs[begin, end], initial_state = seqfuse.selective_scan(**piece, initial_state=initial_state)
        return torch.cat([outs[piece] for piece in pieces], 2), initial_state

    return chain


@directions
@pytest.mark.parametrize("cuts", [[0], [1], [64], [149], [150], [13, 13, 77, 128]], ids=str)
def test_split_equals_whole(backend, cuts, reverse):
    check(scan_inputs(backend.device, 2, 18, 150, reverse=reverse), function=in_pieces(cuts))


def test_token_by_token_equals_whole(backend):
    check(scan_inputs(backend.device, 2, 18, 24), function=in_pieces(range(1, 24)))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_inference_gives_what_training_does(backend, dtype):
    inputs = scan_inputs(backend.device, 2, 40, 200, dtype=dtype)
    trained = run_with_gradients(seqfuse.selective_scan, inputs, upstream_for(inputs))
    out, final_state = seqfuse.selective_scan(**inputs)
    assert_same_bits(out, trained["out"])
    assert_same_bits(final_state, trained["final_state"])


@strategies.composite
def scan_shapes(draw):
    groups = draw(strategies.integers(1, 3))
    form = strategies.sampled_from([groups, groups, "constant"])
    lengths = draw(strategies.lists(strategies.integers(0, 90), min_size=1, max_size=3))
    return {
        "channels": groups * draw(strategies.integers(8, 40)),
        "length": sum(lengths) + draw(strategies.integers(0, 3)),
        "state": draw(strategies.integers(1, 20)),
        "dtype": draw(strategies.sampled_from(DTYPES)),
        "B": draw(form),
        "C": draw(form),
        "is_complex": draw(strategies.sampled_from([False, False, True])),
        "lengths": draw(strategies.sampled_from([None, lengths])),
        "without": draw(strategies.sets(strategies.sampled_from(OPTIONAL))),
        "reverse": draw(strategies.booleans()),
    }


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture], phases=["generate"])
@hypothesis.given(shape=scan_shapes(), turned=strategies.sets(strategies.sampled_from(BY_TOKEN)))
def test_any_combination(device, shape, turned):
    torch.manual_seed(0)
    check(changed(scan_inputs(device, **shape), channel_last, turned))
