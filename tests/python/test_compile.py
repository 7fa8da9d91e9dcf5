"""The operators under torch.compile, torch.export and torch.library.opcheck. Attention's are tested beside it."""

import io
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqfuse
from compile_cases import Dispatched, assert_compiles, observe, opcheck
from helpers import assert_same_bits, randn


def conv(x, weight, bias, state):
    return seqfuse.causal_conv1d(x.mT, weight, bias, activation="silu", initial_state=state, return_final_state=True)


def scan(u, delta, A, B, D):
    return seqfuse.selective_scan(u, delta, A, B, B, D=D, delta_softplus=True, return_final_state=True)


def ssd(x, dt, A, B, state):
    return seqfuse.ssd(x, dt, A, B, B, dt_softplus=True, dt_limit=(0.0, 2.0), initial_state=state)


def delta_rule(q, v, g, A_log):
    options = {"normalize_qk": True, "beta_activation": "sigmoid", "return_final_state": True}
    return seqfuse.gated_delta_rule(q, q, v, g, g, A_log=A_log, **options)


def norm(x, weight, residual):
    return seqfuse.rms_norm(x, weight, residual=residual, return_sum=True)


def conv_update(x, state, weight):
    return seqfuse.causal_conv1d_update(x, state, weight)


def scan_update(state, u, A, B):
    return seqfuse.selective_state_update(state, u, u, A, B, B, delta_softplus=True)


def delta_step(q, v, state):
    return seqfuse.gated_delta_rule_step(q, q, v, initial_state=state, in_place=True, normalize_qk=True)


# By operator: a call, and its arguments' shapes for n tokens, or n sequences in a step. A list is a negative float32.
TRAINED = {
    "causal_conv1d": (conv, lambda n: ((2, n, 8), (8, 4), (8,), (2, 8, 3))),
    "selective_scan": (scan, lambda n: ((2, 8, n), (2, 8, n), [8, 4], (2, 4, n), [8])),
    "ssd": (ssd, lambda n: ((2, n, 4, 8), (2, n, 4), [4], (2, n, 1, 16), [2, 4, 8, 16])),
    "gated_delta_rule": (delta_rule, lambda n: ((2, n, 3, 8), (2, n, 3, 16), (2, n, 3), [3])),
    "norm": (norm, lambda n: ((n, 8), (8,), (n, 8))),
}
STEPS = {
    "causal_conv1d_update": (conv_update, lambda n: ((n, 8), (n, 8, 3), (8, 4))),
    "selective_state_update": (scan_update, lambda n: ([n, 8, 4], (n, 8), [8, 4], (n, 4))),
    "gated_delta_rule_step": (delta_step, lambda n: ((n, 1, 2, 8), (n, 1, 2, 16), [n, 2, 8, 16])),
}
CASES = TRAINED | STEPS


def arguments(name, size, device, dtype=torch.bfloat16):
    tensors = (
        -torch.rand(shape, device=device) if isinstance(shape, list) else randn(*shape, dtype=dtype, device=device)
        for shape in CASES[name][1](size)
    )
    return tuple(each.requires_grad_(name in TRAINED) for each in tensors)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name, device):
    assert opcheck(CASES[name][0], *arguments(name, 5, device)) == [name]


@pytest.mark.parametrize("name", CASES)
def test_one_graph_serves_every_length(name, device):
    sizes = (5, 130, 300) if name in TRAINED else (5, 7)  # with no checkpoint, one and more
    assert_compiles(CASES[name][0], *(arguments(name, size, device) for size in sizes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TRAINED)
def test_shape_functions_agree_with_both_passes(name, dtype, device):
    """Checkpoints too, whose size Python states apart from the plans."""
    for length in (0, 1, 64, 65, 128, 129, 300):
        with Dispatched() as dispatched:
            observe(CASES[name][0], arguments(name, length, device, dtype))
        assert [each._opname for each, _ in dispatched.calls] == [f"{name}_forward", f"{name}_backward"]
        for overload, given in dispatched.calls:
            with torch.no_grad():
                torch.library.opcheck(overload, given, test_utils="test_faketensor")


def test_a_complex_scan_has_the_checkpoints_that_its_shape_function_says(device):
    u, A = randn(2, 8, 200, dtype=torch.bfloat16, device=device), randn(8, 4, dtype=torch.complex64, device=device)
    given = (u, u, A, A, A, *[None] * 5, True, False, False)
    torch.library.opcheck(torch.ops.seqfuse.selective_scan_forward.default, given, test_utils="test_faketensor")


def test_opcheck_of_the_layers_copy_of_a_cache():
    torch.library.opcheck(torch.ops.seqfuse.snapshot.default, (randn(2, 3).requires_grad_(),))


def test_eager_calls_stay_out_of_the_dispatcher(monkeypatch):
    monkeypatch.setattr("seqfuse.frameworks.torch_library.call", lambda *_: pytest.fail("dispatched"))
    for name, (function, _) in CASES.items():
        assert observe(function, arguments(name, 3, "cpu"))


def test_a_compiled_step_raises_in_the_backward_pass_and_not_before():
    x, state, weight = arguments("causal_conv1d_update", 2, "cpu")
    out = torch.compile(conv_update, fullgraph=True, backend="aot_eager")(x, state, weight.requires_grad_())
    with pytest.raises(NotImplementedError, match="causal_conv1d_update has no gradient"):
        out.sum().backward()


def test_a_compiled_call_keeps_the_librarys_error():
    x, weight, residual = arguments("norm", 3, "cpu")
    with torch.no_grad(), pytest.raises(ValueError, match=r"weight: got shape \(4"):
        torch.compile(norm, fullgraph=True, backend="aot_eager")(x, weight[:4], residual)


def test_autocast_and_activation_checkpointing_compile(device):
    def function(*given):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(ssd, *given, use_reentrant=False)

    given = arguments("ssd", 5, device, torch.float32)
    assert function(*given).dtype == torch.bfloat16
    assert_compiles(function, given)


class Scan(torch.nn.Module):
    def forward(self, u, delta, A, B, D):
        return scan(u, delta, A, B, D)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_without_gradients_is_stored_and_trains_at_any_length(strict):
    tokens = {2: torch.export.Dim("length")}
    example = tuple(each.detach() for each in arguments("selective_scan", 5, "cpu"))
    program = torch.export.export(Scan(), example, dynamic_shapes=(tokens, tokens, None, tokens, None), strict=strict)
    stored = io.BytesIO()
    torch.export.save(program, stored)
    stored.seek(0)
    given = arguments("selective_scan", 200, "cpu")
    for actual, expected in zip(observe(torch.export.load(stored).module(), given), observe(scan, given), strict=True):
        assert_same_bits(actual, expected)


def test_the_first_call_of_a_process_may_be_a_compiled_one():
    script = """
import seqfuse
import torch
torch._dynamo.config.error_on_recompile = True
x = torch.ones(2, 4)
compiled = torch.compile(lambda x: seqfuse.rms_norm(x), fullgraph=True, backend="eager")
assert torch.equal(compiled(x), seqfuse.rms_norm(x)) and torch.equal(compiled(x), seqfuse.rms_norm(x))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
