"""The layers' checks of their arguments."""

from numbers import Integral

import torch
from torch import Tensor

from seqfuse.frameworks.torch import FRAMEWORK

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def expect_size(name: str, value: int, least: int = 1, most: int | None = None) -> int:
    if not isinstance(value, (int, Integral)) or value < least or (most is not None and value > most):
        allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name}: got {value!r}, expected an integer {allowed}")
    return int(value)


def expect_tokens(name: str, tokens: Tensor, axes: tuple[str, ...], features: str, count: int) -> None:
    """The shape must be `axes`, of any sizes, then `count` features."""
    FRAMEWORK.check(tokens, name)
    if tokens.ndim != len(axes) + 1 or tokens.shape[-1] != count:
        raise ValueError(f"{name}: got shape {tuple(tokens.shape)}, expected ({', '.join(axes)}, {features}={count})")


def expect_state(
    name: str, state: Tensor, shape: tuple[int, ...], device: torch.device, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> None:
    FRAMEWORK.check(state, name)
    if state.shape != shape:
        raise ValueError(f"{name}: got shape {tuple(state.shape)}, expected {shape}")
    if state.dtype not in dtypes:
        *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ValueError(f"{name}: got dtype {state.dtype}, expected {', '.join(others)}{' or ' * bool(others)}{last}")
    if state.device != device:
        raise ValueError(f"{name}: got device {state.device}, expected {device} like the layer")


def count_slots(conv_state: Tensor) -> int:
    FRAMEWORK.check(conv_state, "conv_state")
    if conv_state.ndim != 3:
        raise ValueError(f"conv_state: got shape {tuple(conv_state.shape)}, expected (slots, channels, width)")
    return conv_state.shape[0]
