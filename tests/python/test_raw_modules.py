"""selective_scan_cuda and causal_conv1d_cuda, as forks of Mamba call them."""

import contextlib
import functools
import importlib

import pytest
import torch
from torch.nn import functional

import seqfuse
from helpers import assert_same_bits, assert_within_bound, randn, run_with_gradients, widen
from scan_cases import SCATTER, scan_inputs
from seqfuse.reference.causal_conv1d import causal_conv1d as reference_conv
from seqfuse.reference.selective_scan import selective_scan as reference_scan

SCAN_ARGUMENTS = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias")


@pytest.fixture
def scan(peers):
    return importlib.import_module("selective_scan_cuda")


@pytest.fixture
def conv(peers):
    return importlib.import_module("causal_conv1d_cuda")


def assert_near(actual, reference, inputs, upstream):
    """Holds each of a dict of results to the bound that `reference` sets."""
    plain = run_with_gradients(reference, inputs, upstream)
    exact = run_with_gradients(reference, {name: widen(value) for name, value in inputs.items()}, upstream)
    for name, value in actual.items():
        assert_within_bound(value, exact[name], plain[name], name, floor=SCATTER * float(exact[name].abs().max()))


def raw_inputs(device, **options):
    inputs = scan_inputs(device, channels=8, state=4, **{"B": 2, "C": 2} | options)
    return {name: inputs.get(name) for name in SCAN_ARGUMENTS}


class TestScan:
    @pytest.mark.parametrize(
        "options",
        [{}, {"dtype": torch.bfloat16}, {"is_complex": True}, {"B": "constant", "without": ("D", "z", "delta_bias")}],
        ids=["float32", "bfloat16", "complex", "bare"],
    )
    def test_both_passes(self, scan, device, options):
        inputs = raw_inputs(device, **options)
        gated, dout = inputs["z"] is not None, torch.randn_like(inputs["u"])
        with seqfuse.record_calls() as calls:
            out, x, *out_z = scan.fwd(*inputs.values(), True)
            results = scan.bwd(*inputs.values(), dout, x, out, None, True, gated)
        assert [call.op for call in calls] == ["selective_scan_forward", "selective_scan_backward"]
        assert (len(out_z), len(results), x.shape) == (gated, 7 + 2 * gated, (2, 8, 1, 8))
        names = ("du", "ddelta", "dA", "dB", "dC", "dD", "ddelta_bias", "dz", "out")
        actual = {name: value for name, value in zip(names, results, strict=False) if value is not None}
        reference = functools.partial(reference_scan, delta_softplus=True, return_final_state=True)
        upstream = {"out": dout, "state": None}
        assert_near(actual | {"state": x[:, :, -1, 1::2]}, reference, inputs, upstream)
        assert_near({"out": out}, reference, inputs | {"z": None}, upstream)
        if gated:
            assert_near({"out": out_z[0]}, reference, inputs, upstream)

    def test_out_is_laid_out_like_delta_and_x_has_a_row_for_each_2048_tokens(self, scan, device):
        inputs = raw_inputs(device, length=2049)
        inputs["delta"] = inputs["delta"].transpose(0, 1).contiguous().transpose(0, 1)
        out, x, _ = scan.fwd(*inputs.values(), True)
        assert (out.stride(), x.shape) == (inputs["delta"].stride(), (2, 8, 2, 8))
        expected = seqfuse.selective_scan(**inputs | {"z": None}, delta_softplus=True, return_final_state=True)
        assert_same_bits(out, expected[0])
        assert_same_bits(x[:, :, -1, 1::2], expected[1])

    def test_a_copy_of_x_gives_the_same_gradients_with_a_warning(self, scan, device):
        inputs = list(raw_inputs(device, length=600).values())
        out, x, _ = scan.fwd(*inputs, True)
        expected = scan.bwd(*inputs, out, x.detach(), out, None, True, False)
        with pytest.warns(UserWarning, match="runs the scan again"):
            actual = scan.bwd(*inputs, out, x.clone(), out, None, True, False)
        torch.testing.assert_close(actual, expected)
        assert len(scan._checkpoints) == 1
        del x
        assert len(scan._checkpoints) == 0

    def test_bad_arguments(self, scan):
        inputs = raw_inputs("cpu")
        with pytest.raises(ValueError, match=r"^z: got shape .*\[1, 8, 70\].* like u"):
            scan.fwd(*(inputs | {"z": inputs["z"][:1]}).values(), True)
        with pytest.raises(ValueError, match="^z: got None"):
            scan.bwd(*(inputs | {"z": None}).values(), inputs["u"], None, None, None, True, True)


