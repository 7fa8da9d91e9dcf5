"""What surrounds the operators: imports, records of calls, warnings, settings and the peers' import names."""

import importlib
import importlib.util
import os
import subprocess
import sys
import warnings

import pytest
import torch

import seqfuse
from attention_cases import Problem
from seqfuse import _calls


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_importing_needs_no_array_library():
    code = "import sys; sys.modules.update(torch=None, numpy=None); import seqfuse.cli; print(seqfuse.__version__)"
    assert run_python(code).stdout == seqfuse.__version__ + "\n"


def test_numpy_arrays_need_no_torch_and_settings_start_from_the_environment():
    code = "import sys, numpy, seqfuse; x = numpy.ones((1, 2, 1, 8), 'f4'); print(seqfuse.attention(x, x, x).sum())"
    isa = seqfuse.cpu_isas()[-1]
    result = run_python(code + "; print('torch' in sys.modules)", SEQFUSE_TRACE="1", SEQFUSE_CPU_ISA=isa)
    assert result.stdout.split() == ["16.0", "False"]
    assert "seqfuse: attention_forward device=cpu" in result.stderr
    assert isa in result.stderr


class TestRecords:
    def test_a_record_names_the_kernel_and_counts_the_work(self, backend):
        problem = Problem(10, 30, device=backend.device)
        with seqfuse.record_calls() as calls:
            problem.run(*problem.tensors())
        forward, backward = calls
        assert (forward.op, backward.op) == ("attention_forward", "attention_backward")
        assert all(call.kernel.startswith("sf_attention") for call in calls)
        assert backend.is_cuda or all(backend.name in call.kernel for call in calls)
        assert (forward.flops, backward.flops) == (4 * 4 * 10 * 30 * 64, 10 * 4 * 10 * 30 * 64)
        assert forward.bytes == 4 * (2 * 64 * 2 * (10 + 30) + 4 * 10)

    def test_recordings_nest_and_end(self):
        inputs = Problem(2, 2).tensors()[:3]
        with seqfuse.record_calls() as outer:
            with seqfuse.record_calls() as inner:
                seqfuse.attention(*inputs)
            seqfuse.attention(*inputs)
        seqfuse.attention(*inputs)
        assert (len(outer), len(inner)) == (2, 1)

    def test_explanations_nest_and_end(self):
        x, inner = torch.ones(2, 8), []

        def op(x):
            inner.extend(seqfuse.explain("rms_norm", x).calls)
            seqfuse.causal_conv1d(x[None], x)

        with seqfuse.record_calls() as calls:
            outer = seqfuse.explain(op, x).calls
            seqfuse.layer_norm(x)
        ops = [[call.op for call in each] for each in (inner, outer, calls)]
        assert ops == [["norm_forward"], ["causal_conv1d_forward"], ["norm_forward"]]


def unreadable(tensor):
    """A tensor of the same shape that kernels must copy. The CPU's read any strides, but no odd address."""
    if tensor.is_cuda:
        return tensor.repeat_interleave(2, dim=3)[..., ::2]
    return torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1).view(tensor.shape)


class TestCopies:
    @pytest.fixture(autouse=True)
    def _nothing_warned_yet(self, monkeypatch):
        monkeypatch.setattr(_calls, "_warned", set())

    def test_an_input_warns_once_and_is_always_recorded(self, device):
        q, k, v, _ = Problem(4, 4, device=device).tensors()
        k = unreadable(k)
        with seqfuse.record_calls() as calls, pytest.warns(seqfuse.LayoutWarning, match="copies k: got ") as caught:
            _ = [seqfuse.attention(q.requires_grad_(), k, v) for _ in range(2)]
        assert [warning.filename for warning in caught] == [__file__]
        assert [call.copied for call in calls] == [("k",), ("k",)]

    def test_an_upstream_gradient_is_recorded_and_traced_but_does_not_warn(self, device, capfd):
        q, k, v, dout = Problem(4, 4, device=device).tensors()
        with seqfuse.record_calls() as calls, seqfuse.override_settings(trace="1"), warnings.catch_warnings():
            warnings.simplefilter("error", seqfuse.LayoutWarning)
            seqfuse.attention(q.requires_grad_(), k, v).backward(unreadable(dout))
        assert [call.copied for call in calls] == [(), ("dout",)]
        assert "seqfuse: attention_backward copies dout: got " in capfd.readouterr().err


class TestSettings:
    def test_an_override_is_undone_even_if_a_later_one_is_refused(self):
        before, isa = seqfuse.get_setting("cpu_isa"), seqfuse.cpu_isas()[-1]
        with seqfuse.override_settings(cpu_isa=isa):
            assert seqfuse.get_setting("cpu_isa") == isa
        with pytest.raises(ValueError, match="expected one of 0, 1"), seqfuse.override_settings(cpu_isa=isa, trace="x"):
            pass
        assert seqfuse.get_setting("cpu_isa") == before

    def test_bad_names_and_values(self):
        for call in (seqfuse.get_setting, lambda name: seqfuse.set_setting(name, "1")):
            with pytest.raises(ValueError, match='^name: got "speed", expected one of .*cpu_isa.*, forms$'):
                call("speed")
        with pytest.raises(TypeError, match="^trace: got True, expected a string"):
            seqfuse.set_setting("trace", True)


class TestCompat:
    @pytest.fixture
    def installed_peer(self, tmp_path, monkeypatch):
        (tmp_path / "flash_attn.py").write_text("original = True")
        monkeypatch.syspath_prepend(tmp_path)
        yield
        seqfuse.compat.disable()
        sys.modules.pop("flash_attn", None)

    def test_every_name_imports(self, peers):
        assert {"flash_attn", "flash_attn_interface"} <= set(seqfuse.compat.names())
        for name in seqfuse.compat.names():
            assert importlib.import_module(name).__file__.startswith(os.path.dirname(seqfuse.compat.__file__))
        seqfuse.compat.enable()  # again, with all of them imported
        assert importlib.util.find_spec("_options") is None

    def test_ours_wins_over_an_installed_peer_until_disabled(self, installed_peer):
        seqfuse.compat.enable()
        assert not hasattr(importlib.import_module("flash_attn"), "original")
        seqfuse.compat.disable()
        assert importlib.import_module("flash_attn").original

    def test_only_the_named_packages(self, installed_peer):
        seqfuse.compat.enable("flash_attn_interface")
        assert importlib.import_module("flash_attn").original
        assert importlib.import_module("flash_attn_interface").flash_attn_func

    def test_a_peer_that_is_already_imported_raises(self, installed_peer):
        importlib.import_module("flash_attn")
        with pytest.raises(RuntimeError, match="^flash_attn is already imported"):
            seqfuse.compat.enable()

    def test_an_unknown_name(self):
        with pytest.raises(ValueError, match="^packages: got 'torch', expected any of .*flash_attn"):
            seqfuse.compat.enable(torch.__name__)
