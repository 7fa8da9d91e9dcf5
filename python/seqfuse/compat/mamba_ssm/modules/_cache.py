"""Where mamba_ssm's layers keep their states."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.compat._options import not_built
from seqfuse.nn.mamba import MambaCache, StateSpaceLayer


class Stepping(StateSpaceLayer):
    """The two methods by which mamba_ssm's callers hold a layer's states themselves."""

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self._expect_input(hidden_states, "batch", "length")
        if hidden_states.shape[1] != 1:
            raise ValueError(f"hidden_states: got {hidden_states.shape[1]} tokens, expected 1")
        out = self._checked_step(hidden_states[:, 0], None, MambaCache(conv_state, ssm_state))
        return out[:, None], conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """The states' size does not depend on max_seqlen. Without a dtype, ssm_state is float32."""
        return self._new_cache(batch_size, dtype)


def caches_of(inference_params: Any, layer: Any) -> dict[Any, Any]:
    """Every layer's entries, once it is clear that this layer can have one."""
    if layer.layer_idx is None:
        raise ValueError("layer_idx: got None, expected this layer's key among the caches of inference_params")
    if offset := getattr(inference_params, "batch_size_offset", 0):
        raise not_built("inference_params.batch_size_offset", offset, 0)
    caches: dict[Any, Any] = inference_params.key_value_memory_dict
    return caches


def cache_in(inference_params: Any, layer: Any, slots: int) -> MambaCache:
    """The layer's entry, made if it has none, and zeroed at the start of a sequence."""
    caches = caches_of(inference_params, layer)
    if layer.layer_idx not in caches:
        caches[layer.layer_idx] = layer._new_cache(slots)
    cache = MambaCache(*caches[layer.layer_idx])
    layer._expect_cache(cache, slots)
    if inference_params.seqlen_offset == 0:
        for state in cache:
            state.zero_()
    return cache
