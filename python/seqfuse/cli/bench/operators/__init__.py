"""How to time each operator: one module, named as in cases.json, that defines OPERATOR. See attention.py."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

import seqfuse
from seqfuse.cli.errors import UsageError
from seqfuse.cli.host import total_memory


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    op: str
    device: str
    dtype: str
    shape: Mapping[str, Any]

    def __getitem__(self, key: str) -> Any:
        return self.shape[key]

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Normal values on the case's device, by default in its dtype."""
        return torch.randn(shape, device=self.device, dtype=dtype or getattr(torch, self.dtype))


Run = Callable[[], Tensor]

# contender(case, *inputs) does any set-up and returns the call to time. Either may raise ImportError if the peer is
# not installed, or NotImplementedError, with a reason, if it has no way to run the case.
Contender = Callable[..., Run]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operator:
    shape: Mapping[str, int | bool | None]  # the keys that --shape takes, and their defaults
    inputs: Callable[[Case], tuple[Tensor, ...]]  # the backward pass is taken to every floating-point one
    ours: Contender
    reference: Contender  # the same call in plain PyTorch and the inputs' dtypes, float64 included
    peers: Mapping[str, Contender]
    unfused: str = "torch-unfused"  # the peer that `seqfuse verify` takes as the unfused form; if none, the reference
    bound: Literal["flops", "bytes"]  # which of the plan's two counts gives the rate, and so which ceiling applies
    step: bool = False  # a decode step: no backward pass, and on a GPU timed by replaying a CUDA graph


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def find(op: str) -> Operator:
    """`op` is one of names()."""
    operator: Operator = importlib.import_module(f"{__name__}.{op}").OPERATOR
    return operator


def expect_name(flag: str, op: str | None) -> None:
    """None, for a flag that was left out, passes."""
    if op not in (None, *names()):
        raise UsageError(f"{flag}: got {op!r}, expected one of {', '.join(names())}")


def import_peer(name: str) -> ModuleType:
    """Imports a peer's module. Raises ImportError if it is missing, or is only seqfuse under the peer's name."""
    module = importlib.import_module(name)
    if Path(module.__file__ or "").is_relative_to(Path(seqfuse.__file__).parent):
        raise ImportError(f"{name} is served by seqfuse")
    return module


def require_gpu(case: Case) -> None:
    """For a peer that has only GPU kernels. On the CPU it is left out, as if it were not installed."""
    if case.device != "cuda":
        raise ImportError("needs a GPU")


def require_memory(case: Case, what: str, needed: int) -> None:
    """For a peer whose `what` may not fit in half of the device's memory."""
    if needed > (torch.cuda.mem_get_info()[1] if case.device == "cuda" else total_memory()) // 2:
        raise NotImplementedError(f"its {what} need {needed / 2**30:.0f} GiB")
