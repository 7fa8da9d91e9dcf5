"""Around the PyTorch forms: which calls take them, the evidence of it, errors, memory and compilers."""

import json
import warnings
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import seqfuse
from attention_options import Case
from cache_cases import step_inputs
from compile_cases import assert_compiles
from conv_cases import make_case
from form_cases import FORM, through_forms
from helpers import assert_same_bits, changed, randn, run_with_gradients
from layouts import VIEWS
from matrix_scan_cases import DELTA_RULE, SSD
from scan_cases import scan_inputs, upstream_for
from seqfuse import _calls, _forms, _native
from seqfuse._forms import devices, dispatch
from seqfuse.cli import main
from seqfuse.cli.bench import operators
from seqfuse.cli.verify import checks, report
from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops.attention import attention_gradients

FORCED = 'the forms setting is "always"'
ENDS = torch.tensor([0, 5, 3], dtype=torch.int32)


def attention_inputs(**options):
    inputs = Case(9, 12, 8, **options).arguments()
    del inputs["dout"]
    return inputs


def test_every_entry_point_has_a_form():
    entries = {
        name for name, each in vars(_native).items() if type(getattr(each, "__self__", 0)).__name__ == "PyCapsule"
    }
    assert entries == set(dispatch.FORMS)


def test_it_warns_once_and_leaves_evidence(monkeypatch, capfd):
    monkeypatch.setattr(_calls, "_warned", set())
    x = randn(3, 8)
    with seqfuse.record_calls() as calls, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with seqfuse.override_settings(forms="always", trace="1", log="1"):
            assert f"would run {FORM}, because {FORCED}" in str(seqfuse.explain("rms_norm", x))
            assert not caught
            seqfuse.rms_norm(x), seqfuse.layer_norm(x)
        seqfuse.rms_norm(x)
    assert [(each.category, each.filename) for each in caught] == [(seqfuse.UnfusedWarning, __file__)]
    assert FORCED in str(caught[0].message)
    assert [call.kernel == FORM for call in calls] == [True, True, False]
    assert (calls[0].reason, calls[0].flops, calls[0].bytes) == (FORCED, calls[2].flops, calls[2].bytes)
    printed = capfd.readouterr().err
    assert (printed.count(f"kernel={FORM}"), printed.count(f"runs {FORM}, because {FORCED}")) == (2, 1)


def test_the_setting_refuses_other_values_and_leaves_numpy_to_the_kernels():
    with pytest.raises(ValueError, match='^forms: got "1", expected one of auto, always'):
        seqfuse.set_setting("forms", "1")
    with through_forms() as calls:
        seqfuse.rms_norm(randn(3, 8).numpy())
    assert calls[0].kernel != FORM


@pytest.mark.parametrize(
    ("device", "hip", "name"), [("mps", None, "mps"), ("npu", None, "npu"), ("cuda", "6.4", "ROCm")]
)
def test_other_devices_take_the_forms_unasked(monkeypatch, device, hip, name):
    class Elsewhere(torch.Tensor):
        is_cpu, is_cuda = False, device == "cuda"
        __torch_function__ = torch._C._disabled_torch_function_impl

    Elsewhere.device = type("Device", (), {"type": device, "__str__": lambda _: device})()
    x, empty = randn(3, 8), FRAMEWORK.empty
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(dispatch, "_without_autocast", lambda _: torch.no_grad())  # this torch knows no "npu"
    monkeypatch.setattr(FRAMEWORK, "empty", lambda like, *rest: empty(x, *rest).as_subclass(type(like)))
    monkeypatch.setattr(_calls, "_warned", set())
    try:
        if hip:
            _forms.admit_other_devices()  # as importing seqfuse's torch module does in a ROCm build
        with pytest.warns(seqfuse.UnfusedWarning, match=f"no kernels for {name} devices"):
            out = seqfuse.rms_norm(x.as_subclass(Elsewhere))
        with seqfuse.record_calls() as calls:
            torch.testing.assert_close(out.as_subclass(torch.Tensor), seqfuse.rms_norm(x))
        assert calls[0].kernel != FORM
        with pytest.raises(ValueError, match=f"^weight: got device cpu, expected {device}"):
            seqfuse.rms_norm(x.as_subclass(Elsewhere), x[0])
    finally:
        _forms._other_devices = False
        _forms.set_setting("auto")


