"""Where mamba_ssm's layers keep their states."""

from typing import Any

from seqfuse.compat._options import not_built
from seqfuse.nn.mamba import MambaCache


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
        caches[layer.layer_idx] = layer._new_cache(slots, None, None)
    cache = MambaCache(*caches[layer.layer_idx])
    layer._expect_cache(cache, slots)
    if inference_params.seqlen_offset == 0:
        for state in cache:
            state.zero_()
    return cache
