"""`seqfuse verify`. Times are made up wherever a verdict depends on them."""

import dataclasses
import json

import pytest
import torch

import seqfuse
from seqfuse.cli import host, main
from seqfuse.cli.bench import operators, timing
from seqfuse.cli.bench.operators import Case, attention
from seqfuse.cli.verify import checks, command, measure, meter
from seqfuse.cli.verify.measure import Form, Kernel

SMALL = ["attention", "--shape", "seq=256", "heads=2", "causal=true"]
CEILINGS = {"flops_per_second": 1e14, "bytes_per_second": 1e12}


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    """seqfuse takes 1 ms and all else 5."""
    monkeypatch.setattr(measure, "seconds_of", lambda run, device: 1e-3 if measure.calls_of(run) else 5e-3)
    monkeypatch.setattr(timing.Ceilings, "_best_product", lambda self: CEILINGS["flops_per_second"])
    monkeypatch.setattr(timing.Ceilings, "_copy", lambda self: CEILINGS["bytes_per_second"])


def verify(capsys, *arguments, status=0):
    code = main(["verify", *arguments, "--json"])
    output = capsys.readouterr()
    assert code == status, output.err
    document = json.loads(output.out)
    assert (document["schema_version"], document["passed"]) == (1, status == 0)
    return document["results"][0], " ".join(output.err.split())


def failures(result):
    return {name: check["reason"] for name, check in result["checks"].items() if check["status"] == "fail"}


def replace_ours(monkeypatch, change):
    """Has `change(the real call, *inputs)` stand in for seqfuse's attention."""
    real = attention.OPERATOR

    def ours(case, *inputs):
        return lambda: change(real.ours(case, *inputs), real.reference(case, *inputs))

    monkeypatch.setattr(attention, "OPERATOR", dataclasses.replace(real, ours=ours))