class TestConvolution:
    @pytest.mark.parametrize("release", ["1.0", "1.1", "1.2", "1.5.1"])
    @pytest.mark.parametrize("silu", [False, True])
    def test_both_passes(self, conv, device, release, silu):
        new = functools.partial(randn, dtype=torch.bfloat16, device=device)
        x, weight, bias, dout = new(2, 8, 19), new(8, 4), new(8), new(2, 8, 19)
        state, dfinal = (new(2, 8, 3), new(2, 8, 3)) if release >= "1.2" else (None, None)
        ids = (torch.arange(38, device=device).view(2, 19) // 7).int() if release == "1.1" else None
        dxz, final = x.new_zeros(2, 16, 19), new(2, 8, 3)
        dx, given = dxz[:, :8], (x, weight, bias)
        if release == "1.0":
            out = conv.causal_conv1d_fwd(*given, silu)
            gradients = conv.causal_conv1d_bwd(*given, dout, dx, silu)
        elif release == "1.1":
            out = conv.causal_conv1d_fwd(*given, ids, silu)
            gradients = conv.causal_conv1d_bwd(*given, dout, ids, dx, silu)
        elif release == "1.2":
            out = conv.causal_conv1d_fwd(*given, None, state, final, silu)
            gradients = conv.causal_conv1d_bwd(*given, dout, None, state, dfinal, dx, True, silu)
        else:
            out = torch.empty_like(x)
            gradients = dx, torch.zeros_like(weight).float(), torch.zeros_like(bias).float(), torch.empty_like(state)
            assert conv.causal_conv1d_fwd(*given, None, state, out, final, silu) is None
            assert conv.causal_conv1d_bwd(*given, dout, None, state, dfinal, *gradients, silu) is None
        assert gradients[0] is dx
        assert not dxz[:, 8:].any()
        names, upstream = ["dx", "dweight", "dbias"], {"out": dout}
        actual = {"out": out}
        if state is not None:
            names, upstream, actual = (
                [*names, "dinitial_state"],
                upstream | {"final": dfinal},
                actual | {"final": final},
            )
        reference = functools.partial(
            reference_conv, activation="silu" if silu else None, seq_idx=ids, return_final_state=state is not None
        )
        inputs = {"x": x, "weight": weight, "bias": bias, "initial_state": state}
        assert_near(actual | dict(zip(names, gradients, strict=True)), reference, inputs, upstream)

    @pytest.mark.parametrize("count", [5, 6, 7, 8])
    def test_the_update(self, conv, device, count):
        x, state, weight, bias = (randn(*shape, device=device) for shape in ((2, 8), (2, 8, 4), (8, 4), (8,)))
        lengths = torch.tensor([5, 2], dtype=torch.int32, device=device) if count > 5 else None
        slots = torch.tensor([1, 0], dtype=torch.int32, device=device) if count > 6 else None
        expected_state = state.clone()
        expected = seqfuse.causal_conv1d_update(
            x, expected_state, weight, bias, activation="silu", cache_seqlens=lengths, state_indices=slots
        )
        if count == 8:
            out = torch.empty_like(x)
            assert conv.causal_conv1d_update(x, state, weight, bias, out, True, lengths, slots) is None
        else:
            out = conv.causal_conv1d_update(*(x, state, weight, bias, True, lengths, slots)[:count])
        assert_same_bits(out, expected)
        assert_same_bits(state, expected_state)

    def test_a_state_that_was_not_given_has_a_gradient_on_request(self, conv):
        x, weight = randn(1, 2, 5), randn(2, 2)
        *_, dbias, dstate = conv.causal_conv1d_bwd(x, weight, None, x, None, None, None, None, True, False)
        assert dbias is None
        torch.testing.assert_close(dstate, x[:, :, :1] * weight[:, :1])

    def test_bad_arguments_write_nothing(self, conv):
        x, state, weight = randn(2, 8), torch.zeros(2, 8, 4), randn(8, 4)
        with pytest.raises(ValueError, match=r"^out: got shape \(3, 2, 8\), expected \(2, 8\)"):
            conv.causal_conv1d_update(x, state, weight, None, randn(3, 2, 8), True, None, None)
        assert not state.any()
        for name in ("fwd", "bwd", "update"):
            with pytest.raises(TypeError, match=f"^causal_conv1d_{name}: got 9 arguments, expected "):
                getattr(conv, f"causal_conv1d_{name}")(*[x] * 9)


class TestBidirectionalBlock:
    """A vision Mamba block: one direction each way, each a single autograd node over the raw modules of release 1.1."""

    FEATURES, CHANNELS, RANK, STATE = 12, 24, 3, 4
    DIRECTION = ("conv_weight", "conv_bias", "x_proj", "dt_proj", "A", "D", "dt_bias")

    def parameters(self, device):
        shapes = {"in_proj": (2 * self.CHANNELS, self.FEATURES), "out_proj": (self.FEATURES, self.CHANNELS)}
        tails = (4,), (), (self.RANK + 2 * self.STATE,), (self.RANK,), (self.STATE,), (), ()
        for side in "fb":
            shapes |= {name + side: (self.CHANNELS, *tail) for name, tail in zip(self.DIRECTION, tails, strict=True)}
        return {name: 0.3 * randn(*shape, device=device) for name, shape in shapes.items()}

    def block(self, direction, tokens, **weights):
        xz = (weights["in_proj"] @ tokens.flatten(0, 1).T).unflatten(1, tokens.shape[:2]).transpose(0, 1)

        def run(xz, side):
            given = {name: weights[name + side] for name in self.DIRECTION}
            return direction(xz, *(given | {"A": -given["A"].exp()}).values())

        return functional.linear((run(xz, "f") + run(xz.flip(2), "b").flip(2)).transpose(1, 2), weights["out_proj"])

    @classmethod
    def select(cls, u, x_proj, dt_proj):
        low_rank, B, C = (x_proj.T @ u).split([cls.RANK, cls.STATE, cls.STATE], dim=1)
        return dt_proj @ low_rank, B[:, None], C[:, None]

    @classmethod
    def plain_direction(cls, xz, conv_weight, conv_bias, x_proj, dt_proj, A, D, dt_bias):
        x, z = xz.chunk(2, dim=1)
        u = reference_conv(x, conv_weight, conv_bias, activation="silu")
        delta, B, C = cls.select(u, x_proj, dt_proj)
        return reference_scan(u, delta, A, B, C, D=D, z=z, delta_bias=dt_bias, delta_softplus=True)

    @pytest.fixture
    def raw_direction(self, scan, conv):
        select = self.select

        class Direction(torch.autograd.Function):
            @staticmethod
            def forward(ctx, xz, conv_weight, conv_bias, x_proj, dt_proj, A, D, dt_bias):
                x, z = xz.chunk(2, dim=1)
                u = conv.causal_conv1d_fwd(x, conv_weight, conv_bias, None, True)
                delta, B, C = select(u, x_proj, dt_proj)
                out, states, out_z = scan.fwd(u, delta, A, B, C, D, z, dt_bias, True)
                ctx.save_for_backward(xz, conv_weight, conv_bias, x_proj, dt_proj, A, D, dt_bias, states, out)
                return out_z

            @staticmethod
            def backward(ctx, dout):
                xz, conv_weight, conv_bias, x_proj, dt_proj, A, D, dt_bias, states, out = ctx.saved_tensors
                dxz = torch.full_like(xz, torch.nan)
                (x, z), (dx, dz) = xz.chunk(2, dim=1), dxz.chunk(2, dim=1)
                u = conv.causal_conv1d_fwd(x, conv_weight, conv_bias, None, True)
                leaves = [each.detach().requires_grad_() for each in (u, x_proj, dt_proj)]
                with torch.enable_grad():
                    delta, B, C = selected = select(*leaves)
                du, ddelta, dA, dB, dC, dD, ddt_bias, _, _ = scan.bwd(
                    u, delta, A, B, C, D, z, dt_bias, dout, states, out, dz, True, True
                )
                du_selected, *dprojections = torch.autograd.grad(selected, leaves, (ddelta, dB, dC))
                _, *dconv = conv.causal_conv1d_bwd(x, conv_weight, conv_bias, du + du_selected, None, dx, True)
                return dxz, *dconv, *dprojections, dA, dD, ddt_bias

        return Direction.apply

    @pytest.mark.parametrize("offloaded", [False, True])
    def test_gradients(self, raw_direction, device, offloaded):
        inputs = {"tokens": randn(2, 70, self.FEATURES, device=device), **self.parameters(device)}
        upstream = {"out": torch.randn_like(inputs["tokens"])}
        with contextlib.ExitStack() as stack:
            if offloaded:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved))
                stack.enter_context(pytest.warns(UserWarning, match="runs the scan again"))
            actual = run_with_gradients(functools.partial(self.block, raw_direction), inputs, upstream)
        assert_near(actual, functools.partial(self.block, self.plain_direction), inputs, upstream)

    def test_it_learns_what_needs_both_directions(self, raw_direction, device):
        weights = {name: value.requires_grad_() for name, value in self.parameters(device).items()}
        optimizer = torch.optim.Adam(weights.values(), lr=0.02)
        for _ in range(250):
            tokens = randn(8, 16, self.FEATURES).to(device)
            target = functional.pad(tokens[:, 2:] + tokens[:, :-2], (0, 0, 1, 1))[..., :2]
            loss = functional.mse_loss(self.block(raw_direction, tokens, **weights)[:, 1:-1, :2], target[:, 1:-1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        assert loss < 0.5  # a model that saw one side alone could not go below 1
