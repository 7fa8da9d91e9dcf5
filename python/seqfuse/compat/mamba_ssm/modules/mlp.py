"""The MLP of a block."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqfuse.nn.norm import Device


class GatedMLP(nn.Module):
    """fc2(value * activation(gate)), where fc1 gives the value and then the gate."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = functional.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = 8 * in_features // 3 if hidden_features is None else hidden_features
        hidden += -hidden % multiple_of
        self.fc1 = nn.Linear(in_features, 2 * hidden, bias, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(hidden, in_features if out_features is None else out_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.fc1(x).chunk(2, dim=-1)
        out: Tensor = self.fc2(value * self.activation(gate))
        return out
