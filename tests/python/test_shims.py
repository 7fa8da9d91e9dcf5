"""`seqfuse shims`, and what is said of the peers' names that seqfuse does not cover."""

import importlib
import importlib.util
import json
from pathlib import Path

import pytest

import seqfuse
from environments import Environment
from seqfuse.compat._shims import SHIMS

PROBE = """
import importlib.metadata as metadata, json, sys
sys.dont_write_bytecode, sys.pycache_prefix = False, None
import causal_conv1d, seqfuse
from causal_conv1d.causal_conv1d_interface import causal_conv1d_fn
assert causal_conv1d.causal_conv1d_fn is causal_conv1d_fn
seqfuse.compat.enable()  # a shim's module is no obstacle
owners = metadata.packages_distributions()
print(json.dumps({name: [(each, metadata.version(each)) for each in owners[name]] for name in seqfuse.compat.names()}))
"""


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


def test_shims_meet_imports_and_metadata_checks_and_leave_nothing_behind(environment):
    before = environment.contents()
    for _ in range(2):
        assert environment.shims("install").returncode == 0
    assert json.loads(environment.output("-c", PROBE)) == {
        "causal_conv1d": [["causal-conv1d", "1.6.1+seqfuse"]],
        "causal_conv1d_cuda": [["causal-conv1d", "1.6.1+seqfuse"]],
        "fla": [["flash-linear-attention", "0.5.2+seqfuse"]],
        "flash_attn": [["flash-attn", "2.8.4+seqfuse"]],
        "flash_attn_interface": [["flash-attn-3", "3.0.0+seqfuse"]],
        "mamba_ssm": [["mamba-ssm", "2.3.2.post1+seqfuse"]],
        "selective_scan_cuda": [["mamba-ssm", "2.3.2.post1+seqfuse"]],
    }
    assert list(environment.site.glob("__pycache__/causal_conv1d.*"))
    assert environment.shims("remove", "Flash_Attn").stdout == "removed flash-attn\n"
    states = dict(line.split()[:2] for line in environment.shims("list").stdout.splitlines())
    assert states == dict.fromkeys(SHIMS, "shim") | {"flash-attn": "not"}
    assert environment.shims("remove").returncode == 0
    assert environment.contents() == before


def test_pip_counts_a_shim_as_the_package_and_can_uninstall_it(environment):
    pytest.importorskip("pip")
    before = environment.contents()
    environment.shims("install", "mamba-ssm")
    pip = "-m", "pip", "--disable-pip-version-check"
    assert "already satisfied" in environment.output(*pip, "install", "--no-index", "--no-deps", "mamba_ssm>=2.2")
    environment.output(*pip, "uninstall", "--yes", "mamba-ssm")
    assert environment.contents() == before


@pytest.mark.parametrize(
    ("name", "path", "text"),
    [
        ("flash-attn", "flash_attn-2.7.0.dist-info/METADATA", "Name: flash_attn\nVersion: 2.7.0\n"),
        ("flash-attn-3", "flash_attn_interface.py", "real = True\n"),
        ("flash-linear-attention", "fla/__init__.py", ""),  # as the distribution fla-core installs it
    ],
    ids=["metadata", "module", "package"],
)
def test_a_real_install_is_neither_replaced_nor_removed(environment, name, path, text):
    (environment.site / path).parent.mkdir(exist_ok=True)
    (environment.site / path).write_text(text)
    before = environment.contents()
    done = environment.shims("install")
    assert done.returncode == 2
    assert f"{name} is already installed" in done.stderr
    assert done.stderr.partition("shims install")[2].split() == [each for each in SHIMS if each != name]
    assert environment.shims("remove").returncode == 0
    assert environment.contents() == before


def test_an_unknown_name_installs_nothing(environment):
    before = environment.contents()
    done = environment.shims("install", "flash-attn", "xformers")
    assert done.returncode == 2
    assert "NAME: got 'xformers', expected any of flash-attn, " in done.stderr
    assert environment.contents() == before


def test_a_shim_that_cannot_be_finished_is_taken_back(tmp_path, monkeypatch):
    write = Path.write_bytes

    def until_the_disk_is_full(path, content):
        if path.name == "RECORD":
            raise OSError("no space")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", until_the_disk_is_full)
    with pytest.raises(OSError, match="no space"):
        SHIMS["mamba-ssm"].install(tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_shims_cover_every_name_at_the_release_that_it_follows(peers):
    assert sorted(module for shim in SHIMS.values() for module in shim.modules) == seqfuse.compat.names()
    for shim in SHIMS.values():
        assert getattr(importlib.import_module(shim.modules[0]), "__version__", shim.release) == shim.release


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("import fla.models.gla", "fla.models"),
        ("from mamba_ssm.modules.mamba3 import Mamba3", "mamba_ssm.modules.mamba3"),
        ("from mamba_ssm import Mamba3", "mamba_ssm.Mamba3"),
        ("from fla.ops.gated_delta_rule import chunk_gla", "fla.ops.gated_delta_rule.chunk_gla"),
    ],
)
def test_a_name_that_is_not_covered_says_so(peers, statement, name):
    with pytest.raises(ImportError, match=f"is served by seqfuse here, which does not cover {name}$"):
        exec(statement, {})


def test_probes_for_such_a_name_answer_no(peers):
    assert importlib.util.find_spec("flash_attn.cute") is None
    assert not hasattr(importlib.import_module("mamba_ssm"), "Mamba3")
