"""Inputs and checks for the two operators that keep a matrix for each head: the gated delta rule and SSD."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import pytest
import torch

import seqfuse
from helpers import all_changed, changed, randn, run_reference, run_with_gradients, widen
from seqfuse.reference.gated_delta_rule import gated_delta_rule as delta_rule_reference
from seqfuse.reference.ssd import ssd as ssd_reference

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16

# (key or state size, value or head size): between them they reach every tile shape, whole and partly filled.
SIZES = [(64, 64), (64, 128), (128, 64), (128, 128), (256, 512), (8, 8), (16, 32), (96, 200), (192, 72)]
ODD_SIZES = [(1, 3), (3, 1), (17, 33), (63, 65), (255, 9), (5, 511)]

# The most relative RMS error against float64, in bfloat16. A name that is not here has 0.008.
BOUNDS = {"out": 0.005, "final_state": 0.005} | dict.fromkeys(("dg", "dbeta", "dA_log", "ddt_bias", "ddt", "dA"), 0.02)
TIGHTER = {BF16: 1, F16: 1 / 4, F32: 1 / 250}

# A decay's gradient is a difference of float32 sums that cancel exactly under strong decay. Their terms are as large
# as the gradient of beta or of dt, so this much of that is allowed as well.
DECAY_GRADIENTS = {"dg", "dA_log", "ddt_bias", "dA"}
CANCELLATION = 2e-5


def misses(actual, exact, dtype, slack=1):
    """Describes each result that is outside its bound."""
    terms = next((exact[name].double().norm().item() for name in ("dbeta", "ddt", "dv") if name in exact), 0)
    found = []
    for name, value in actual.items():
        assert value.shape == exact[name].shape, name
        expected = exact[name].to(value.device, torch.float64)
        error, size = torch.stack([(value - expected).norm(), expected.norm()]).tolist()
        bound = slack * BOUNDS.get(name, 0.008) * max(TIGHTER[dtype], TIGHTER[value.dtype])
        underflow = 1e-7 * math.sqrt(value.numel())  # about float16's spacing at zero
        if not error <= bound * size + underflow + CANCELLATION * terms * (name in DECAY_GRADIENTS):
            bad = int((~value.isfinite()).sum())
            found.append(f"{name} {error / (size or 1):.2g} > {bound:.2g}" + f" ({bad} not finite)" * (bad > 0))
    return found


def assert_accurate(actual, exact, dtype=BF16, slack=1):
    """A slack of 2 is for two of seqfuse's own results, each of which may be a bound away from the truth."""
    found = misses(actual, exact, dtype, slack)
    assert not found, "relative RMS errors: " + "; ".join(found)


