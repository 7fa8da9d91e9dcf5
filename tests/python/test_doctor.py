"""`seqfuse doctor`, on installs that are broken on purpose: stand-ins for torch, the peers, the driver and CANN."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch

from seqfuse import _native
from seqfuse.cli import main
from seqfuse.cli.doctor import survey
from seqfuse.compat._shims import SHIMS

DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static int number(const char* name) { return atoi(getenv(name)); }
int cuDriverGetVersion(int* version) { *version = number("FAKE_CUDA"); return 0; }
int cuInit(int flags) { return number("FAKE_STATUS"); }
int cuGetErrorName(int status, const char** name) {
  *name = status == 100 ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
  return 0;
}
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strcpy(name, "Test GPU"); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = (size_t)24 << 30; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75 ? number("FAKE_ARCH") / 10 : number("FAKE_ARCH") % 10;
  return 0;
}
"""
TORCH = """
from types import SimpleNamespace as Names
__version__ = {version!r}
version = Names(cuda={cuda!r})
cuda = Names(is_available=lambda: {usable}, device_count=lambda: 1, get_arch_list=lambda: {archs})
get_num_threads = lambda: 3
bfloat16 = None
class Tensor:
    def __getattr__(self, name): return (lambda: 1.0) if name == "item" else (lambda: self)
ones = lambda *shape, dtype: Tensor()
"""
UNDEFINED = (
    "flash_attn_2_cuda.cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs"
)
BINDING = 'def causal_conv1d_fwd(): "causal_conv1d_fwd({}) -> torch.Tensor"'
DIRECT_CALL = """
import causal_conv1d_cuda
def forward(x): return causal_conv1d_cuda.causal_conv1d_fwd(x, x, x, None, None, None, True)
"""
GUARDED_IMPORT = """
try:
    from causal_conv1d.cpp_functions import causal_conv1d_fwd_function
except ImportError:
    causal_conv1d_fwd_function = None
"""


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", str(folder / "libcuda.so.1")]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return folder


class Machine:
    """Starts with a sound torch, a driver that shows no GPU, and nothing else."""

    def __init__(self, root, driver_folder, monkeypatch, capsys):
        self.root, self.site, self.monkeypatch, self.capsys = root, root / "site", monkeypatch, capsys
        standard = sysconfig.get_path("stdlib")
        monkeypatch.setattr(sys, "path", [str(self.site), standard, os.path.join(standard, "lib-dynload")])
        monkeypatch.setattr(survey, "ROOT", root)
        self.build("13.0", "80 90")
        for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ASCEND_OPP_PATH", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        self.set(LD_LIBRARY_PATH=driver_folder, FAKE_CUDA=13000, FAKE_STATUS=100, PYTHONDONTWRITEBYTECODE=1)
        self.write("site/seqfuse.py", "rms_norm = lambda x: x")
        self.package("triton", "3.6.0")
        self.torch()

    def set(self, **variables):
        for name, value in variables.items():
            self.monkeypatch.setenv(name, str(value))

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def package(self, name, version, code="", distribution=None):
        self.remove(name)
        self.write(f"site/{name}/__init__.py", code)
        distribution = distribution or name
        self.write(f"site/{distribution}-{version}.dist-info/METADATA", f"Name: {distribution}\nVersion: {version}\n")

    def remove(self, name):
        for folder in (*self.site.glob(name), *self.site.glob(f"{name}-*")):
            shutil.rmtree(folder)

    def torch(self, version="2.11.0", cuda="13.0", usable=False, archs=("sm_80", "sm_90")):
        self.package("torch", version, TORCH.format(version=version, cuda=cuda, usable=usable, archs=list(archs)))

    def gpu(self, arch=90, driver=13000, **torch):
        self.set(FAKE_STATUS=0, FAKE_ARCH=arch, FAKE_CUDA=driver)
        self.torch(**{"usable": True, **torch})

    def build(self, cuda, archs):
        for name, value in (("cuda_version", cuda), ("cuda_archs", archs), ("cuda_images", cuda and "norm/forward")):
            self.monkeypatch.setattr(_native, name, value)

    def mamba(self, interface):
        self.package("mamba_ssm", "2.2.4", "import mamba_ssm.ops.selective_scan_interface")
        self.write("site/mamba_ssm/ops/selective_scan_interface.py", interface)

    def ascend(self, torch_npu="2.11.0.post1", code=""):
        home = self.root / "usr/local/Ascend/ascend-toolkit/latest"
        self.write("dev/davinci0")
        self.write("usr/local/Ascend/driver/version.info", "Version=25.2.0\n")
        self.write(home / "aarch64-linux/ascend_toolkit_install.info", "package_name=toolkit\nversion=8.3.RC1\n")
        self.set(ASCEND_HOME_PATH=home, ASCEND_OPP_PATH=home / "opp")
        self.package("torch_npu", torch_npu, code)

    def doctor(self, *expected):
        """Runs it, and holds it to these problems: "id" for an error, "id?" for a warning."""
        sys.path_importer_cache.pop(str(self.site), None)
        status = main(["doctor", "--json"])
        output = self.capsys.readouterr()
        report = json.loads(output.out)
        assert [each["id"] + "?" * (each["severity"] == "warning") for each in report["problems"]] == list(expected)
        assert (status, report["passed"]) == ((0, True) if all(each.endswith("?") for each in expected) else (1, False))
        assert all(each["cause"] and each["fix"] in output.err for each in report["problems"])
        self.report = report
        return report["problems"][0] if expected else None


