"""Gathers the facts. Public fields are the JSON of `seqfuse doctor`, and are only ever added to."""

import concurrent.futures
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import seqfuse
from seqfuse import _native
from seqfuse.cli import host
from seqfuse.compat._shims import SHIMS

ROOT = Path("/")  # where devices and system-wide installs are looked for
TIMEOUT_S = 120.0  # of each child: a first import from a network disk can take a minute

_SETTINGS = ("cpu_isa", "cuda_path", "check", "trace", "log", "forms")
_CANN_HOMES = ("usr/local/Ascend/cann", "usr/local/Ascend/ascend-toolkit/latest")
_CANN_VERSION_FILES = ("*-linux/ascend_toolkit_install.info", "compiler/version.info", "runtime/version.info")


@dataclasses.dataclass
class System:
    os: str
    python: str
    executable: str


@dataclasses.dataclass
class Build:
    version: str
    cuda: str | None  # the toolkit that compiled the GPU kernels
    cuda_archs: list[int]  # of the portable kernels
    settings: dict[str, str | None]  # None if its environment variable is invalid
    _errors: dict[str, str]


@dataclasses.dataclass
class Cpu:
    name: str
    cores: int
    isas: list[str]
    isa: str | None  # the one in use


@dataclasses.dataclass
class Driver:
    version: str | None
    cuda: str  # the newest that it runs
    error: str | None


@dataclasses.dataclass
class Gpu:
    index: int
    name: str
    memory_bytes: int
    capability: str
    kernels: list[str]  # this build's for it: "hopper", "portable", or "ptx" if the driver has to compile those


@dataclasses.dataclass
class Module:
    name: str
    status: str = "absent"  # or "ok", "failed", "crashed", "hung"
    error: str | None = None
    distribution: str | None = None
    version: str | None = None
    path: str | None = None
    provider: str | None = None  # of a peer's name: "shim" or "original"
    _found: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Torch(Module):
    cuda: str | None = None
    gpus: int = 0
    threads: int | None = None


@dataclasses.dataclass
class Ascend:
    devices: int
    driver: str | None
    cann: str | None
    cann_home: str | None
    environment_set: bool
    torch_npu: Module


@dataclasses.dataclass
class Survey:
    system: System
    build: Build
    cpu: Cpu
    driver: Driver | None
    gpus: list[Gpu]
    torch: Torch
    triton: str | None
    ascend: Ascend | None
    imports: list[Module]


def gather(progress: Callable[[str], None]) -> Survey:
    torch, torch_npu = Torch("torch", distribution="torch"), Module("torch_npu", distribution="torch-npu")
    peers = [Module(shim.modules[0], distribution=shim.name) for shim in SHIMS.values()]
    modules = [module for module in (torch, torch_npu, *peers) if _locate(module)]
    with concurrent.futures.ThreadPoolExecutor(min(host.cpu_cores(), 4) + 1) as pool:
        jobs = [pool.submit(_probe, name) for name in ("driver", *(module.name for module in modules))]
        for module, job in zip(modules, jobs[1:], strict=True):
            progress(f"importing {module.name}")
            module._found = job.result()
            module.status = "ok" if module._found.get("imported") else module._found.get("ending", "failed")
            module.error = module._found.get("error")
        cuda = jobs[0].result()

    for peer in peers:
        if peer.path is not None:
            shim = SHIMS[peer.distribution or ""]
            installed = shim.installed()
            is_shim = installed is not None and Path(peer.path).parent == installed.locate_file("")
            peer.provider = "shim" if is_shim and Path(peer.path).name == f"{peer.name}.py" else "original"
    torch.version = torch._found.get("version", torch.version)
    torch.cuda, torch.gpus, torch.threads = (
        torch._found.get("cuda"),
        torch._found.get("gpus", 0),
        torch._found.get("threads"),
    )
    build = _build()
    triton = next(filter(None, map(_version_of, ("triton", "triton-windows", "pytorch-triton", "triton-ascend"))), None)
    return Survey(
        system=System(_os_name(), platform.python_version(), sys.executable),
        build=build,
        cpu=_cpu(build),
        driver=_driver(cuda),
        gpus=[_gpu(index, *each, build=build) for index, each in enumerate(cuda.get("gpus", ()))],
        torch=torch,
        triton=triton,
        ascend=_ascend(torch_npu),
        imports=peers,
    )


def has_nvidia_card() -> bool:
    """Whether one is on the PCI bus, with or without a driver."""
    devices = (ROOT / "sys/bus/pci/devices").glob("*")
    return any(_read(each / "vendor") == "0x10de" and _read(each / "class").startswith("0x03") for each in devices)