def test_the_five_findings(device, capsys):
    result, text = verify(capsys, *SMALL, "--device", device, "--dtype", "float16")
    ours, unfused, error = result["seqfuse"], result["unfused"], result["error"]
    assert 0 < error["seqfuse"] < error["bound"] < 3e-3
    assert any(
        kernel["name"].startswith("sf_attention_forward") and kernel["name"] in text for kernel in ours["kernels"]
    )
    assert any("softmax" in kernel["name"].lower() for kernel in unfused["kernels"])

    tensor, scores = 256 * 2 * 64 * 2, 2 * 256 * 256 * 2
    assert tensor <= ours["peak_bytes"]["value"]
    assert unfused["peak_bytes"]["value"] >= 2 * scores
    assert 4 * tensor <= ours["moved_bytes"]["value"] < 4 * scores < unfused["moved_bytes"]["value"]
    assert (ours["peak_bytes"]["basis"], ours["moved_bytes"]["basis"]) == ("measured", "estimated")

    assert unfused["ratio"] == result["pytorch_best"]["ratio"] == pytest.approx(5)
    assert result["flops"] == 4 * 2 * 64 * (256 * 257 // 2)
    assert result["share_of_ceiling"] == pytest.approx(result["flops"] / 1e-3 / 1e14)
    assert result["checks"]["speed"]["status"] == ("pass" if device == "cuda" else "skipped")


def test_with_no_arguments_it_covers_every_operator(device, capsys, monkeypatch):
    def small_case(op, device, dtype, stored=command.default_case):
        case = stored(op, device, dtype)
        sizes = {key: 16 for key, value in case.shape.items() if isinstance(value, int) and value > 16}
        return dataclasses.replace(
            case, shape={**case.shape, **sizes, **({"lengths": 40} if "lengths" in case.shape else {})}
        )

    monkeypatch.setattr(command, "default_case", small_case)
    status = main(["verify", "--device", device, "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert {result["case"]["op"]: failures(result) for result in results} == {op: {} for op in operators.names()}
    assert status == 0


@pytest.mark.parametrize(("value", "words"), [(0.25, "the result is wrong"), (torch.nan, "not finite")])
def test_one_wrong_value_fails(device, capsys, monkeypatch, value, words):
    def spoil(ours, reference):
        out = ours()
        out[0, 100, 1, 7] += value
        return out

    replace_ours(monkeypatch, spoil)
    result, text = verify(capsys, *SMALL, "--device", device, status=1)
    assert (list(failures(result)), words in text) == (["error"], True)


def test_an_unfused_path_fails(device, capsys, monkeypatch):
    replace_ours(monkeypatch, lambda ours, reference: reference())
    result, _ = verify(capsys, *SMALL, "--device", device, status=1)
    assert failures(result)["kernels"] == "no kernel of seqfuse's ran"
    assert list(failures(result)) == ["kernels", *["speed"] * (device == "cuda")]


def test_the_profiler_outranks_our_own_record(device, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        replace_ours(patch, lambda ours, reference: (ours(), reference())[1])
        result, _ = verify(capsys, *SMALL, "--device", device, status=1)
        assert failures(result) == {"kernels": "the profiler saw an unfused form run as well"}

    honest = measure.calls_of
    monkeypatch.setattr(measure, "calls_of", lambda run: [dataclasses.replace(c, kernel="sf_x") for c in honest(run)])
    result, _ = verify(capsys, *SMALL, "--device", device, status=1)
    assert failures(result) == {"kernels": "the plan names sf_x, which the profiler did not see"}


def test_an_operator_that_raises_fails(capsys, monkeypatch):
    replace_ours(monkeypatch, lambda ours, reference: 1 / 0)
    result, _ = verify(capsys, *SMALL, "--device", "cpu", status=1)
    assert failures(result) == {"run": "ZeroDivisionError: division by zero"}


def test_a_build_without_the_kernels_fails_and_the_shape_is_not_blamed(capsys, monkeypatch):
    def refuse(ours, reference):
        raise NotImplementedError("this build of seqfuse lacks the GPU kernels of attention")

    replace_ours(monkeypatch, refuse)
    result, _ = verify(capsys, *SMALL, "--device", "cpu", status=1)
    assert "lacks the GPU kernels" in failures(result)["run"]


@pytest.mark.parametrize(
    ("ratio", "flops", "busy", "call", "status", "words"),
    [
        (2.0, 1e10, 1e-3, {}, "pass", ""),
        (1.9, 1e10, 1e-3, {}, "fail", "shares the GPU"),
        (1.9, 1e10, 1e-3, {"copied": ("k",)}, "fail", "copies k"),
        (1.9, 1e10, 1e-3, {"reason": "float32 is untuned"}, "fail", "float32 is untuned"),
        (1.9, 1e10, 1e-4, {}, "fail", "the host is slow"),
        (1.9, 1e8, 1e-3, {}, "skipped", "too small"),
        (None, 1e10, 1e-3, {}, "skipped", "was skipped"),
    ],
)
def test_an_accelerator_must_be_twice_as_fast(ratio, flops, busy, call, status, words):
    ours = Form("seqfuse", seconds=1e-3, kernels=[Kernel("sf_x", 1, busy)])
    calls = [
        seqfuse.Call(
            **{"op": "x", "kernel": "sf_x", "flops": flops, "bytes": 1, "workspace_bytes": 0, "copied": ()} | call
        )
    ]
    case = Case("custom", "attention", "cuda", "float16", {})
    check = checks.judge_speed(case, ours, Form("unfused", ratio=ratio), calls, CEILINGS)
    assert (check.status, words in (check.reason or "")) == (status, True)


class TestMemory:
    """On a machine with 1.5 MiB free. The scores of 256 tokens are 0.5 MiB for each batch item, or 1 in float64."""

    @pytest.fixture(autouse=True)
    def _little_memory(self, monkeypatch):
        monkeypatch.setattr(meter, "_UNCHECKED_BYTES", 0)
        monkeypatch.setattr(meter, "available_memory", lambda: 3 << 19)

    def test_a_baseline_that_would_not_fit_is_skipped(self, capsys):
        result, text = verify(capsys, *SMALL, "batch=2", "--device", "cpu")
        assert result["unfused"]["skipped"].startswith("it would not fit in memory")
        assert (result["unfused"]["ratio"], result["pytorch_best"]["by"]) == (None, "torch-flash")
        assert result["checks"]["error"]["status"] == "pass"
        assert "the unfused form was skipped" in text
        assert "at batch=1 seq=128, for float64 to fit" in text

    def test_a_default_case_is_sized_for_the_device(self, capsys, monkeypatch):
        monkeypatch.setitem(
            command._CASES["cpu"], "attention", ("*", {"batch": 4, "seq": 256, "heads": 2, "kv_heads": 2})
        )
        result, _ = verify(capsys, "attention", "--device", "cpu")
        assert (result["case"]["shape"]["batch"], result["unfused"]["skipped"]) == (1, None)

    def test_inputs_that_would_not_fit_are_refused(self, capsys):
        assert main(["verify", "--shape", "seq=2000000000", "--device", "cpu"]) == 2
        assert "--shape: attention cannot take it" in capsys.readouterr().err


def test_the_page(tmp_path, capsys):
    verify(capsys, *SMALL, "--device", "cpu", "--html", str(tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text()
    assert (page.count('class="timeline"'), page.count("<circle"), page.count('class="roof"')) == (2, 1, 1)
    assert all(words in page for words in ("PASS", "sf_attention_forward", "aten::softmax"))


def test_an_operator_after_json_is_no_file(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(["verify", "--json", "norm", "--shape", "rows=4", "--device", "cpu"]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["case"]["op"] == "norm"


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("softmax", "OP"),
        ("norm --shape seq=4", "--shape"),
        ("--shape seq=8 heads=3 kv_heads=2", "--shape"),
        ("--shape seq=8 dim=1000", "--shape"),
        ("selective_state_update --shape channels=8 heads=3", "--shape"),
        ("--html no/such/folder/page.html", "--html"),
        ("--html same --json same", "--html"),
    ],
)
def test_bad_usage(capsys, arguments, flag):
    assert main(["verify", *arguments.split(), "--device", "cpu"]) == 2
    assert capsys.readouterr().err.startswith(f"seqfuse verify: {flag}: ")


def test_memory_is_known_without_linuxs_files(monkeypatch):
    """macOS has neither /proc nor a count of its free pages."""
    pages = {"SC_PHYS_PAGES": 1000, "SC_PAGE_SIZE": 4096}
    monkeypatch.setattr(host.os, "sysconf", pages.__getitem__)
    monkeypatch.setattr(host, "_field", lambda path, key: "")
    assert (host.total_memory(), host.available_memory()) == (4096000, 2048000)
    monkeypatch.setattr(host, "_container_limit", lambda: 1 << 20)
    assert (host.total_memory(), host.available_memory()) == (1 << 20, 1 << 19)
