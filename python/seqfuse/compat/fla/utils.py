"""Where fla's layers run."""

import torch

device = device_platform = "cuda" if torch.cuda.is_available() else "cpu"
IS_NPU = False