@pytest.fixture
def machine(tmp_path, driver_folder, monkeypatch, capsys):
    return Machine(tmp_path, driver_folder, monkeypatch, capsys)


def test_this_machine(device, capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["schema_version"], report["command"]) == (1, "doctor")
    assert (report["torch"]["status"], report["torch"]["version"]) == ("ok", torch.__version__)
    assert [gpu["name"] for gpu in report["gpus"]] == list(
        map(torch.cuda.get_device_name, range(report["torch"]["gpus"]))
    )
    assert device == "cpu" or report["gpus"][0]["kernels"]


@pytest.mark.parametrize(("arch", "kernels"), [(90, ["hopper", "portable"]), (89, ["portable"]), (120, ["ptx"])])
def test_a_sound_machine_with_a_gpu(machine, arch, kernels):
    machine.gpu(arch, archs=["sm_80", "sm_90", "sm_120"])
    machine.doctor()
    assert [(gpu["kernels"], gpu["memory_bytes"]) for gpu in machine.report["gpus"]] == [(kernels, 24 << 30)]
    assert (machine.report["driver"]["cuda"], machine.report["torch"]["threads"]) == ("13.0", 3)


def test_a_cpu_without_any_of_the_instruction_sets(machine, monkeypatch):
    monkeypatch.setattr(_native, "cpu_isas", "")
    assert "SSE4.2" in machine.doctor("cpu_unsupported")["cause"]
    assert (machine.report["cpu"]["isas"], machine.report["cpu"]["isa"]) == ([], None)


def test_torch_missing_old_or_broken(machine):
    machine.remove("torch")
    assert machine.doctor("torch_missing?")["fix"] == "pip install torch"
    machine.torch("2.1.2")
    machine.doctor("torch_too_old")
    machine.package("torch", "2.11.0", "raise ImportError('libcusparse.so.12: undefined symbol: __nvJitLinkComplete')")
    machine.package("flash_attn", "2.8.3", "import torch")
    assert "nvJitLink" in machine.doctor("library_mismatch")["cause"]
    machine.remove("flash_attn")
    machine.package("torch", "2.11.0", "import os; os.abort()")
    assert machine.doctor("import_crashed")["subject"] == "torch"


def test_torch_against_the_gpu(machine):
    machine.gpu(version="2.11.0+cpu", cuda=None)
    assert "Test GPU" in machine.doctor("torch_cpu_only")["summary"]
    machine.gpu(usable=False)
    machine.doctor("torch_cannot_use_gpu")
    machine.gpu(120)
    assert "sm_120" in machine.doctor("torch_lacks_arch")["cause"]
    machine.gpu()
    machine.remove("triton")
    machine.doctor("triton_missing?")


def test_the_driver(machine):
    machine.set(CUDA_VISIBLE_DEVICES="")
    machine.doctor("gpus_hidden?")
    machine.set(FAKE_STATUS=803)
    assert machine.doctor("driver_failed")["fix"] == "sudo reboot"
    machine.gpu(driver=12020, usable=False)
    problem = machine.doctor("driver_too_old")
    assert ("up to 12.2" in problem["cause"], "580" in problem["fix"]) == (True, True)
    machine.torch(cuda="12.8", usable=True)
    assert "seqfuse was built with CUDA 13.0" in machine.doctor("driver_too_old")["cause"]
    machine.build("12.8", "80")
    machine.doctor()  # a driver runs every minor release of its CUDA

    machine.write("lib/libcuda.so.1")
    machine.set(LD_LIBRARY_PATH=machine.root / "lib")
    machine.doctor()
    machine.write("sys/bus/pci/devices/0/vendor", "0x10de\n")
    machine.write("sys/bus/pci/devices/0/class", "0x030200\n")
    machine.doctor("driver_missing?")


def test_this_build_against_the_gpu(machine):
    machine.gpu(75, archs=["sm_75"])
    machine.doctor("gpu_too_old")
    machine.gpu(86)
    machine.build("13.0", "90")
    assert "ARCHS=86" in machine.doctor("build_lacks_arch")["fix"]
    machine.build("", "80 90")
    machine.doctor("build_cpu_only")
    machine.build("13.0", "80 90")
    machine.write("site/seqfuse.py", "def rms_norm(x): raise RuntimeError('no kernel image is available')")
    assert "no kernel image" in machine.doctor("kernel_failed")["cause"]


