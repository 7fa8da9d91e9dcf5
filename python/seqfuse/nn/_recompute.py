"""How a layer keeps little for its backward pass when a compiler, and not one node of autograd, makes that pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def recomputed(wanted: bool, function: Callable[..., Any], *arguments: Any) -> Any:
    """function(*arguments). If wanted, torch.compile makes the results again in the backward pass."""
    if wanted and torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)
