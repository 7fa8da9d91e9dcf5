"""Every entry point of the library again, as chunked PyTorch operators, for the devices that it has no kernel for.

The forms stand where the library does, under the binding, so operators, layers, autograd and compilers need not know
of them. Each takes the fields of its C struct and writes the outputs among them. This file is the switch: until it is
thrown the binding never leaves C++, and the rest of the package, which needs torch, is not imported.
"""

import os
import sys
from typing import Any

from seqfuse import _native
from seqfuse.frameworks import Framework

# "auto", or "always", which sends tensors on the CPU and on NVIDIA's GPUs through the forms too. As with the library's
# settings, a bad value in the environment raises where it is used, so that `seqfuse doctor` can still say so.
_setting = os.environ.get("SEQFUSE_FORMS") or "auto"
_other_devices = False


def get_setting() -> str:
    return _checked("SEQFUSE_FORMS", _setting)


def set_setting(value: str) -> None:
    global _setting
    _setting = _checked("forms", value)
    _set_detour()


def _checked(name: str, value: str) -> str:
    if value != "auto" and value != "always":
        raise ValueError(f'{name}: got "{value}", expected one of auto, always')
    return value


def _set_detour() -> None:
    _native.set_detour(_detour if _other_devices or _setting != "auto" else None)


def admit_other_devices() -> None:
    global _other_devices
    _other_devices = True
    _set_detour()


# torch.compile then calls it while it traces. This is torch.compiler.assume_constant_result, without its imports.
admit_other_devices._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _reason_for(array: Any) -> str:
    """Why the library's kernels do not take a call on this array, or "" if they do."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return ""
    if array.is_cuda and torch.version.hip:
        return "seqfuse has no kernels for ROCm devices"
    if not (array.is_cuda or array.is_cpu):
        return f"seqfuse has no kernels for {array.device.type} devices"
    return 'the forms setting is "always"' if get_setting() == "always" else ""


def _detour(op: str, framework: Framework, fields: dict[str, Any]) -> Any:
    """The binding's hook: see set_detour in python/bindings/entry.hpp."""
    if not (reason := _reason_for(next(iter(fields.values())))):
        return NotImplemented
    from seqfuse._forms.dispatch import run

    return run(op, framework, fields, reason)


_set_detour()