def test_trace_and_verify_call_them_unfused(capsys, monkeypatch):
    monkeypatch.setattr(checks.measure, "seconds_of", lambda *_: 1e-3)
    monkeypatch.setattr(checks.Ceilings, "_best_product", lambda _: 1e12)
    monkeypatch.setattr(checks.Ceilings, "_copy", lambda _: 1e10)
    with through_forms():
        with seqfuse.trace() as trace:
            seqfuse.attention(**attention_inputs())
        assert main(["verify", "norm", "--shape", "rows=4", "--device", "cpu", "--json"]) == 1
    assert [(site.op, site.fused, site.reason) for site in trace.sites] == [("attention", False, FORCED)]
    verdicts = json.loads(capsys.readouterr().out)["results"][0]["checks"]
    assert (verdicts["error"]["status"], verdicts["kernels"]["reason"]) == ("pass", f"it ran unfused, because {FORCED}")


def test_verify_on_another_device(capsys):
    shape = {**operators.find("norm").shape, "rows": 4}
    with through_forms():  # to torch "cpu:0" is the CPU, and to verify it is not
        result = checks.verify(operators.Case("", "norm", "cpu:0", "bfloat16", shape), None, False, lambda _: None)
    assert [check.status for check in result.checks.values()] == ["pass", "pass", "fail", "skipped"]
    assert "against float64" in report.text(result, {})
    assert "it ran unfused" in report.html([result], "", "", {})
    if not devices.is_available("npu"):
        assert main(["verify", "--device", "npu"]) == 2
        assert "--device: got npu, but torch sees none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "draw", "changes"),
    [
        ("attention", attention_inputs, {"k": randn(2, 12, 2, 8)}),
        ("attention", attention_inputs, {"v": randn(2, 11, 2, 8).bfloat16()}),
        ("attention", attention_inputs, {"q": randn(2, 9, 4, 8).double()}),
        ("attention", attention_inputs, {"dropout": 1.5}),
        ("attention", attention_inputs, {"mask": torch.ones(9, 12)}),
        ("attention", attention_inputs, {"sinks": [1.0]}),
        ("attention", attention_inputs, {"key_lengths": torch.tensor([3, 13])}),
        ("attention", attention_inputs, {"key_starts": torch.tensor([3, 13])}),
        ("attention", attention_inputs, {"page_table": torch.tensor([[0, 1], [1, 2]])}),
        ("attention", lambda: attention_inputs(packed="qk"), {"cu_seqlens_k": ENDS}),
        ("gated_delta_rule", lambda: DELTA_RULE.inputs("cpu"), {"g": randn(2, 70, 3)}),
        ("ssd", lambda: SSD.inputs("cpu", lengths=[1, 2]), {"cu_seqlens": ENDS + 1}),
        ("selective_scan", lambda: scan_inputs("cpu", lengths=[1, 2]), {"cu_seqlens": 99 * ENDS.sort().values}),
        ("causal_conv1d", lambda: make_case("cpu")[0], {"weight": randn(12, 9)}),
        ("rms_norm", lambda: {"x": randn(2, 8)}, {"group_size": 3}),
        *(
            ("causal_conv1d_update", lambda: {"x": randn(2, 4), "state": randn(3, 4, 3), "weight": randn(4, 4)}, slots)
            for slots in ({"state_indices": torch.tensor([1, 1])}, {"state_indices": torch.tensor([0, 3])})
        ),
    ],
)
def test_errors_are_those_of_the_cpu(name, draw, changes):
    function, inputs = getattr(seqfuse, name), draw() | changes
    with pytest.raises((ValueError, TypeError, NotImplementedError)) as expected:
        function(**inputs)
    with through_forms(), pytest.raises(expected.type) as actual:
        function(**inputs)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("cache_lengths", [5, 0, 38]),
        ("cache_rows", [0, 1, 9]),
        ("cache_rows", [1, 0, 1]),
        ("offsets", [0, 0, 99]),
        ("page_table", [[0], [99], [1]]),
    ],
)
def test_a_refused_append_writes_nothing(name, values):
    inputs = step_inputs("cpu", slots=40 if name == "page_table" else "rows") | {name: torch.tensor(values)}
    before = inputs["k_cache"].clone()
    with pytest.raises(ValueError) as expected:
        seqfuse.attention_with_cache(**inputs)
    with through_forms(), pytest.raises(ValueError) as actual:
        seqfuse.attention_with_cache(**inputs)
    assert str(actual.value) == str(expected.value)
    assert_same_bits(inputs["k_cache"], before)


