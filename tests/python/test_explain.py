"""seqfuse.explain, a plan's reason, and SEQFUSE_LOG."""

import threading

import numpy as np
import pytest
import torch

import seqfuse
from helpers import assert_same_bits, randn
from seqfuse import _calls

needs_two_isas = pytest.mark.skipif(len(seqfuse.cpu_isas()) < 2, reason="needs two instruction sets")


def step_arguments(device, state=16):
    shapes = (2, 64, state), (2, 64), (2, 64), (64, state), (2, state), (2, state)
    return [randn(*shape, device=device) for shape in shapes]


@pytest.mark.parametrize("op", [seqfuse.attention, "attention"])
def test_it_names_the_kernel_that_then_runs(device, op):
    q, k, v = randn(3, 1, 300, 2, 64, dtype=torch.bfloat16, device=device)
    with seqfuse.record_calls() as calls:
        explanation = seqfuse.explain(op, q, k, v, causal=True)
        assert calls == []
        seqfuse.attention(q, k, v, causal=True)
    assert list(explanation.calls) == calls
    assert (explanation.kernel, explanation.reason) == (calls[0].kernel, "")
    assert str(explanation) == f"attention_forward would run {calls[0].kernel}, this device's fastest kernel for it"


def test_it_changes_nothing(device):
    state, *others = step_arguments(device)
    before, version = state.clone(), state._version
    assert "selective_state_update" in seqfuse.explain("selective_state_update", state, *others).kernel
    assert_same_bits(state, before)
    assert state._version == version

    q, k, v = randn(3, 1, 8, 2, 64, dtype=torch.bfloat16, device=device)
    torch.manual_seed(1)
    seqfuse.explain("attention", q, k, v, dropout=0.5)
    drawn = torch.rand(4, device=device)
    torch.manual_seed(1)
    assert_same_bits(drawn, torch.rand(4, device=device))


def test_other_threads_still_compute():
    x, results = np.ones((2, 8), np.float32), []

    def op(array):
        thread = threading.Thread(target=lambda: results.append(seqfuse.rms_norm(array, eps=0.0)))
        thread.start()
        thread.join()
        seqfuse.layer_norm(array)

    assert len(seqfuse.explain(op, x).calls) == 1
    assert np.allclose(results[0], 1)


def test_it_tells_of_a_copy():
    x = torch.frombuffer(bytearray(65), dtype=torch.float32, offset=1).view(2, 8)
    explanation = seqfuse.explain("rms_norm", x)
    assert explanation.calls[0].copied == ("x",)
    assert "would first copy x" in str(explanation)


def test_bad_calls_raise_and_leave_no_dry_run_behind():
    x = randn(2, 8)
    with pytest.raises(ValueError, match="^op: got 'softmax', expected a function or one of attention, .*ssd"):
        seqfuse.explain("softmax", x)
    with pytest.raises(TypeError, match="^op: got tensor"):
        seqfuse.explain(x)
    with pytest.raises(ValueError, match="reaches no kernel"):
        seqfuse.explain(torch.relu, x)
    with pytest.raises(ValueError, match="^weight: got shape"):
        seqfuse.explain("rms_norm", x, randn(7))
    assert not _calls._dry_runs
    torch.testing.assert_close(seqfuse.rms_norm(x), torch.nn.functional.rms_norm(x, (8,), eps=1e-5))


@needs_two_isas
def test_a_narrower_instruction_set_has_a_reason():
    with seqfuse.override_settings(cpu_isa=seqfuse.cpu_isas()[-1]):
        explanation = seqfuse.explain("rms_norm", randn(2, 8))
    assert "cpu_isa" in explanation.reason
    assert f"because {explanation.reason}" in str(explanation)


def test_the_cpus_staged_step_has_a_reason():
    def reason(size):
        q, k, v = randn(3, 1, 1, 2, size)
        return seqfuse.explain("gated_delta_rule_step", q, k, v, initial_state=randn(1, 2, size, size)).reason

    assert (reason(16), "multiple of 16" in reason(24)) == ("", True)


@pytest.mark.gpu
def test_slower_gpu_kernels_have_reasons():
    def half(*shape):
        return randn(*shape, dtype=torch.bfloat16, device="cuda")

    def reason(op, *arguments):
        return seqfuse.explain(op, *arguments).reason

    assert reason("rms_norm", half(4, 64)) == reason("causal_conv1d", half(1, 8, 64), half(8, 4)) == ""
    assert reason("selective_state_update", *step_arguments("cuda")) == ""
    assert "aligned" in reason("rms_norm", half(4, 63))
    assert "too long" in reason("rms_norm", half(1, 1 << 17))
    assert "aligned" in reason("causal_conv1d", half(1, 8, 63), half(8, 4))
    assert "packets" in reason("causal_conv1d", half(1, 64, 7).mT, half(7, 4))
    assert "dense" in reason("selective_state_update", *step_arguments("cuda", state=24))
    with seqfuse.override_settings(cuda_path="portable"):
        assert "cuda_path" in reason("gated_delta_rule", *half(3, 1, 128, 2, 64))


@needs_two_isas
def test_the_log_prints_each_choice_once(capfd):
    x, isas = randn(2, 8, dtype=torch.float16), [isa for isa in seqfuse.cpu_isas() if isa != "amx"]
    seqfuse.rms_norm(x)
    assert capfd.readouterr().err == ""
    for isa in (isas[0], isas[-1]) * 2:
        with seqfuse.override_settings(log="1", cpu_isa=isa):
            seqfuse.rms_norm(x)
    best, forced = capfd.readouterr().err.splitlines()
    assert best == f"seqfuse: norm_forward on cpu runs sf_norm_forward_f16_{isas[0]}"
    assert forced.startswith(f"seqfuse: norm_forward on cpu runs sf_norm_forward_f16_{isas[-1]}, because the cpu_isa")
