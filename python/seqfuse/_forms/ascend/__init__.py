"""Huawei's fused operators, from torch_npu, for the calls that are within their documented limits."""

import sys
from collections.abc import Callable
from functools import partial

from torch import Tensor

from seqfuse._forms.ascend import attention, delta_rule
from seqfuse._forms.ascend.limits import OutOfLimits
from seqfuse._forms.spans import Fields, Form

__all__ = ["OutOfLimits", "route", "serves"]

DEVICE = "npu"

_ROUTES: dict[str, Callable[[Fields], tuple[str, Form]]] = {
    "attention_forward": attention.route_forward,
    "attention_backward": attention.route_backward,
    "delta_rule_forward": partial(delta_rule.route, False),
    "delta_rule_step": partial(delta_rule.route, True),
}


def serves(op: str, tensor: Tensor) -> bool:
    return op in _ROUTES and tensor.device.type == DEVICE and "torch_npu" in sys.modules


def route(op: str, call: Fields) -> tuple[str, Form]:
    """The vendor's operator for this call, by name, and the function that runs it. Raises OutOfLimits if none fits."""
    return _ROUTES[op](call)
