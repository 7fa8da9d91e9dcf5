"""The Gated DeltaNet layer."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqfuse.nn import _sequences as sequences
from seqfuse.nn._checks import count_slots, expect_size, expect_state, expect_tokens
from seqfuse.nn._steps import init_step_bias
from seqfuse.nn.norm import Device, RMSNorm
from seqfuse.ops.gated_delta_rule import gated_delta_rule, gated_delta_rule_step


class GatedDeltaNetCache(NamedTuple):
    """What a layer remembers of the tokens so far. Zeros stand for none. It is data: gradients stop at it."""

    conv_state: Tensor  # (slots, 2 * key_dim + value_dim, conv_size): the latest q, k and v inputs, oldest first
    recurrent_state: Tensor  # float32 (slots, num_v_heads, head_v_dim, head_dim)


class Memory(NamedTuple):
    """A cache's contents with a state for each convolution, of which there are three or none."""

    conv_states: Sequence[Tensor]
    recurrent_state: Tensor


class GatedDeltaNetBase(nn.Module):
    """The parameters and the maths. A subclass adds the calling convention."""

    q_conv1d: nn.Conv1d
    k_conv1d: nn.Conv1d
    v_conv1d: nn.Conv1d

    def __init__(
        self,
        hidden_size: int,
        *,
        num_heads: int = 6,
        head_dim: int = 256,
        expand_v: float = 2,
        num_v_heads: int | None = None,
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        norm_eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = expect_size("hidden_size", hidden_size)
        self.num_heads = expect_size("num_heads", num_heads)
        self.num_v_heads = self.num_heads if num_v_heads is None else expect_size("num_v_heads", num_v_heads)
        if self.num_v_heads % num_heads:
            raise ValueError(f"num_v_heads: got {num_v_heads}, expected a multiple of num_heads={num_heads}")
        self.head_dim = self.head_k_dim = expect_size("head_dim", head_dim, most=256)
        self.expand_v = expand_v
        self.head_v_dim = expect_size("expand_v * head_dim", round(expand_v * head_dim), most=512)
        if not math.isclose(self.head_v_dim, expand_v * head_dim, rel_tol=1e-5):
            raise ValueError(f"expand_v: got {expand_v}, expected one whose product with head_dim={head_dim} is whole")
        self.key_dim, self.value_dim = self.num_heads * self.head_dim, self.num_v_heads * self.head_v_dim
        self.use_gate, self.use_short_conv, self.allow_neg_eigval = use_gate, use_short_conv, allow_neg_eigval
        self.conv_size = expect_size("conv_size", conv_size, least=2, most=8) if use_short_conv else conv_size
        self.conv_bias = conv_bias

        def projection(features: int) -> nn.Linear:
            return nn.Linear(hidden_size, features, False, device, dtype)

        self._channels = (self.key_dim, self.key_dim, self.value_dim)
        self.q_proj, self.k_proj, self.v_proj = map(projection, self._channels)
        self.a_proj, self.b_proj = projection(self.num_v_heads), projection(self.num_v_heads)
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads, device=device, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty_like(self.A_log))
        if use_short_conv:
            self.q_conv1d, self.k_conv1d, self.v_conv1d = (
                sequences.convolution(channels, conv_size, conv_bias, device, dtype) for channels in self._channels
            )
        if use_gate:
            self.g_proj = projection(self.value_dim)
        self.o_norm = RMSNorm(self.head_v_dim, eps=norm_eps, device=device, dtype=dtype)
        self.o_proj = nn.Linear(self.value_dim, hidden_size, False, device, dtype)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialises A_log and dt_bias. The submodules keep their defaults."""
        self.A_log.copy_((16 - torch.empty_like(self.A_log, dtype=torch.float32).uniform_(0, 16)).log())
        init_step_bias(self.dt_bias, 0.001, 0.1, 1e-4)

    def _mix(
        self, tokens: Tensor, past: Memory | None, cu_seqlens: Tensor | None, remember: bool
    ) -> tuple[Tensor, Memory | None]:
        """Returns the output and, if asked, a new memory. Gradients pass through both memories."""
        qkv = [self.q_proj(tokens), self.k_proj(tokens), self.v_proj(tokens)]
        conv_states = []
        if self.use_short_conv:
            for index, conv in enumerate((self.q_conv1d, self.k_conv1d, self.v_conv1d)):
                state = None if past is None else past.conv_states[index]
                if remember:
                    conv_states.append(sequences.state_after(qkv[index], self.conv_size, state, cu_seqlens))
                qkv[index] = sequences.convolve(qkv[index], conv, state, cu_seqlens)
        else:
            qkv = [functional.silu(each) for each in qkv]
        results = gated_delta_rule(
            *self._rule_inputs(tokens, *qkv),
            **self._rule_options(),
            initial_state=None if past is None else past.recurrent_state,
            return_final_state=remember,
            cu_seqlens=cu_seqlens,
        )
        if not remember:
            return self._project_out(results, tokens), None
        return self._project_out(results[0], tokens), Memory(conv_states, results[1])

    def _step(self, token: Tensor, state_indices: Tensor | None, memory: Memory) -> Tensor:
        """Mixes (batch, hidden_size), and moves the memory on in place."""
        qkv = [self.q_proj(token), self.k_proj(token), self.v_proj(token)]
        if self.use_short_conv:
            each = zip(qkv, (self.q_conv1d, self.k_conv1d, self.v_conv1d), memory.conv_states, strict=True)
            qkv = [sequences.convolve_step(x, conv, state, state_indices) for x, conv, state in each]
        else:
            qkv = [functional.silu(each) for each in qkv]
        inputs = (each[:, None] for each in self._rule_inputs(token, *qkv))
        out = gated_delta_rule_step(
            *inputs,
            **self._rule_options(),
            initial_state=memory.recurrent_state,
            in_place=True,
            state_indices=state_indices,
        )
        return self._project_out(out[:, 0], token)

    def _rule_inputs(self, tokens: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        keys, values = (self.num_heads, self.head_dim), (self.num_v_heads, self.head_v_dim)
        heads = q.unflatten(-1, keys), k.unflatten(-1, keys), v.unflatten(-1, values)
        return *heads, self.a_proj(tokens), self.b_proj(tokens)

    def _rule_options(self) -> dict[str, Any]:
        return {
            "normalize_qk": True,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "beta_activation": "double_sigmoid" if self.allow_neg_eigval else "sigmoid",
            "state_v_first": True,
        }

    def _project_out(self, mixed: Tensor, tokens: Tensor) -> Tensor:
        gate = self.g_proj(tokens).view_as(mixed) if self.use_gate else None
        out: Tensor = self.o_proj(self.o_norm(mixed, gate=gate).flatten(-2))
        return out

    def _expect_input(self, hidden_states: Tensor, *axes: str) -> None:
        expect_tokens("hidden_states", hidden_states, axes, "hidden_size", self.hidden_size)

    def _state_shape(self, slots: int) -> tuple[int, ...]:
        return slots, self.num_v_heads, self.head_v_dim, self.head_dim


class GatedDeltaNet(GatedDeltaNetBase):
    """The mixer of a Gated DeltaNet block, with the parameters and the initialisation of fla's.

    Args:
        hidden_size: the features of a token.
        num_heads, head_dim: the number and the size of the query and key heads.
        num_v_heads: the number of value heads, a multiple of num_heads and by default that.
        expand_v: a value head's size is expand_v * head_dim.
        use_gate: the output's norm is gated by another projection.
        use_short_conv, conv_size, conv_bias: q, k and v go through causal convolutions of this width, 2 to 8.
        allow_neg_eigval: beta ranges up to 2, not 1.
        norm_eps: the epsilon of the output's RMS norm.
    """

    def forward(
        self,
        hidden_states: Tensor,
        cache: GatedDeltaNetCache | None = None,
        *,
        mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """Mixes (batch, length, hidden_size). With a cache it continues from that, and moves it on in place.

        Args:
            mask: (batch, length), 0 for padding, which gives zeros and is skipped wherever it lies.
            cu_seqlens: (sequences + 1), the boundaries of sequences packed into a batch of 1.
        """
        self._expect_input(hidden_states, "batch", "length")
        if mask is not None:
            sequences.expect_mask(mask, hidden_states, cu_seqlens)
        memory = None if cache is None else self._memory_in(cache, sequences.count_sequences(hidden_states, cu_seqlens))
        if memory is not None and sequences.is_step(hidden_states, cu_seqlens):
            return sequences.step_without_padding(partial(self._step, memory=memory), hidden_states, mask)
        if mask is None:
            return self._continue(hidden_states, cu_seqlens, memory)
        return sequences.without_padding(partial(self._continue, memory=memory), hidden_states, mask)

    def step(self, hidden_states: Tensor, cache: GatedDeltaNetCache, *, state_indices: Tensor | None = None) -> Tensor:
        """Continues by one token, (batch, hidden_size). It has no gradient, and a CUDA graph can capture it.

        state_indices, int32 or int64 (batch), names each item's slot of the cache. A negative one is padding.
        """
        self._expect_input(hidden_states, "batch")
        memory = self._memory_in(cache, hidden_states.shape[0] if state_indices is None else None)
        return self._step(hidden_states, state_indices, memory)

    def new_cache(self, slots: int) -> GatedDeltaNetCache:
        """The cache of `slots` sequences that have not begun."""
        zeros = self.o_proj.weight.new_zeros
        return GatedDeltaNetCache(zeros(self._conv_shape(slots)), zeros(self._state_shape(slots), dtype=torch.float32))

    def _continue(self, tokens: Tensor, cu_seqlens: Tensor | None, memory: Memory | None) -> Tensor:
        if memory is None:
            return self._mix(tokens, None, cu_seqlens, False)[0]
        past = Memory(memory.conv_states, sequences.snapshot(memory.recurrent_state, torch.float32))
        out, latest = self._mix(tokens, past, cu_seqlens, True)
        assert latest is not None
        for old, new in zip((*memory[0], memory[1]), (*latest[0], latest[1]), strict=True):
            old.copy_(new.detach())
        return out

    def _conv_shape(self, slots: int) -> tuple[int, ...]:
        return slots, sum(self._channels), self.conv_size if self.use_short_conv else 0

    def _memory_in(self, cache: GatedDeltaNetCache, slots: int | None) -> Memory:
        """Checks both states before either is written."""
        if not isinstance(cache, GatedDeltaNetCache):
            raise TypeError(f"cache: got {type(cache).__name__}, expected a GatedDeltaNetCache")
        conv_state, state = cache
        slots = count_slots(conv_state) if slots is None else slots
        expect_state("conv_state", conv_state, self._conv_shape(slots), self.A_log.device)
        expect_state("recurrent_state", state, self._state_shape(slots), self.A_log.device, (torch.float32,))
        return Memory(conv_state.split(self._channels, dim=1) if self.use_short_conv else (), state)