def test_vmap_is_refused():
    with through_forms(), pytest.raises(ValueError, match="^x: got a tensor without storage"):
        torch.vmap(seqfuse.rms_norm)(randn(2, 3, 8))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_layout_is_read_without_a_warning(view):
    inputs = changed(DELTA_RULE.inputs("cpu", length=6, sizes=(8, 8)), view, ["q", "v", "g", "initial_state"])
    with through_forms() as calls, warnings.catch_warnings():
        warnings.simplefilter("error", seqfuse.LayoutWarning)
        DELTA_RULE.check(inputs)
    assert [call.copied for call in calls] == [(), ()]


def test_attention_gives_the_share_of_some_keys_as_ring_attention_needs():
    q, k, v, dout = (randn(1, 12, 2, 8) for _ in range(4))
    saved = q, k[:, :5], v[:, :5], *seqfuse.attention(q, k, v, return_lse=True)
    expected = attention_gradients(FRAMEWORK, saved, (dout, None), False, None, 0.0, False)
    with through_forms():
        torch.testing.assert_close(
            attention_gradients(FRAMEWORK, saved, (dout, None), False, None, 0.0, False), expected
        )


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once, of those that operators allocated, autograd's included."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func._schema.returns[0].alias_info:
            storage = result.untyped_storage()
            self.alive[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.alive.pop, id(storage), None)
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


def _attention(length):
    inputs = {name: randn(1, length, 1, 8, dtype=torch.bfloat16) for name in "qkv"}
    return seqfuse.attention, inputs, {"out": inputs["q"]}


def _matrix_scan(scan, length):
    inputs = scan.inputs("cpu", batch=1, length=length, sizes=(16, 16))
    return scan.function, inputs, scan.upstream(inputs)


def _selective_scan(length):
    inputs = scan_inputs("cpu", 1, 16, length, 16)
    return seqfuse.selective_scan, inputs, upstream_for(inputs)


@pytest.mark.parametrize(
    ("draw", "per_token"),
    [
        (_attention, 2 * 8 * 4),  # dk and dv in float32
        (lambda length: _matrix_scan(DELTA_RULE, length), 4 * 16 * 16 * 4 // 64),  # a state for each span
        (lambda length: _matrix_scan(SSD, length), 4 * 16 * 16 * 4 // 64),
        (_selective_scan, 16 * 16 * 4 // 64),
    ],
    ids=["attention", "delta_rule", "ssd", "selective_scan"],
)
def test_memory_grows_by_no_more_than_is_documented(draw, per_token, monkeypatch):
    def peak(length):
        memory = PeakMemory()

        def watched(call, form):
            with memory:
                form(call)

        with through_forms(elements=1 << 14), monkeypatch.context() as patch:
            for op, form in dispatch.FORMS.items():
                patch.setitem(dispatch.FORMS, op, lambda call, form=form: watched(call, form))
            run_with_gradients(*draw(length))
        return memory.peak

    assert 0 < peak(384) - peak(256) <= 128 * per_token


def test_under_a_compiler():
    inputs = SSD.inputs("cpu", batch=1, length=130, sizes=(4, 4))
    tensors = tuple(inputs[name].requires_grad_() for name in ("x", "dt", "A", "B", "C"))
    with through_forms() as calls:
        assert_compiles(lambda *each: seqfuse.ssd(*each, dt_softplus=True), tensors)
    assert [call.kernel for call in calls] == [FORM] * 4
