"""seqfuse.nn.Mamba with mamba_ssm's arguments and cache."""

from typing import Any, Literal

import torch
from torch import Tensor

from seqfuse.nn.mamba import MambaBase
from seqfuse.nn.norm import Device

from ._cache import Stepping, cache_in


class Mamba(MambaBase, Stepping):
    """Unlike the original, it also continues from a cache by more than one token."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | Literal["auto"] = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: Literal["random", "constant"] = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            d_model,
            d_state=d_state,
            d_conv=d_conv,
            expand=expand,
            dt_rank=dt_rank,
            dt_min=dt_min,
            dt_max=dt_max,
            dt_init=dt_init,
            dt_scale=dt_scale,
            dt_init_floor=dt_init_floor,
            conv_bias=conv_bias,
            bias=bias,
            recompute=use_fast_path,
            device=device,
            dtype=dtype,
        )
        self.layer_idx = layer_idx
        # Training scripts written for the original look for these marks.
        vars(self.A_log)["_no_weight_decay"] = vars(self.D)["_no_weight_decay"] = True
        vars(self.dt_proj.bias)["_no_reinit"] = True

    @property
    def use_fast_path(self) -> bool:
        return self.recompute

    @use_fast_path.setter
    def use_fast_path(self, value: bool) -> None:
        self.recompute = value

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:
        self._expect_input(hidden_states, "batch", "length")
        cache = None if inference_params is None else cache_in(inference_params, self, hidden_states.shape[0])
        return self._mix(hidden_states, cache)