@pytest.mark.parametrize(
    ("code", "expected", "fix"),
    [
        (f"raise ImportError({UNDEFINED!r})", "torch_mismatch", "pip uninstall -y flash-attn && seqfuse shims install"),
        ("raise ImportError('DLL load failed while importing flash_attn_2_cuda')", "torch_mismatch", "shims install"),
        ("raise ImportError('libcudart.so.11.0: cannot open shared object file')", "library_missing", "shims install"),
        ('raise ImportError("libc.so.6: version `GLIBC_2.32\' not found")', "system_too_old", "shims install"),
        ("import triton.language", "triton_missing", "pip install triton"),
        ("import flash_attn_2_cuda", "extension_missing", "shims install"),
        ("import einops", "dependency_missing", "pip install einops"),
        ("import ctypes; ctypes.string_at(0)", "import_crashed", "shims install"),
        ("import sys; print('\\x1b[2J{'); sys.exit('\\x1b[2J')", "import_failed", "shims install"),
    ],
)
def test_a_peer_that_cannot_be_imported(machine, code, expected, fix):
    machine.remove("triton")
    machine.package("flash_attn", "2.8.3", code)
    problem = machine.doctor(expected)
    assert (problem["subject"], fix in problem["fix"]) == ("flash_attn", True)


def test_a_peer_that_hangs(machine, monkeypatch):
    machine.package("fla", "0.5.2", "import time; time.sleep(600)", "flash_linear_attention")
    monkeypatch.setattr(survey, "TIMEOUT_S", 5)
    assert "flash-linear-attention" in machine.doctor("import_hung")["fix"]


def test_mamba_against_the_convolution(machine):
    machine.mamba(GUARDED_IMPORT)
    machine.doctor("conv_missing?")
    machine.package("causal_conv1d", "1.4.0")
    assert "causal_conv1d_fwd_function" in machine.doctor("conv_mismatch")["cause"]
    machine.write("site/causal_conv1d/cpp_functions.py", "causal_conv1d_fwd_function = print")
    machine.doctor()
    machine.mamba(DIRECT_CALL)
    for count, expected in ((7, ()), (8, ("conv_mismatch",))):
        machine.write("site/causal_conv1d_cuda.py", BINDING.format(", ".join(f"arg{i}: int" for i in range(count))))
        problem = machine.doctor(*expected)
    assert "passes 7 arguments" in problem["cause"]


def test_who_provides_each_name(machine):
    machine.write("site/seqfuse/compat/_imports.py", "become = print")
    (machine.site / "seqfuse.py").unlink()
    SHIMS["mamba-ssm"].install(machine.site)
    machine.package("flash_attn", "2.8.3")
    (machine.site / "fla").mkdir()  # a stray folder is no package
    machine.doctor()
    found = {each["name"]: (each["provider"], each["version"], each["status"]) for each in machine.report["imports"]}
    assert found["mamba_ssm"] == ("shim", SHIMS["mamba-ssm"].version, "ok")
    assert found["flash_attn"] == ("original", "2.8.3", "ok")
    assert found["fla"] == found["causal_conv1d"] == (None, None, "absent")


def test_ascend(machine, monkeypatch):
    machine.ascend()
    machine.doctor()
    assert [machine.report["ascend"][key] for key in ("devices", "driver", "cann")] == [1, "25.2.0", "8.3.RC1"]
    machine.ascend("2.7.1")
    assert machine.doctor("torch_npu_mismatch")["fix"] == "pip install 'torch-npu==2.11.0.*'"
    machine.remove("torch_npu")
    machine.doctor("torch_npu_missing?")

    machine.ascend(code="raise ImportError('libhccl.so: cannot open shared object file: No such file or directory')")
    machine.package("torch", "2.11.0", "import torch_npu")  # as torch loads its back ends
    monkeypatch.delenv("ASCEND_HOME_PATH")
    assert machine.doctor("cann_environment")["fix"].endswith("Ascend/ascend-toolkit/set_env.sh")
    shutil.rmtree(machine.root / "usr")
    machine.doctor("cann_missing")


@pytest.mark.parametrize(
    ("check", "forms", "expected"), [("1", "always", "slow_setting"), ("yes", "1", "invalid_setting")]
)
def test_settings_and_no_torch_in_the_process(tmp_path, check, forms, expected):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    variables = {**os.environ, "PYTHONPATH": path, "SEQFUSE_CHECK": check, "SEQFUSE_FORMS": forms}
    done = subprocess.run([sys.executable, "-m", "seqfuse", "doctor", "--json"], env=variables, capture_output=True)
    problems = {(each["id"], each["subject"]) for each in json.loads(done.stdout)["problems"]}
    assert done.returncode == 1
    assert problems >= {(expected, "SEQFUSE_CHECK"), (expected, "SEQFUSE_FORMS"), ("import_crashed", "torch")}


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_is_for_terminals_that_want_it(machine, monkeypatch, capsys, no_color, coloured):
    machine.set(NO_COLOR=no_color, TERM="xterm")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert main(["doctor"]) == 0
    output = capsys.readouterr()
    assert ("\033[" in output.out + output.err, "importing torch" in output.err) == (coloured, True)
