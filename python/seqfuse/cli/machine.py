"""What the commands that time something share: the choice of a device and of threads, and its description."""

from collections.abc import Mapping
from typing import Any

import torch

import seqfuse
from seqfuse.cli.errors import UsageError
from seqfuse.cli.host import cpu_name

_MOST_THREADS = 4096


def check_gpu(device: str | None) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device: got cuda, but torch sees no GPU; expected cpu. `seqfuse doctor` says why")


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def use_threads(count: int | None) -> None:
    if count is None:
        return
    if not 1 <= count <= _MOST_THREADS:
        raise UsageError(f"--threads: got {count}, expected 1 to {_MOST_THREADS}")
    torch.set_num_threads(count)


def describe_machine(device: str) -> dict[str, Any]:
    machine = {"device": device, "seqfuse": seqfuse.__version__, "torch": torch.__version__}
    if device == "cuda":
        return {**machine, "name": torch.cuda.get_device_name()}
    return {**machine, "name": cpu_name(), "threads": torch.get_num_threads()}


def hardware(machine: Mapping[str, Any]) -> str:
    return f"{machine['name']}, {machine['threads']} threads" if "threads" in machine else str(machine["name"])


def machine_line(machine: Mapping[str, Any]) -> str:
    return f"seqfuse {machine['seqfuse']} and torch {machine['torch']} on {hardware(machine)}"
