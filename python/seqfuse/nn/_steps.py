"""The step sizes with which Mamba and its descendants start."""

import math

import torch
from torch import Tensor


def expect_step_range(dt_min: float, dt_max: float) -> None:
    if not 0 < dt_min <= dt_max:
        raise ValueError(f"dt_min: got {dt_min}, expected a number above 0 and at most dt_max={dt_max}")


def init_step_bias(bias: Tensor, dt_min: float, dt_max: float, floor: float) -> None:
    """Makes softplus(bias) log-uniform in the range, or the floor if that is higher."""
    log_steps = torch.empty_like(bias, dtype=torch.float32).uniform_(math.log(dt_min), math.log(dt_max))
    steps = log_steps.exp().clamp(min=floor)
    bias.copy_(steps + (-(-steps).expm1()).log())
