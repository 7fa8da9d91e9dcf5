"""The peers take mixed dtypes where seqfuse's operators want one."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.frameworks.torch import FRAMEWORK


def widened(value: Any) -> Any:
    """A 16-bit tensor in float32; anything else as it is."""
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value


def in_one_dtype(*tensors: Any) -> tuple[Any, ...]:
    """Tensors whose dtypes differ, in autocast's dtype or else in float32. The first is a tensor; None passes."""
    dtype = tensors[0].dtype
    for each in tensors:
        if isinstance(each, Tensor) and each.dtype is not dtype:
            return FRAMEWORK.autocast(*map(widened, tensors))
    return tensors
