"""From facts to problems, each with its cause and the command that fixes it."""

import dataclasses
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from seqfuse.cli.doctor.survey import Ascend, Module, Survey, has_nvidia_card

_OLDEST_TORCH = (2, 4)
_DRIVER_FOR_CUDA = {11: 450, 12: 525, 13: 580}  # any driver of a major release runs all of its minor ones

_REINSTALL_TORCH = "pip install --force-reinstall torch"
_TORCH_FOR_DRIVER = "pip install uv && uv pip install --reinstall --torch-backend=auto torch"
_REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir .  # in seqfuse's checkout"


@dataclasses.dataclass
class Problem:
    id: str  # never changes, so scripts can match on it
    subject: str
    severity: Literal["error", "warning"]
    summary: str
    cause: str
    fix: str


def diagnose(found: Survey) -> list[Problem]:
    """Errors first."""
    problems = [*_settings(found), *_torch(found), *_driver(found), *_gpus(found), *_peers(found)]
    problems += _ascend(found, found.ascend) if found.ascend else ()
    return sorted(problems, key=lambda problem: problem.severity)


def _release(version: str | None) -> tuple[int, ...]:
    found = re.match(r"\d+(\.\d+){0,2}", version or "")
    return tuple(map(int, found[0].split("."))) if found else ()


def _settings(found: Survey) -> Iterator[Problem]:
    settings = found.build.settings
    for name, error in found.build._errors.items():
        variable = f"SEQFUSE_{name.upper()}"
        yield Problem("invalid_setting", variable, "error", f"{variable} is invalid", error, f"unset {variable}")
    slowing = {
        "cpu_isa": settings["cpu_isa"] not in (None, "auto", *found.cpu.isas[:1]),
        "cuda_path": settings["cuda_path"] == "portable" and any("hopper" in gpu.kernels for gpu in found.gpus),
        "check": settings["check"] == "1",
        "trace": settings["trace"] == "1",
        "forms": settings["forms"] == "always",
    }
    for name in filter(slowing.__getitem__, slowing):
        variable, cause = f"SEQFUSE_{name.upper()}", "The setting is meant for testing, and slows every call."
        yield Problem(
            "slow_setting", variable, "warning", f"{variable} is {settings[name]}", cause, f"unset {variable}"
        )
    if not found.cpu.isas:
        cause = "The CPU kernels need SSE4.2. A virtual machine may be hiding it."
        yield Problem("cpu_unsupported", "cpu", "error", "no kernels for this CPU", cause, "qemu: add -cpu host")


def _torch(found: Survey) -> Iterator[Problem]:
    torch = found.torch
    if torch.status == "absent":
        cause = "NumPy arrays work without it. Gradients, the layers, `verify` and the peers' names do not."
        yield Problem("torch_missing", "torch", "warning", "torch is not installed", cause, "pip install torch")
    elif torch.status != "ok":
        if found.ascend is None or found.ascend.torch_npu.status in ("ok", "absent") or not _is_ascends(torch):
            yield _import_problem(torch, found, _REINSTALL_TORCH)
    elif _release(torch.version) < _OLDEST_TORCH:
        summary, cause = f"torch {torch.version} is too old", "seqfuse needs torch 2.4 or newer."
        yield Problem("torch_too_old", "torch", "error", summary, cause, "pip install --upgrade torch")
    elif found.gpus and not torch.cuda and not (found.ascend and found.ascend.devices):
        summary = f"torch {torch.version} is a CPU-only build, beside {found.gpus[0].name}"
        cause = "It was installed from an index of CPU wheels, so no tensor can reach the GPU."
        yield Problem("torch_cpu_only", "torch", "error", summary, cause, _TORCH_FOR_DRIVER)


def _driver(found: Survey) -> Iterator[Problem]:
    driver, torch = found.driver, found.torch
    if driver is None:
        if has_nvidia_card():
            summary = "there is an NVIDIA card, and no driver"
            cause = "libcuda cannot be loaded. A container has it only if it was started with --gpus."
            yield Problem("driver_missing", "driver", "warning", summary, cause, _install_driver(13))
        return
    needs = {"torch": torch.cuda, "seqfuse": found.build.cuda}
    too_new = {name: cuda for name, cuda in needs.items() if _release(cuda)[:1] > _release(driver.cuda)[:1]}
    if driver.error == "CUDA_ERROR_NO_DEVICE":
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            cause, fix = f"CUDA_VISIBLE_DEVICES is {visible!r}, which names none.", "unset CUDA_VISIBLE_DEVICES"
            yield Problem("gpus_hidden", "driver", "warning", "the driver shows no GPU", cause, fix)
    elif driver.error:
        stale = "MISMATCH" in driver.error
        cause = "It was upgraded, and the old kernel module is still loaded." if stale else "It could not open a GPU."
        summary, fix = f"the NVIDIA driver fails: {driver.error}", "sudo reboot" if stale else "nvidia-smi"
        yield Problem("driver_failed", "driver", "error", summary, cause, fix)
    elif too_new:
        major = max(_release(cuda)[0] for cuda in too_new.values())
        built = " and ".join(f"{name} was built with CUDA {cuda}" for name, cuda in too_new.items())
        cause = f"It runs CUDA up to {driver.cuda}, but {built}, which needs release {_driver_release(major)} or newer."
        summary = f"the NVIDIA driver {driver.version or ''}".strip() + " is too old"
        yield Problem("driver_too_old", "driver", "error", summary, cause, _install_driver(major))
    elif found.gpus and torch.cuda and torch.status == "ok":
        yield from _torch_on_gpus(found)


