"""The Gated DeltaNet and Mamba-2 layers of the tests, and how they are held to their statements in float64."""

import functools

import torch

from helpers import assert_same_bits, changed, run_with_gradients, widen
from matrix_scan_cases import BF16, BOUNDS, F32, TIGHTER
from seqfuse.nn import GatedDeltaNet, Mamba2
from seqfuse.reference.gated_deltanet import gated_deltanet
from seqfuse.reference.mamba2 import mamba2

FEATURES = 48


def working_dtype(device):
    """For comparisons of two of seqfuse's own results: the most exact that the device has."""
    return F32 if device == "cpu" else torch.float16


def delta_net(device, dtype=BF16, kind=GatedDeltaNet, **options):
    options = {"head_dim": 16, "num_heads": 2, "num_v_heads": 4, "expand_v": 1.5} | options
    return unsettled(kind(FEATURES, **options, device=device, dtype=dtype))


def mamba_2(device, dtype=BF16, kind=Mamba2, **options):
    options = {"headdim": 16, "d_state": 24, "ngroups": 2, "dt_min": 0.05, "dt_max": 0.5} | options
    return unsettled(kind(FEATURES, **options, device=device, dtype=dtype))


@torch.no_grad()
def unsettled(layer):
    """No weight stays at 1, and the states remember for long enough to weigh in the output."""
    for name, parameter in layer.named_parameters():
        if name in ("D", "norm.weight", "o_norm.weight"):
            parameter.uniform_(0.2, 1.2)
        if name == "conv1d.weight":
            parameter.mul_(3)
    layer.A_log.uniform_(-3, 0)
    return layer


def statement_of(layer):
    if hasattr(layer, "o_proj"):
        return functools.partial(gated_deltanet, head_dim=layer.head_dim, allow_neg_eigval=layer.allow_neg_eigval)
    names = ("headdim", "ngroups", "norm_before_gate", "dt_limit")
    return functools.partial(mamba2, **{name: getattr(layer, name) for name in names})


def results_of(layer, x, dout, *arguments, **keywords):
    """The output, and the gradients of x and every parameter."""

    def call(x, **parameters):
        out = torch.func.functional_call(layer, parameters, (x, *arguments), keywords)
        return out[0] if isinstance(out, tuple) else out

    return run_with_gradients(call, {"x": x, **layer.state_dict()}, {"out": dout})


def assert_output_may_change_in_place(layer, x):
    """As by `out += residual`, or by dropout with inplace=True."""
    leaves, dout = [x.requires_grad_(), *layer.parameters()], torch.randn_like(x)
    actual, expected = (torch.autograd.grad(out, leaves, dout) for out in (layer(x).mul_(2), layer(x) * 2))
    for each in zip(actual, expected, strict=True):
        assert_same_bits(*each)


def _size_of_a_sum_by_head(exact):
    """The gradients of A_log and dt_bias are a few sums of mixed signs, which may all come out small by chance. Their
    errors do not, so they are held against the typical size of such a sum: a column of the gate's weight's gradient."""
    weight = exact.get("da_proj.weight", exact.get("din_proj.weight"))
    return 0 if weight is None else float(weight[-len(exact["dA_log"]) :].norm()) / weight.shape[1] ** 0.5


def assert_as_accurate(actual, exact, plain, dtype):
    """Relative RMS errors: twice that of `plain`, which rounds between a layer's steps but has a float32 recurrence,
    plus the recurrent operator's own bound."""
    missed = []
    for name, value in actual.items():
        error, plain_error, size = (
            float(each.norm()) for each in (value - exact[name], plain[name] - exact[name], exact[name])
        )
        if name in ("dA_log", "ddt_bias"):
            size = max(size, _size_of_a_sum_by_head(exact))
        bound = 2 * plain_error + BOUNDS.get(name, 0.008) * TIGHTER[dtype] * size
        if not error <= bound:
            missed.append(f"{name} {error / size:.2g} > {bound / size:.2g}")
    assert not missed, "; ".join(missed)


def check_layer(layer, x, dtype=None):
    """A dtype other than x's is that of autocast."""
    dtype, statement = dtype or x.dtype, statement_of(layer)
    inputs, upstream = {"x": x, **layer.state_dict()}, {"out": torch.randn_like(x, dtype=dtype)}
    with torch.autocast(x.device.type, dtype, enabled=dtype != x.dtype):
        actual = results_of(layer, x, upstream["out"])
    assert actual["out"].dtype == dtype
    exact, plain = (
        run_with_gradients(lambda x, **parameters: statement(x, parameters), changed(inputs, convert), upstream)
        for convert in (widen, lambda each: each if dtype == x.dtype else each.to(dtype))
    )
    assert_as_accurate(actual, exact, plain, dtype)


def assert_agree(actual, expected, name="result"):
    """For two ways through seqfuse in working_dtype(). Dicts and tuples are compared item by item."""
    if not torch.is_tensor(actual):
        for key in actual if isinstance(actual, dict) else range(len(actual)):
            assert_agree(actual[key], expected[key], f"{name}[{key}]")
        return
    assert actual.shape == expected.shape, name
    bound = 0.01 if actual.is_cuda else 1e-4
    assert (actual.double() - expected).norm() <= bound * expected.double().norm(), name
