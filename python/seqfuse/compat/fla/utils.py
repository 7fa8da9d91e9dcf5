"""Where fla's layers run."""

import torch

from seqfuse._forms.devices import best_device

device = best_device()
device_platform = "hip" if device == "cuda" and torch.version.hip else device
IS_NPU = device == "npu"
