"""The Mamba-2 layer."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqfuse.nn import _sequences as sequences
from seqfuse.nn._checks import expect_size
from seqfuse.nn._mamba2_inner import Options, Sizes, Weights, finish, mamba2_inner, scan
from seqfuse.nn._steps import expect_step_range, init_step_bias
from seqfuse.nn.mamba import MambaCache, StateSpaceLayer
from seqfuse.nn.norm import Device, RMSNorm
from seqfuse.ops.selective_state_update import selective_state_update
from seqfuse.ops.ssd import options_for

NO_LIMIT = (0.0, math.inf)


class Mamba2Base(StateSpaceLayer):
    """The parameters and the maths. A subclass adds the calling convention."""

    def __init__(
        self,
        d_model: int,
        *,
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
        norm_eps: float = 1e-5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] | None = NO_LIMIT,
        bias: bool = False,
        conv_bias: bool = True,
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
        self.d_ssm = self.d_inner if d_ssm is None else expect_size("d_ssm", d_ssm, most=self.d_inner)
        self.headdim = expect_size("headdim", headdim, most=512)
        if self.d_ssm % headdim:
            raise ValueError(f"headdim: got {headdim}, expected a divisor of d_ssm={self.d_ssm}")
        self.nheads = self.d_ssm // self.headdim
        self.ngroups = expect_size("ngroups", ngroups)
        if self.nheads % ngroups:
            raise ValueError(f"ngroups: got {ngroups}, expected a divisor of the {self.nheads} heads")
        if not 0 < A_init_range[0] <= A_init_range[1]:
            raise ValueError(f"A_init_range: got {A_init_range}, expected (least, most) with 0 < least <= most")
        expect_step_range(dt_min, dt_max)
        options_for(True, dt_limit)  # checks it, as a step would not
        self.conv_init, self.A_init_range, self._dt_init = conv_init, A_init_range, (dt_min, dt_max, dt_init_floor)
        self.D_has_hdim, self.rmsnorm, self.norm_before_gate = D_has_hdim, rmsnorm, norm_before_gate
        self.dt_limit, self.recompute = NO_LIMIT if dt_limit is None else dt_limit, recompute
        self._sizes = Sizes(self.d_inner - self.d_ssm, self.nheads, self.headdim, self.ngroups, self.d_state)

        self.in_proj = nn.Linear(d_model, sum(self._sizes.parts()), bias, device, dtype)
        self.conv1d = sequences.convolution(self._sizes.conv_channels(), d_conv, conv_bias, device, dtype)
        self.dt_bias = nn.Parameter(torch.empty(self.nheads, device=device, dtype=torch.float32))
        self.A_log = nn.Parameter(torch.empty_like(self.dt_bias))
        self.D = nn.Parameter(self.dt_bias.new_empty(self.d_ssm if D_has_hdim else self.nheads))
        if rmsnorm:
            self.norm = RMSNorm(
                self.d_ssm,
                eps=norm_eps,
                group_size=self.d_ssm // self.ngroups,
                gate_first=not norm_before_gate,
                device=device,
                dtype=dtype,
            )
        self.out_proj = nn.Linear(self.d_inner, d_model, bias, device, dtype)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises dt_bias, A_log, D and, with conv_init, the convolution. The rest keep their defaults."""
        if self.conv_init is not None:
            self.conv1d.weight.uniform_(-self.conv_init, self.conv_init)
        init_step_bias(self.dt_bias, *self._dt_init)
        self.A_log.copy_(torch.empty_like(self.A_log, dtype=torch.float32).uniform_(*self.A_init_range).log())
        self.D.fill_(1)

    def _mix(
        self, tokens: Tensor, cu_seqlens: Tensor | None, cache: MambaCache | None, seq_idx: Tensor | None = None
    ) -> Tensor:
        """With seq_idx, the cache is only written."""
        projected = self.in_proj(tokens)
        if cache is None and self.recompute:
            weights = self._weights(self.out_proj.weight, self.out_proj.bias)
            return mamba2_inner(projected, weights, self._options(), (None, cu_seqlens, seq_idx))[0]
        weights, options = self._weights(), self._options()
        mlp, z, xBC, dt = projected.split(self._sizes.parts(), dim=-1)
        conv_state = state = None
        if cache is not None and seq_idx is None:
            conv_state, state = cache.conv_state, sequences.snapshot(cache.ssm_state, torch.float32)
        convolved = sequences.convolve(xBC, self.conv1d, conv_state, cu_seqlens, seq_idx=seq_idx)
        y, state = scan(convolved, z, dt, weights, options, (state, cu_seqlens, seq_idx), cache is not None)
        if cache is not None:
            seen = xBC.detach()
            if seq_idx is not None:  # only the last sequence goes on
                seen = seen[:, -self.d_conv :].where((seq_idx == seq_idx[:, -1:])[:, -self.d_conv :, None], 0)
            cache.conv_state.copy_(sequences.state_after(seen, self.d_conv, cache.conv_state, cu_seqlens))
            cache.ssm_state.copy_(state.detach())
        out: Tensor = self.out_proj(finish(y, z, mlp, weights.norm, options))
        return out

    def _step(self, token: Tensor, state_indices: Tensor | None, cache: MambaCache) -> Tensor:
        weights, options = self._weights(), self._options()
        mlp, z, xBC, dt = self.in_proj(token).split(self._sizes.parts(), dim=-1)
        x, B, C = self._sizes.split_xBC(sequences.convolve_step(xBC, self.conv1d, cache.conv_state, state_indices))
        heads = self.nheads, self.headdim
        limited = tuple(self.dt_limit) != NO_LIMIT
        if limited:
            dt = functional.softplus(dt.float() + self.dt_bias).clamp(*self.dt_limit)
        y = selective_state_update(
            cache.ssm_state,
            x,
            dt[..., None].expand_as(x),
            weights.A[:, None, None].expand(*heads, self.d_state),
            B,
            C,
            D=self.D.view(self.nheads, -1).expand(heads),
            z=None if self.rmsnorm else z.unflatten(-1, heads),
            delta_bias=None if limited else self.dt_bias[:, None].expand(heads),
            delta_softplus=not limited,
            state_indices=state_indices,
        )
        out: Tensor = self.out_proj(finish(y, z, mlp, weights.norm, options))
        return out

    def _weights(self, out_proj: Tensor | None = None, out_bias: Tensor | None = None) -> Weights:
        return Weights(
            conv=self.conv1d.weight.squeeze(1),
            conv_bias=self.conv1d.bias,
            dt_bias=self.dt_bias,
            A=-self.A_log.float().exp(),
            D=self.D.view(self.nheads, self.headdim) if self.D_has_hdim else self.D,
            norm=self.norm.weight if self.rmsnorm else None,
            out_proj=out_proj,
            out_bias=out_bias,
        )

    def _options(self) -> Options:
        return Options(self._sizes, self.dt_limit, self.norm.eps if self.rmsnorm else 0.0, self.norm_before_gate)

    def _cache_shapes(self, slots: int) -> tuple[tuple[int, ...], ...]:
        return (slots, self._sizes.conv_channels(), self.d_conv), (slots, self.nheads, self.headdim, self.d_state)