def _locate(module: Module) -> bool:
    """Finds the module without importing it. A folder that merely has its name does not count."""
    spec = PathFinder.find_spec(module.name)
    if spec is None or spec.origin is None:
        with contextlib.suppress(ValueError, ImportError):  # an editable install brings a finder of its own
            spec = None if module.name in sys.modules else importlib.util.find_spec(module.name)
    if spec is None or spec.origin is None or Path(spec.origin).is_relative_to(Path(seqfuse.__file__).parent):
        return False
    module.path, module.version = spec.origin, _version_of(module.distribution or module.name)
    return True


def _version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _probe(what: str) -> dict[str, Any]:
    """What probe.py found. If it did not end by itself, "ending" is "crashed" or "hung", and "error" says how."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "wb") as log:
        result = Path(folder, "result")
        command = [sys.executable, str(Path(__file__).with_name("probe.py")), what, str(result), json.dumps(sys.path)]
        try:
            status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=TIMEOUT_S)
        except subprocess.TimeoutExpired:
            status = None
        found: dict[str, Any] = {}
        for line in _read(result).splitlines():
            with contextlib.suppress(ValueError):
                found |= json.loads(line)
        if found.get("finished"):
            return found
        if status is None:
            return found | {"ending": "hung", "error": f"no answer in {TIMEOUT_S:.0f} s"}
        code, last_words = status.returncode, _read(Path(folder, "log")).splitlines()[-1:]
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return found | {"ending": "crashed", "error": ": ".join([str(how), *last_words])[:600]}


def _os_name() -> str:
    with contextlib.suppress(OSError, KeyError):
        return f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {platform.platform()}"
    return platform.platform()


def _build() -> Build:
    archs = [int(arch) for arch in re.findall(r"\d+", _native.cuda_archs)] if _native.cuda_images else []
    build = Build(seqfuse.__version__, _native.cuda_version if archs else None, archs, {}, {})
    for name in _SETTINGS:
        try:
            build.settings[name] = seqfuse.get_setting(name)
        except ValueError as error:
            build.settings[name] = None
            if f"SEQFUSE_{name.upper()}" in str(error):  # one bad variable can fail the look-up of all
                build._errors[name] = str(error)
    return build


def _cpu(build: Build) -> Cpu:
    isas, chosen = seqfuse.cpu_isas(), build.settings["cpu_isa"]
    return Cpu(host.cpu_name(), host.cpu_cores(), isas, next(iter(isas), None) if chosen == "auto" else chosen)


def _driver(found: dict[str, Any]) -> Driver | None:
    if "cuda" not in found and "error" not in found:
        return None
    loaded = re.search(r"\d+\.\d+(\.\d+)?", _read(ROOT / "proc/driver/nvidia/version"))
    version = found.get("version") or (loaded[0] if loaded else None)
    return Driver(version, found.get("cuda", "0.0"), found.get("failure") or found.get("error"))


def _gpu(index: int, name: str, memory: int, major: int, minor: int, *, build: Build) -> Gpu:
    arch = 10 * major + minor
    kernels = ["hopper"] if arch == 90 and build.cuda_archs else []
    if any(each // 10 == major and each <= arch for each in build.cuda_archs):
        kernels.append("portable")
    elif build.cuda_archs and arch >= 90:
        kernels.append("ptx")
    return Gpu(index, name, memory, f"{major}.{minor}", kernels)


def _ascend(torch_npu: Module) -> Ascend | None:
    devices = len(list((ROOT / "dev").glob("davinci[0-9]*")))
    named = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    homes = [*([Path(named)] if named else []), *(ROOT / each for each in _CANN_HOMES)]
    home = next((each for each in homes if os.path.isdir(each)), None)
    if not (devices or named or home or torch_npu.path):
        return None
    versions = (_version_in(file) for pattern in _CANN_VERSION_FILES for file in (home.glob(pattern) if home else ()))
    return Ascend(
        devices=devices,
        driver=_version_in(ROOT / "usr/local/Ascend/driver/version.info"),
        cann=next(filter(None, versions), None),
        cann_home=str(home) if home else None,
        environment_set=bool(named and os.path.isdir(named) and os.environ.get("ASCEND_OPP_PATH")),
        torch_npu=torch_npu,
    )


def _version_in(path: Path) -> str | None:
    found = re.search(r"^version=(\S+)", _read(path), re.IGNORECASE | re.MULTILINE)
    return found[1] if found else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
