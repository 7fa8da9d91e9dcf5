"""The `seqfuse bench` command. No test here judges a speed."""

import dataclasses
import json
import os

import pytest

from seqfuse.cli import main
from seqfuse.cli.bench import cases, operators, timing
from seqfuse.cli.bench.operators import attention

TINY = ["--shape", "seq=32", "heads=2", "causal=true", "--dtype", "bfloat16"]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_BUDGET_S", 0)
    monkeypatch.setattr(timing, "_GPU_BUDGET_S", 0.001)
    monkeypatch.setattr(timing, "_GPU_PAUSE_S", 0)
    monkeypatch.setattr(timing.Ceilings, "_best_product", lambda self: self._product(64, timing.torch.float32))
    monkeypatch.setattr(timing.Ceilings, "_copy", lambda self: 1e9)


def bench(capsys, *arguments, status=0):
    assert main(["bench", *arguments, "--json"]) == status
    output = capsys.readouterr()
    return json.loads(output.out), output.err


def test_results_are_consistent(device, capsys):
    document, table = bench(capsys, *TINY, "--device", device)
    assert (document["schema_version"], document["machine"]["device"]) == (1, device)
    (result,) = document["results"]
    entries = {entry["by"]: entry for entry in result["entries"]}
    for which, products in (("forward", 2), ("backward", 5)):
        ours = entries["seqfuse"]["passes"][which]
        assert ours["kernels"][0] in table
        assert ours["rate"] * ours["seconds"] == pytest.approx(products * 2 * 2 * 64 * (32 * 33 // 2))
        assert ours["share_of_ceiling"] == pytest.approx(ours["rate"] / document["ceilings"]["flops_per_second"])
        for peer in ("torch-flash", "torch-unfused"):
            theirs = entries[peer]["passes"][which]
            assert theirs["ratio"] == pytest.approx(theirs["seconds"] / ours["seconds"])
            assert entries[peer]["difference"] < 0.02
    assert (entries["seqfuse"]["peak_bytes"] is not None) == (device == "cuda")


@pytest.mark.parametrize("op", operators.names())
def test_every_operator_agrees_with_its_peers(device, capsys, op):
    sizes = [f"{key}=16" for key, value in operators.find(op).shape.items() if value is not None and value > 16]
    document, _ = bench(capsys, "--op", op, "--shape", *sizes, "--dtype", "bfloat16", "--device", device)
    ours, *peers = document["results"][0]["entries"]
    assert ours["status"] == "ok", ours["reason"]
    assert all(entry["difference"] < 0.05 for entry in peers if entry["status"] == "ok")


def test_files_and_a_choice_of_peers(tmp_path):
    files = ["--json", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.svg")]
    pytest.importorskip("matplotlib")
    assert main(["bench", *TINY, "--device", "cpu", "--forward-only", "--peers", "torch-flash", *files]) == 0
    entries = json.loads((tmp_path / "r.json").read_text())["results"][0]["entries"]
    assert {each["by"]: list(each["passes"]) for each in entries} == {
        "seqfuse": ["forward"],
        "torch-flash": ["forward"],
    }
    picture = (tmp_path / "r.svg").read_text()
    assert ">torch-flash<" in picture
    assert f", {entries[1]['passes']['forward']['ratio']:.2f}x<" in picture


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a file that cannot be written")
@pytest.mark.parametrize(("flag", "name"), [("--json", "r.json"), ("--plot", "r.svg")])
def test_results_that_cannot_be_written_are_one_line_of_error(capsys, tmp_path, flag, name):
    if flag == "--plot":
        pytest.importorskip("matplotlib")
    full = tmp_path / name
    full.symlink_to("/dev/full")
    assert main(["bench", *TINY, "--device", "cpu", "--forward-only", "--peers", flag, str(full)]) == 2
    assert capsys.readouterr().err.endswith(f"{flag}: got {full}, which cannot be written: No space left on device\n")


@pytest.mark.parametrize("options", ["window=5", "bias=true", "mask_block=8", "bias=true window=5 causal=true"])
def test_attentions_peers_are_given_the_same_options(device, capsys, options):
    shape = ["--shape", "seq=32", "kv_seq=48", "heads=2", *options.split()]
    document, _ = bench(capsys, *shape, "--dtype", "bfloat16", "--device", device, "--forward-only")
    ours, *peers = document["results"][0]["entries"]
    differences = [entry["difference"] for entry in peers if entry["status"] == "ok"]
    assert ours["status"] == "ok", ours["reason"]
    assert len(differences) >= 2
    assert max(differences) < 0.02


def test_a_peer_may_fail_or_differ_but_seqfuse_may_not_fail(capsys, monkeypatch):
    peers = {"broken": lambda case, q, k, v: 1 / 0, "wrong": lambda case, q, k, v: lambda: q + k + v}
    monkeypatch.setattr(attention, "OPERATOR", dataclasses.replace(attention.OPERATOR, peers=peers))
    _, table = bench(capsys, *TINY, "--device", "cpu")
    assert "broken: FAILED: ZeroDivisionError" in table
    assert "wrong: its output differs" in table
    _, table = bench(capsys, *TINY, "--device", "cpu", "--shape", "seq=8", "heads=3", "kv_heads=2", status=1)
    assert "seqfuse: FAILED: ValueError: k: got 2 heads" in table


@pytest.mark.parametrize("device", ["cpu", "cuda"], ids=["cpu-cases", "gpu-cases"])
def test_stored_cases_have_distinct_names_and_are_listed(capsys, device):
    names = [case.name for case in cases.select([], None, device, ["bfloat16"])]
    assert len(names) == len(set(names)) > 30
    assert main(["bench", "--list", "--device", device, "--dtype", "bfloat16"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == names


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("nothing-*", "CASE"),
        ("--op softmax", "--op"),
        ("--op softmax --shape seq=4", "--op"),
        ("--shape width=3", "--shape"),
        ("--shape seq=-1", "--shape"),
        ("--shape causal=maybe", "--shape"),
        ("attn-small-d64 --shape seq=4", "--shape"),
        ("--threads 0", "--threads"),
        ("--peers nobody", "--peers"),
        ("--plot plot.txt", "--plot"),
        ("--json no/such/folder/r.json", "--json"),
        ("--list --json", "--list"),
    ],
)
def test_bad_flags_are_refused_before_any_timing(capsys, arguments, flag):
    assert main(["bench", *arguments.split()]) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.startswith(f"seqfuse bench: {flag}: got ")