@dataclasses.dataclass(frozen=True)
class Shape:
    """SSD's groups, state size and head size are the delta rule's key heads, key size and value size."""

    batch: int = 2
    length: int = 70
    heads: int = 4
    groups: int = 2
    sizes: tuple[int, int] | None = None
    dtype: torch.dtype = BF16
    lengths: list[int] | None = None  # packs sequences; any tokens after them are spare
    without: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Scan:
    name: str
    function: Callable
    reference: Callable
    draw: Callable
    by_token: tuple[str, ...]  # the first has the output's shape

    def inputs(self, device, **changes):
        """Keyword arguments with every option but those named in `without`. The heads remember from a few tokens to
        some hundreds."""
        shape = Shape(**changes)
        sizes = shape.sizes or ((64, 64) if device == "cuda" else (24, 40))
        batch, sequences = (shape.batch, shape.batch) if shape.lengths is None else (1, len(shape.lengths))
        with torch.device(device):
            inputs = self.draw(dataclasses.replace(shape, batch=batch, sizes=sizes), sequences)
            inputs["return_final_state"] = True
            if shape.lengths is not None:
                inputs["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(shape.lengths)], dtype=torch.int32)
        return {name: value for name, value in inputs.items() if name not in shape.without}

    def upstream(self, inputs):
        """Random gradients of the outputs."""
        values, keys = inputs[self.by_token[0]], inputs[self.by_token[1]]
        upstream = {"out": randn(*values.shape, dtype=values.dtype, device=values.device)}
        if inputs.get("return_final_state"):
            sequences = len(inputs["cu_seqlens"]) - 1 if "cu_seqlens" in inputs else len(values)
            matrix = (keys.shape[3], values.shape[3])[:: -1 if self is SSD or inputs.get("state_v_first") else 1]
            upstream["final_state"] = randn(sequences, values.shape[2], *matrix, device=values.device)
        return upstream

    def run(self, inputs, upstream):
        return run_with_gradients(self.function, inputs, upstream)

    def exact(self, inputs, upstream):
        """The results in float64. A loop of small steps is quicker on the CPU."""
        values, keys = inputs[self.by_token[0]], inputs[self.by_token[1]]
        device = "cpu" if len(values) * math.prod(values.shape[2:]) * keys.shape[3] < 2**16 else values.device

        def prepare(tensors):
            return all_changed(tensors, lambda each: widen(each).to(device))

        return run_reference(self.reference, prepare(inputs), prepare(upstream))

    def check(self, inputs, upstream=None, function=None):
        """Holds the outputs and every gradient to their bounds, and returns them."""
        upstream = upstream or self.upstream(inputs)
        actual = run_with_gradients(function or self.function, inputs, upstream)
        assert_accurate(actual, self.exact(inputs, upstream), inputs[self.by_token[0]].dtype)
        return actual

    def tokens(self, tensors, begin, end):
        """The inputs or the results with only these tokens."""
        names = ["out", "seq_idx", *self.by_token, *(f"d{name}" for name in self.by_token)]
        return changed(tensors, lambda each: each[:, begin:end], names)

    def in_pieces(self, cuts):
        """The operator, called once for each piece and joined by its state."""

        def function(initial_state=None, **inputs):
            outputs = []
            for begin, end in itertools.pairwise([0, *cuts, None]):
                out, initial_state = self.function(**self.tokens(inputs, begin, end), initial_state=initial_state)
                outputs.append(out)
            return torch.cat(outputs, 1), initial_state

        return function


def _normal(*shape, dtype=F32):
    return torch.randn(shape).to(dtype)


def _rates(heads):
    return torch.tensor([0.3, 0.01, 2.0, 0.08])[torch.arange(heads) % 4]


def _draw_delta_rule(shape, sequences):
    """Where a fused step is left out, the input is what that step would have made."""
    (key_size, value_size), tokens = shape.sizes, (shape.batch, shape.length)
    q, k = (_normal(*tokens, shape.groups, key_size) for _ in range(2))
    g, beta = (_normal(*tokens, shape.heads) for _ in range(2))
    if "normalize_qk" in shape.without:
        k = torch.nn.functional.normalize(k, dim=-1)
    if "beta_activation" in shape.without:
        beta = beta.sigmoid()
    if "A_log" in shape.without:
        g = -_rates(shape.heads) * torch.nn.functional.softplus(g - 1)
    return {
        "q": q.to(shape.dtype),
        "k": k.to(shape.dtype),
        "v": _normal(*tokens, shape.heads, value_size, dtype=shape.dtype),
        "g": g if "A_log" in shape.without else g.to(shape.dtype),
        "beta": beta.to(shape.dtype),
        "normalize_qk": True,
        "A_log": _rates(shape.heads).log(),
        "dt_bias": None if "A_log" in shape.without else 0.3 * _normal(shape.heads) - 1,
        "beta_activation": "sigmoid",
        "initial_state": _normal(sequences, shape.heads, key_size, value_size),
    }


def _draw_ssd(shape, sequences):
    """The sizes of B and C make the state count for about as much in the output as the skip term does."""
    (state_size, head_size), tokens = shape.sizes, (shape.batch, shape.length)
    x, z = (_normal(*tokens, shape.heads, head_size, dtype=shape.dtype) for _ in range(2))
    B, C = ((_normal(*tokens, shape.groups, state_size) * state_size**-0.25).to(shape.dtype) for _ in range(2))
    dt, bias = _normal(*tokens, shape.heads), 0.3 * _normal(shape.heads) - 1
    if "dt_softplus" in shape.without:
        dt, bias = 0.4 * dt.abs(), 0.1 * bias.abs()
    return {
        "x": x,
        "dt": dt.to(shape.dtype),
        "A": -_rates(shape.heads),
        "B": B,
        "C": C,
        "D": _normal(shape.heads),
        "z": z,
        "dt_bias": bias,
        "dt_softplus": True,
        "initial_state": _normal(sequences, shape.heads, head_size, state_size),
    }


DELTA_RULE = Scan(
    "delta_rule", seqfuse.gated_delta_rule, delta_rule_reference, _draw_delta_rule, ("v", "k", "q", "g", "beta")
)
SSD = Scan("ssd", seqfuse.ssd, ssd_reference, _draw_ssd, ("x", "B", "C", "z", "dt"))
UNFUSED = ("normalize_qk", "A_log", "beta_activation")

both_scans = pytest.mark.parametrize("scan", [DELTA_RULE, SSD], ids=lambda scan: scan.name)