class Mamba2(Mamba2Base):
    """The mixer of a Mamba-2 block, with the parameters and the initialisation of mamba_ssm's.

    Args:
        d_model: the features of a token.
        expand: the layer works on d_inner = expand * d_model channels.
        d_ssm: this many of them, by default all, go through the scan. The others form a gated MLP.
        headdim, d_state, ngroups: the size of a head and of its state, and the number of groups that share B and C.
        d_conv, conv_init: the convolution's width, 2 to 8, and a bound for its uniform initial weights.
        A_init_range: -A starts uniform in this range.
        D_has_hdim: the skip term has a weight for each channel, not for each head.
        rmsnorm, norm_before_gate, norm_eps: the scan's output has an RMS norm, after its gate or before.
        dt_min, dt_max, dt_init_floor: a head's step size starts log-uniform in the range, or at the floor.
        dt_limit: step sizes are clamped to this range.
        conv_bias, bias: whether the convolution, and the input and output projections, have a bias.
        recompute: the backward pass makes most activations again instead of keeping them. This reads out_proj's
            weights and does not call it, so turn it off for an adapter or a hook there.
    """

    def forward(
        self,
        hidden_states: Tensor,
        cache: MambaCache | None = None,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """Mixes (batch, length, d_model). With a cache it continues from that, and moves it on in place.

        Args:
            mask: (batch, length), 0 for padding, which gives zeros and is skipped wherever it lies.
            cu_seqlens: (sequences + 1), the boundaries of sequences packed into a batch of 1.
        """
        self._expect_input(hidden_states, "batch", "length")
        if mask is not None:
            sequences.expect_mask(mask, hidden_states, cu_seqlens)
        if cache is not None:
            self._expect_cache(cache, sequences.count_sequences(hidden_states, cu_seqlens))
            if sequences.is_step(hidden_states, cu_seqlens):
                return sequences.step_without_padding(partial(self._step, cache=cache), hidden_states, mask)
        if mask is None:
            return self._mix(hidden_states, cu_seqlens, cache)
        return sequences.without_padding(partial(self._mix, cache=cache), hidden_states, mask)

    def step(self, hidden_states: Tensor, cache: MambaCache, *, state_indices: Tensor | None = None) -> Tensor:
        """Continues by one token, (batch, d_model). It has no gradient, and a CUDA graph can capture it.

        state_indices, int32 or int64 (batch), names each item's slot of the cache. A negative one is padding.
        """
        return self._checked_step(hidden_states, state_indices, cache)

    def new_cache(self, slots: int) -> MambaCache:
        """The cache of `slots` sequences that have not begun. Its ssm_state is float32."""
        return self._new_cache(slots)
