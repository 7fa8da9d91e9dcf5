"""Importing this module makes attn_implementation="seqfuse" available to transformers' models."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils.import_utils import is_tracing

from seqfuse.integrations._masks import Options, boundaries, make_mask, values_of
from seqfuse.ops.attention import attention

__all__: list[str] = []

_PADDING = frozenset(("key_starts", "key_lengths", "mask"))

# For each position_ids, the first layer that read it and its sequences. A GPU is then waited for once in each pass.
_packings: Any = WeakIdKeyDictionary()


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    deterministic: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, length, head_size) to ((batch, length, heads, value_size), no weights)."""
    _refuse_unknown(kwargs)
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    if attention_mask is None or attention_mask.ndim == 2:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options = _layer_options(causal, sliding_window, attention_mask, keys)
    else:
        options = _mask_options(attention_mask, (batch, 1, queries, keys), position_bias is not None)
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if "bias" in options:
        if options["bias"].dtype != query.dtype:
            options["bias"] = options["bias"].float()
    elif _PADDING.isdisjoint(options):
        options |= _packing(module, kwargs, batch, queries, keys)

    options.update(
        scale=scaling, dropout=dropout, softcap=softcap or 0.0, sinks=s_aux, deterministic=bool(deterministic)
    )
    if "cu_seqlens_q" not in options:
        return attention(query, key, value, layout="bhsd", **options).transpose(1, 2).contiguous(), None
    packed = (each.transpose(1, 2).flatten(0, 1)[None] for each in (query, key, value))
    return attention(*packed, **options)[0].unflatten(0, (batch, queries)).contiguous(), None


def _refuse_unknown(kwargs: dict[str, Any]) -> None:
    """Models hand on every keyword that they were given. These are the ones that ask something of attention."""
    for name in ("indices", "block_indices"):
        if kwargs.get(name) is not None:
            raise NotImplementedError(f'{name}: got a sparse pattern, expected None; use attn_implementation="sdpa"')
    if kwargs.get("output_attentions"):
        warnings.warn('seqfuse does not give attention weights; attn_implementation="eager" does', stacklevel=3)


def _layer_options(causal: bool, window: int | None, padding: Tensor | None, keys: int) -> Options:
    """FlashAttention's convention: the layer states the pattern, and a (batch, keys) mask only the padding."""
    options: Options = {"causal": causal}
    if window is not None and window < keys:
        options["window"] = window - 1
    if padding is not None:
        options["mask"] = padding[:, None, None].bool()
    return options


def _mask_options(mask: Tensor, shape: tuple[int, ...], with_bias: bool) -> Options:
    """A four-dimensional mask states the whole pattern."""
    options: Options | None = getattr(mask, "seqfuse_options", None)
    if options is not None and mask.shape == shape and not (with_bias and "cu_seqlens_q" in options):
        return dict(options)
    return {"mask" if mask.dtype is torch.bool else "bias": values_of(mask)}


def _packing(module: nn.Module, kwargs: dict[str, Any], batch: int, queries: int, keys: int) -> Options:
    """The sequences that a padding-free batch states. transformers puts them in the mask only if there is no cache."""
    if kwargs.get("cu_seq_lens_q") is not None and kwargs.get("cu_seq_lens_k") is not None:
        return {"cu_seqlens_q": kwargs["cu_seq_lens_q"], "cu_seqlens_k": kwargs["cu_seq_lens_k"]}
    positions = kwargs.get("position_ids")
    if queries < 2 or queries != keys or positions is None or is_tracing():
        return {}
    if positions.shape not in ((1, queries), (batch, queries)):
        return {}
    stamp = batch, None if positions.is_inference() else positions._version
    reader, last_stamp, starts = _packings.get(positions, (None, None, None))
    if reader == id(module) or stamp != last_stamp:
        starts = None
        if positions.diff().min().item() <= 0:  # rarely, and a GPU idles for as long as this takes
            starts = boundaries((positions == positions.amin(dim=1, keepdim=True)).expand(batch, -1))
        _packings[positions] = id(module), stamp, starts
    return {} if starts is None else {"cu_seqlens_q": starts, "cu_seqlens_k": starts}


AttentionInterface.register("seqfuse", _attend)
AttentionMaskInterface.register("seqfuse", make_mask)
