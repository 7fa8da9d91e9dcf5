"""Which of torch's devices this machine has."""

import contextlib
import importlib

import torch


def is_available(device: str) -> bool:
    if device == "npu":
        with contextlib.suppress(ImportError):  # it is not installed, or CANN's libraries are not
            importlib.import_module("torch_npu")  # which is what defines torch.npu
    module = torch.backends.mps if device == "mps" else getattr(torch, device, None)  # torch.mps cannot say in 2.4
    return module is not None and bool(module.is_available())


def best_device() -> str:
    """The NPU comes first, since torch_npu's transfer_to_npu makes torch.cuda answer for it too."""
    return next(filter(is_available, ("npu", "cuda", "xpu", "mps")), "cpu")
