"""The Mamba layer."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqfuse.nn import _sequences as sequences
from seqfuse.nn._checks import count_slots, expect_size, expect_state, expect_tokens
from seqfuse.nn._mamba_inner import Options, Selection, Weights, mamba_inner, project
from seqfuse.nn._steps import expect_step_range, init_step_bias
from seqfuse.nn.norm import Device
from seqfuse.ops.selective_scan import selective_scan
from seqfuse.ops.selective_state_update import selective_state_update


class MambaCache(NamedTuple):
    """What a layer remembers of the tokens so far. Zeros stand for none. It is data: gradients stop at it."""

    conv_state: Tensor  # (slots, d_inner, d_conv): the convolution's latest inputs, oldest first
    ssm_state: Tensor  # (slots, d_inner, d_state)


class StateSpaceLayer(nn.Module):
    """What Mamba and Mamba-2 share: a cache, and the checks of it and of the tokens."""

    d_model: int
    conv1d: nn.Conv1d
    D: nn.Parameter

    def _cache_shapes(self, slots: int) -> tuple[tuple[int, ...], ...]:
        raise NotImplementedError

    def _step(self, token: Tensor, state_indices: Tensor | None, cache: MambaCache) -> Tensor:
        """Mixes (batch, d_model), and moves a checked cache on in place."""
        raise NotImplementedError

    def _new_cache(self, slots: int, dtype: torch.dtype | None = None) -> MambaCache:
        zeros, (conv_shape, ssm_shape) = self.conv1d.weight.new_zeros, self._cache_shapes(slots)
        return MambaCache(zeros(conv_shape, dtype=dtype), zeros(ssm_shape, dtype=dtype or torch.float32))

    def _checked_step(self, token: Tensor, state_indices: Tensor | None, cache: MambaCache) -> Tensor:
        self._expect_input(token, "batch")
        self._expect_cache(cache, token.shape[0] if state_indices is None else None)
        return self._step(token, state_indices, cache)

    def _expect_input(self, tokens: Tensor, *axes: str, name: str = "hidden_states") -> None:
        expect_tokens(name, tokens, axes, "d_model", self.d_model)

    def _expect_cache(self, cache: MambaCache, slots: int | None) -> None:
        """Checks both states before either is written. Without `slots`, they may have any number."""
        if not isinstance(cache, MambaCache):
            raise TypeError(f"cache: got {type(cache).__name__}, expected a MambaCache")
        conv_shape, ssm_shape = self._cache_shapes(count_slots(cache.conv_state) if slots is None else slots)
        expect_state("conv_state", cache.conv_state, conv_shape, self.D.device)
        expect_state("ssm_state", cache.ssm_state, ssm_shape, self.D.device)


class MambaBase(StateSpaceLayer):
    """The parameters and the maths. A subclass adds the calling convention."""

    def __init__(
        self,
        d_model: int,
        *,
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
        recompute: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.d_model = expect_size("d_model", d_model)
        self.d_state = expect_size("d_state", d_state, most=256)
        self.d_conv = expect_size("d_conv", d_conv, least=2, most=8)
        self.expand = expand
        self.d_inner = expect_size("expand * d_model", int(expand * d_model))
        self.dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else expect_size("dt_rank", dt_rank)
        self.recompute = recompute
        if dt_init not in ("random", "constant"):
            raise ValueError(f'dt_init: got {dt_init!r}, expected "random" or "constant"')
        expect_step_range(dt_min, dt_max)
        self._dt_init = dt_min, dt_max, dt_init, dt_scale, dt_init_floor

        inner = self.d_inner
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, device, dtype)
        self.conv1d = sequences.convolution(inner, d_conv, conv_bias, device, dtype)
        self.x_proj = nn.Linear(inner, self.dt_rank + 2 * d_state, False, device, dtype)
        self.dt_proj = nn.Linear(self.dt_rank, inner, True, device, dtype)
        self.A_log = nn.Parameter(torch.empty(inner, d_state, device=device, dtype=torch.float32))
        self.D = nn.Parameter(torch.empty(inner, device=device, dtype=torch.float32))
        self.out_proj = nn.Linear(inner, d_model, bias, device, dtype)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises A_log, D and dt_proj. The other submodules keep PyTorch's defaults."""
        dt_min, dt_max, dt_init, dt_scale, dt_init_floor = self._dt_init
        bound = dt_scale / math.sqrt(self.dt_rank)
        if dt_init == "random":
            self.dt_proj.weight.uniform_(-bound, bound)
        else:
            self.dt_proj.weight.fill_(bound)
        init_step_bias(self.dt_proj.bias, dt_min, dt_max, dt_init_floor)
        self.A_log.copy_(torch.arange(1, self.d_state + 1, device=self.A_log.device).log())
        self.D.fill_(1)

    def _cache_shapes(self, slots: int) -> tuple[tuple[int, ...], ...]:
        return (slots, self.d_inner, self.d_conv), (slots, self.d_inner, self.d_state)

    def _mix(self, hidden_states: Tensor, cache: MambaCache | None) -> Tensor:
        """Both have been checked."""
        if cache is None and self.recompute:
            return self._fused(hidden_states)
        if cache is not None and sequences.is_step(hidden_states, None):
            return self._step(hidden_states[:, 0], None, cache)[:, None]
        return self._unfused(hidden_states, cache)

    def _fused(self, hidden_states: Tensor) -> Tensor:
        if hidden_states.is_cuda:  # the GPU's scan is fastest along rows of tokens, and the CPU's across channels
            xz = project(self.in_proj.weight, hidden_states.transpose(1, 2), channel_last=False)
            if self.in_proj.bias is not None:
                xz = xz + self.in_proj.bias.to(xz.dtype)[:, None]
        else:
            xz = self.in_proj(hidden_states).transpose(1, 2)
        weights = Weights(
            conv=self.conv1d.weight.squeeze(1),
            conv_bias=self.conv1d.bias,
            x_proj=self.x_proj.weight,
            A=self._rates(),
            D=self.D.float(),
            delta_bias=self.dt_proj.bias.float(),
            out_proj=self.out_proj.weight,
            out_bias=self.out_proj.bias,
        )
        return mamba_inner(xz, weights, Selection(self.dt_proj.weight), Options())

    def _unfused(self, hidden_states: Tensor, cache: MambaCache | None) -> Tensor:
        x, z = self.in_proj(hidden_states).chunk(2, dim=2)
        past = state = None
        if cache is not None:
            past, state = cache.conv_state, sequences.snapshot(cache.ssm_state, torch.float32)
        u = sequences.convolve(x, self.conv1d, past, None)
        delta, B, C = (each.mT for each in self._select(u))
        y, state = selective_scan(
            u.mT,
            delta,
            self._rates(),
            B,
            C,
            D=self.D.float(),
            z=z.mT,
            delta_bias=self.dt_proj.bias.float(),
            delta_softplus=True,
            initial_state=state,
            return_final_state=True,
        )
        if cache is not None:
            cache.conv_state.copy_(sequences.state_after(x.detach(), self.d_conv, past, None))
            cache.ssm_state.copy_(state.detach())
        out: Tensor = self.out_proj(y.mT)
        return out

    def _step(self, token: Tensor, state_indices: Tensor | None, cache: MambaCache) -> Tensor:
        x, z = self.in_proj(token).chunk(2, dim=1)
        u = sequences.convolve_step(x, self.conv1d, cache.conv_state, state_indices)
        delta, B, C = self._select(u)
        y = selective_state_update(
            cache.ssm_state,
            u,
            delta,
            self._rates(),
            B,
            C,
            D=self.D,
            z=z,
            delta_bias=self.dt_proj.bias,
            delta_softplus=True,
            state_indices=state_indices,
        )
        out: Tensor = self.out_proj(y)
        return out

    def _select(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """delta without its bias, B and C, all along the last axis."""
        low_rank, B, C = self.x_proj(u).split([self.dt_rank, self.d_state, self.d_state], dim=-1)
        return functional.linear(low_rank, self.dt_proj.weight), B, C

    def _rates(self) -> Tensor:
        return -self.A_log.float().exp()


class Mamba(MambaBase):
    """The mixer of a Mamba block, with the parameters and the initialisation of mamba_ssm's.

    Args:
        d_model: the features of a token.
        d_state: the state size, 1 to 256.
        d_conv: the convolution's width, 2 to 8.
        expand: the layer works on d_inner = expand * d_model channels.
        dt_rank: the rank of delta's projection; "auto" is d_model / 16, rounded up.
        dt_min, dt_max, dt_init_floor: a channel's step size starts log-uniform in the range, or at the floor.
        dt_init, dt_scale: dt_proj's weight is uniform up to dt_scale / sqrt(dt_rank) in size, or that "constant".
        conv_bias, bias: whether the convolution, and the input and output projections, have a bias.
        recompute: the backward pass makes most activations again instead of keeping them. This reads the projections'
            weights and does not call them, so turn it off for adapters or hooks on in_proj, x_proj or out_proj.
    """

    def forward(self, hidden_states: Tensor, cache: MambaCache | None = None) -> Tensor:
        """Mixes (batch, length, d_model). With a cache it continues from that, and moves it on in place."""
        self._expect_input(hidden_states, "batch", "length")
        if cache is not None:
            self._expect_cache(cache, hidden_states.shape[0])
        return self._mix(hidden_states, cache)

    def step(self, hidden_states: Tensor, cache: MambaCache, *, state_indices: Tensor | None = None) -> Tensor:
        """Continues by one token, (batch, d_model). It has no gradient, and a CUDA graph can capture it.

        state_indices, int32 or int64 (batch), names each item's slot of the cache. A negative one is padding.
        """
        return self._checked_step(hidden_states, state_indices, cache)

    def new_cache(self, slots: int) -> MambaCache:
        """The cache of `slots` sequences that have not begun. Its ssm_state is float32."""
        return self._new_cache(slots)
