"""A checkpoint's two files, from a folder or from the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from seqfuse.nn.norm import Device

CONFIG_NAME, WEIGHTS_NAME = "config.json", "pytorch_model.bin"


def load_config_hf(model_name: str | os.PathLike[str]) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(_fetch(model_name, CONFIG_NAME).read_text())
    return config


def load_state_dict_hf(
    model_name: str | os.PathLike[str], device: Device = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    weights = torch.load(_fetch(model_name, WEIGHTS_NAME), map_location="cpu", weights_only=True)
    return {name: value.to(device=device, dtype=dtype) for name, value in weights.items()}


def _fetch(model_name: str | os.PathLike[str], file: str) -> Path:
    if Path(model_name).is_dir():
        return Path(model_name, file)
    if not isinstance(model_name, str) or model_name.startswith((".", "/")):
        raise FileNotFoundError(f"model_name: got {str(model_name)!r}, expected a folder that exists or a Hub name")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model_name, file))