def _driver_release(cuda_major: int) -> int:
    return _DRIVER_FOR_CUDA.get(cuda_major, max(_DRIVER_FOR_CUDA.values()))


def _install_driver(cuda_major: int) -> str:
    return f"sudo apt install nvidia-driver-{_driver_release(cuda_major)} && sudo reboot  # or your system's equivalent"


def _torch_on_gpus(found: Survey) -> Iterator[Problem]:
    """The driver works and is new enough, and torch is a CUDA build."""
    torch, gpu = found.torch, found.gpus[0]
    major, minor = _release(gpu.capability)
    archs = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch._found.get("archs")))]
    fits = [arch <= 10 * major + minor and (kind == "compute" or arch // 10 == major) for kind, arch in archs]
    if torch._found.get("launching") and torch.error and gpu.kernels:
        summary = f"a test call of seqfuse fails on {gpu.name}"
        yield Problem("kernel_failed", "seqfuse", "error", summary, torch.error, _REBUILD)
    elif not torch.gpus or (torch.error and not torch._found.get("launching")):
        cause = torch.error or "The driver sees one, so torch's own CUDA libraries are at fault."
        yield Problem("torch_cannot_use_gpu", "torch", "error", "torch cannot use the GPU", cause, _TORCH_FOR_DRIVER)
    if archs and not any(fits):
        summary = f"torch {torch.version} has no kernels for {gpu.name}"
        cause = f"It was built for {', '.join(torch._found['archs'])}, and the GPU is sm_{major}{minor}."
        yield Problem("torch_lacks_arch", "torch", "error", summary, cause, _TORCH_FOR_DRIVER)
    if found.triton is None:
        cause = "seqfuse does not need it, but torch.compile does on a GPU."
        yield Problem("triton_missing", "triton", "warning", "Triton is not installed", cause, _install_triton())


def _install_triton() -> str:
    return "pip install triton-windows" if sys.platform == "win32" else "pip install triton"


def _gpus(found: Survey) -> Iterator[Problem]:
    for gpu in {gpu.name: gpu for gpu in found.gpus if not gpu.kernels}.values():
        summary, arch = f"this build of seqfuse has no kernels for {gpu.name}", gpu.capability.replace(".", "")
        if int(arch) < 80:
            cause = f"Its compute capability is {gpu.capability}, and the kernels need 8.0. The CPU's still work."
            yield Problem("gpu_too_old", gpu.name, "error", summary, cause, "seqfuse verify --device cpu")
        elif found.build.cuda is None:
            cause, fix = "nvcc was not found when it was built.", f"CMAKE_ARGS=-DSEQFUSE_CUDA=ON {_REBUILD}"
            yield Problem("build_cpu_only", "seqfuse", "error", summary, cause, fix)
        else:
            cause, fix = "SEQFUSE_CUDA_ARCHS left it out.", f"CMAKE_ARGS=-DSEQFUSE_CUDA_ARCHS={arch} {_REBUILD}"
            yield Problem("build_lacks_arch", "seqfuse", "error", summary, cause, fix)


def _peers(found: Survey) -> Iterator[Problem]:
    for peer in found.imports:
        if peer.status in ("ok", "absent") or (found.torch.status != "ok" and peer.error == found.torch.error):
            continue  # what is only torch's failure again has been told once
        yield _import_problem(peer, found, _use_shims(peer))
    mamba, conv = (next(peer for peer in found.imports if peer.name == name) for name in ("mamba_ssm", "causal_conv1d"))
    if mamba.status != "ok" or mamba.provider != "original":
        return
    lacks, passes, takes = (mamba._found.get(key) for key in ("lacks", "passes", "takes"))
    summary = f"mamba_ssm {mamba.version} does not go with causal_conv1d {conv.version}"
    if conv.status == "absent":
        cause, fix = "Without it, Mamba's layers leave their fused path.", f"seqfuse shims install {conv.distribution}"
        yield Problem("conv_missing", mamba.name, "warning", "mamba_ssm has no causal_conv1d", cause, fix)
    elif conv.status == "ok" and lacks:
        cause = f"It cannot import {lacks[0]} from that release, hides the failure, and later calls None."
        yield Problem("conv_mismatch", mamba.name, "error", summary, cause, _use_shims(mamba, conv))
    elif passes != takes:
        cause = f"It passes {passes} arguments to causal_conv1d_fwd, which in that release takes {takes}."
        yield Problem("conv_mismatch", mamba.name, "error", summary, cause, _use_shims(mamba, conv))


def _use_shims(*peers: Module) -> str:
    real = [peer.distribution or "" for peer in peers if peer.provider == "original"]
    real += ["fla-core"] * ("flash-linear-attention" in real)  # which holds most of its modules
    install = f"seqfuse shims install {' '.join(peer.distribution or '' for peer in peers)}"
    return f"pip uninstall -y {' '.join(real)} && {install}" if real else install


def _import_problem(module: Module, found: Survey, replace: str) -> Problem:
    """`replace` is the command that puts a working package in this one's place."""
    error = module.error or ""
    missing = re.search(r"No module named '([\w.]+)'", error)
    library = re.search(r"(\S+\.so[.\d]*): cannot open shared object", error)
    fix = replace
    if module.status == "crashed":
        kind, cause = "import_crashed", "Its compiled code does not suit this machine or this torch, and ends Python."
    elif module.status == "hung":
        kind, cause = "import_hung", "It may be compiling something, or waiting for a device or a lock."
    elif "GLIBC" in error:
        kind, cause = "system_too_old", "It was built against a newer C or C++ library than this system has."
    elif re.search(r"undefined symbol|DLL load failed|Symbol not found|WinError 12[67]", error):
        if module is found.torch:
            kind, cause = "library_mismatch", "It loads a library of another release, often from LD_LIBRARY_PATH."
        else:
            kind, cause = "torch_mismatch", f"It was compiled against another torch than {found.torch.version}."
    elif library:
        kind, cause = "library_missing", f"It needs {library[1]}, so it was built for another torch or another CUDA."
    elif missing and missing[1].partition(".")[0] == "triton":
        kind, cause, fix = "triton_missing", "Its kernels are written in Triton.", _install_triton()
    elif missing and re.search(r"_cuda$|\._C$", missing[1]):
        kind, cause = "extension_missing", "It was installed without its compiled part."
    elif missing and "." not in missing[1] and missing[1] != module.name:
        kind, cause, fix = "dependency_missing", f"It needs {missing[1]}.", f"pip install {missing[1]}"
    else:
        kind, cause = "import_failed", "It does not suit the other packages here."
    summary = f"{' '.join(filter(None, (module.name, module.version)))} cannot be imported"
    return Problem(kind, module.name, "error", summary, f"{cause} ({error})", fix)


def _is_ascends(module: Module) -> bool:
    """torch loads torch_npu by itself, so that one's failure becomes torch's."""
    return re.search(r"torch_npu|lib(hccl|ascend|acl|graph|ge_|atb)", module.error or "") is not None


def _ascend(found: Survey, ascend: Ascend) -> Iterator[Problem]:
    npu, torch = ascend.torch_npu, found.torch
    severity: Literal["error", "warning"] = "error" if npu.path else "warning"
    wanted = ".".join(map(str, _release(torch.version)))
    install = f"pip install 'torch-npu=={wanted}.*'" if wanted else "pip install torch torch-npu"
    explained = ascend.cann_home is None or not ascend.environment_set
    if ascend.cann_home is None:
        cause, fix = "torch_npu loads its libraries.", "sh Ascend-cann-toolkit_*.run --install"
        yield Problem("cann_missing", "CANN", severity, "the CANN toolkit was not found", cause, fix)
    elif not ascend.environment_set:
        home = Path(ascend.cann_home)
        script = home / "set_env.sh" if (home / "set_env.sh").exists() else home.parent / "set_env.sh"
        cause = "Without ASCEND_HOME_PATH, ASCEND_OPP_PATH and its library path, torch_npu cannot load libhccl.so."
        summary, fix = "CANN's environment is not set", f"source {shlex.quote(str(script))}"
        yield Problem("cann_environment", "CANN", severity, summary, cause, fix)
    if npu.path is None:
        if ascend.devices:
            cause = "torch reaches an NPU only through it."
            yield Problem("torch_npu_missing", npu.name, "warning", "torch_npu is not installed", cause, install)
    elif wanted and npu.version and _release(npu.version) != _release(torch.version):
        summary = f"torch_npu {npu.version} does not go with torch {torch.version}"
        cause = "Each release of torch_npu is built for the torch of the same number."
        yield Problem("torch_npu_mismatch", npu.name, "error", summary, cause, install)
    elif npu.status != "ok" and not explained:
        yield _import_problem(npu, found, install.replace("install", "install --force-reinstall"))
