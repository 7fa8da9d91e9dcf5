"""How a route says that the vendor's operator cannot take a call."""

import sys
from typing import Any


class OutOfLimits(Exception):
    """The message is the call's reason. It holds no sizes, since each new one is warned of."""


class Operator:
    """One of torch_npu's operators, which its older releases lack."""

    def __init__(self, name: str) -> None:
        self.name = name
        if not hasattr(sys.modules["torch_npu"], name):
            raise OutOfLimits(f"this release of torch_npu has no {name}")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return getattr(sys.modules["torch_npu"], self.name)(*arguments, **options)

    def require(self, holds: object, limit: str) -> None:
        if not holds:
            raise OutOfLimits(f"{self.name} {limit}")
