"""Run as a script in a child process: loads one thing that may crash or hang, and writes what it finds as JSON.

    python probe.py WHAT RESULT_FILE SYS_PATH_AS_JSON

Findings are written as they come, so that those before a crash survive it.
"""

import ast
import contextlib
import ctypes
import importlib
import json
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Findings = Iterator[dict[str, Any]]

_WINDOWS = sys.platform == "win32"
_MAJOR, _MINOR = 75, 76  # CUdevice_attribute


def driver() -> Findings:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if _WINDOWS else "libcuda.so.1")
    except OSError:
        return
    number = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(number))
    yield {"cuda": f"{number.value // 1000}.{number.value % 1000 // 10}"}
    text = ctypes.create_string_buffer(256)
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("nvml.dll" if _WINDOWS else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0 and nvml.nvmlSystemGetDriverVersion(text, len(text)) == 0:
            yield {"version": text.value.decode()}
    if result := cuda.cuInit(0):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(result, ctypes.byref(name))
        yield {"failure": (name.value or b"").decode() or f"error {result}"}
        return
    cuda.cuDeviceGetCount(ctypes.byref(number))
    gpus = []
    for index in range(number.value):
        memory, major, minor = ctypes.c_size_t(), ctypes.c_int(), ctypes.c_int()
        cuda.cuDeviceGetName(text, len(text), index)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), index)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, index)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, index)
        gpus.append([text.value.decode(errors="replace"), memory.value, major.value, minor.value])
    yield {"gpus": gpus}


def torch() -> Findings:
    import torch

    yield {"version": str(torch.__version__), "cuda": torch.version.cuda, "threads": torch.get_num_threads()}
    yield {"imported": True}
    count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
    yield {"gpus": count, "archs": torch.cuda.get_arch_list() if count else []}
    if count:
        import seqfuse

        ones = torch.ones(1, 64, dtype=torch.bfloat16).cuda()  # made on the host: this tries our kernels, not torch's
        yield {"launching": True}
        assert seqfuse.rms_norm(ones).cpu().float().mean().item() > 0.99, "a test call gave a wrong result"


def mamba_ssm() -> Findings:
    """Also whether it agrees with causal_conv1d, which it would otherwise find out in its first forward pass."""
    importlib.import_module("mamba_ssm")
    yield {"imported": True}
    interface = sys.modules.get("mamba_ssm.ops.selective_scan_interface")
    if interface is None or interface.__file__ is None:
        return
    # It imports these inside a `try`, and sets them to None if they are missing.
    wanted = ("causal_conv1d_fn", "causal_conv1d_fwd_function", "causal_conv1d_cuda")
    yield {"lacks": [name for name in wanted if vars(interface).get(name, True) is None]}
    binding = getattr(vars(interface).get("causal_conv1d_cuda"), "causal_conv1d_fwd", None)
    takes = len(re.findall(r"\barg\d+:", getattr(binding, "__doc__", None) or ""))  # pybind11 writes the signature
    for node in ast.walk(ast.parse(Path(interface.__file__).read_bytes())):
        if takes and isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "causal_conv1d_fwd":
            yield {"passes": len(node.args), "takes": takes}


def module(name: str) -> Findings:
    importlib.import_module(name)
    yield {"imported": True}


def main(what: str, result: str, path: str) -> None:
    sys.path[:] = json.loads(path)
    special = {"driver": driver, "torch": torch, "mamba_ssm": mamba_ssm}
    with open(result, "w", buffering=1) as file:
        try:
            for findings in special[what]() if what in special else module(what):
                print(json.dumps(findings), file=file)
        except BaseException as error:
            # The first cause is the telling one: torch wraps a back end's failure in an error of its own.
            lines = traceback.format_exception_only(error.__cause__ or error)
            print(json.dumps({"error": " ".join("".join(lines).split())[:600]}), file=file)
        print(json.dumps({"finished": True}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
