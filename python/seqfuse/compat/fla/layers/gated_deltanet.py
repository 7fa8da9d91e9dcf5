"""seqfuse.nn.GatedDeltaNet with fla's arguments and cache."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqfuse.compat._options import not_built
from seqfuse.nn import _sequences as sequences
from seqfuse.nn._checks import expect_state
from seqfuse.nn.gated_deltanet import GatedDeltaNetBase, Memory


class GatedDeltaNet(GatedDeltaNetBase):
    """Both modes compute one function and have a gradient. The kernel is chosen by the number of tokens."""

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        if mode not in ("chunk", "fused_recurrent"):
            raise ValueError(f'mode: got {mode!r}, expected "chunk" or "fused_recurrent"')
        super().__init__(
            hidden_size,
            num_heads=num_heads,
            head_dim=head_dim,
            expand_v=expand_v,
            num_v_heads=num_v_heads,
            use_gate=use_gate,
            use_short_conv=use_short_conv,
            allow_neg_eigval=allow_neg_eigval,
            conv_size=conv_size,
            conv_bias=conv_bias,
            norm_eps=norm_eps,
            device=kwargs.get("device"),
            dtype=kwargs.get("dtype"),
        )
        self.mode, self.layer_idx = mode, layer_idx
        for parameter in (self.A_log, self.dt_bias):
            vars(parameter)["_no_weight_decay"] = True  # training scripts written for the original look for this

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Any]:
        """attention_mask is (batch, tokens so far), 0 for padding. Of the other keywords, cu_seqlens packs sequences.
        There are no attention weights to return, so the second result is always None."""
        self._expect_input(hidden_states, "batch", "length")
        if kwargs.get("cp_context") is not None:
            raise not_built("cp_context", kwargs["cp_context"], None)
        cu_seqlens, length, mask = kwargs.get("cu_seqlens"), hidden_states.shape[1], None
        if attention_mask is not None:
            mask = attention_mask[:, attention_mask.shape[1] - length :] if attention_mask.ndim == 2 else attention_mask
            sequences.expect_mask(mask, hidden_states, cu_seqlens, "attention_mask")
        past = self._memory_in(past_key_values, sequences.count_sequences(hidden_states, cu_seqlens))
        remember = bool(use_cache) and past_key_values is not None
        latest: Memory | None = None

        def mix(tokens: Tensor, boundaries: Any) -> Tensor:
            nonlocal latest
            out, latest = self._mix(tokens, past, boundaries, remember)
            return out

        if past is not None and remember and sequences.is_step(hidden_states, cu_seqlens):
            latest = past
            out = sequences.step_without_padding(partial(self._step, memory=past), hidden_states, mask)
        elif mask is None:
            out = mix(hidden_states, cu_seqlens)
        else:
            out = sequences.without_padding(mix, hidden_states, mask)
        if latest is not None:
            past_key_values.update(
                layer_idx=self.layer_idx,
                recurrent_state=latest.recurrent_state,
                conv_state=tuple(latest.conv_states) or None,
                offset=length,
            )
        return out, None, past_key_values

    def _memory_in(self, cache: Any, count: int) -> Memory | None:
        if cache is None:
            return None
        if self.layer_idx is None:
            raise ValueError("layer_idx: got None, expected this layer's index in past_key_values")
        entry = cache[self.layer_idx] if len(cache) > self.layer_idx else None
        if entry is None or entry["recurrent_state"] is None:
            return None
        device, state = self.A_log.device, entry["recurrent_state"]
        expect_state("recurrent_state", state, self._state_shape(count), device, (torch.float32,))
        if not self.use_short_conv:
            return Memory((), state)
        for conv_state, channels in zip(entry["conv_state"], self._channels, strict=True):
            expect_state("conv_state", conv_state, (count, channels, self.conv_size), device)
        return Memory(entry["conv_state"], state)
