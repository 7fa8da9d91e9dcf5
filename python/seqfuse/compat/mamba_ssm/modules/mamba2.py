"""seqfuse.nn.Mamba2 with mamba_ssm's arguments and cache."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.compat._options import not_built
from seqfuse.nn import _sequences as sequences
from seqfuse.nn._checks import expect_size
from seqfuse.nn.mamba2 import NO_LIMIT, Mamba2Base
from seqfuse.nn.norm import Device

from ._cache import Stepping, cache_in


class Mamba2(Mamba2Base, Stepping):
    """Unlike the original, it also continues from a cache by more than one token, and a step obeys dt_limit."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = NO_LIMIT,
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if process_group is not None:
            raise not_built("process_group", process_group, None)
        super().__init__(
            d_model,
            d_state=d_state,
            d_conv=d_conv,
            conv_init=conv_init,
            expand=expand,
            headdim=headdim,
            d_ssm=d_ssm,
            ngroups=ngroups,
            A_init_range=A_init_range,
            D_has_hdim=D_has_hdim,
            rmsnorm=rmsnorm,
            norm_before_gate=norm_before_gate,
            dt_min=dt_min,
            dt_max=dt_max,
            dt_init_floor=dt_init_floor,
            dt_limit=dt_limit,
            bias=bias,
            conv_bias=conv_bias,
            recompute=use_mem_eff_path,
            device=device,
            dtype=dtype,
        )
        self.chunk_size = expect_size("chunk_size", chunk_size)
        self.layer_idx, self.process_group, self.sequence_parallel = layer_idx, None, sequence_parallel
        for parameter in (self.dt_bias, self.A_log, self.D):
            vars(parameter)["_no_weight_decay"] = True  # training scripts written for the original look for this

    @property
    def use_mem_eff_path(self) -> bool:
        return self.recompute

    @use_mem_eff_path.setter
    def use_mem_eff_path(self, value: bool) -> None:
        self.recompute = value

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        """u is (batch, length, d_model), or with seqlen (batch * seqlen, d_model). Either of seq_idx and cu_seqlens
        separates sequences; given both, they must agree."""
        if seqlen is not None:
            self._expect_input(u, "batch * seqlen", name="u")
            if len(u) % expect_size("seqlen", seqlen):
                raise ValueError(f"seqlen: got {seqlen}, expected a divisor of u's {len(u)} tokens")
            return self.forward(u.unflatten(0, (-1, seqlen)), None, seq_idx, cu_seqlens, inference_params).flatten(0, 1)
        self._expect_input(u, "batch", "length", name="u")
        if cu_seqlens is not None:
            seq_idx = None
        if inference_params is None:
            return self._mix(u, cu_seqlens, None, seq_idx)
        if seq_idx is not None and inference_params.seqlen_offset:
            raise not_built("seq_idx", seq_idx, "None when continuing from a cache")
        cache = cache_in(inference_params, self, sequences.count_sequences(u, cu_seqlens))
        if seq_idx is None and sequences.is_step(u, cu_seqlens):
            return self._step(u[:, 0], None, cache)[:, None]
        return self._mix(u, cu_seqlens, cache, seq_idx)
