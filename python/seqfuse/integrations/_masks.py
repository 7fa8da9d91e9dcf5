"""transformers' attention masks, as options of seqfuse.attention.

A model builds its mask once and hands it to every layer, and on the way it may slice or combine it. So a mask here
always means what the one for "sdpa" means. If a few options say the same, it carries them as its `seqfuse_options`,
and the kernels never read it. Whatever a model derives from it has no such attribute, and is read as a mask.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

Options = dict[str, Any]

# transformers states a pattern as nested closures. One that is not listed here is built as a dense mask.
_BOTH = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Tensor | None:
    """A bool (batch, 1, queries, keys) mask, or None if every query sees every key."""
    _expect_attention_interface(kwargs.get("config"))

    def dense() -> Tensor:
        geometry = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
        mask: Tensor = masking_utils.sdpa_mask(*geometry, allow_is_causal_skip=False, device=device, **kwargs)
        return mask

    options = _pattern(mask_function)
    if options is None:
        return dense()
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        if not is_tracing(padding) and padding.all():
            padding = None

    first = q_offset - kv_offset  # the row of the keys at which the first query stands; a tensor in a static cache
    aligned = not isinstance(first, Tensor) and first + q_length == kv_length
    # A static cache's steps are compiled. They need an ordinary tensor, whose options keep their form as it fills.
    may_skip = allow_is_causal_skip or allow_is_bidirectional_skip
    compiled = is_tracing() or (q_length == 1 and not may_skip)
    if not (options["causal"] or "window" in options):
        options |= _any_order_keys(padding)
    elif aligned and not compiled:
        if "window" in options and options["window"][0] >= max(q_length, kv_length) - 1:
            del options["window"]
        options |= _ordered_keys(padding, first, q_length)
    elif options["causal"] and (isinstance(first, Tensor) or first + q_length <= kv_length):
        if not (aligned and may_skip):
            options["key_lengths"] = torch.zeros(batch_size, dtype=torch.int64, device=device) + (first + q_length)
        options |= _ordered_keys(padding, first, q_length)
    else:
        return dense()

    if may_skip and len(options) == 1 and not options["causal"]:
        return None
    if compiled or isinstance(first, Tensor):
        mask: Any = dense()
        mask.seqfuse_options = options
        return mask  # type: ignore[no-any-return]
    return _LazyMask((batch_size, 1, q_length, kv_length), device, _Contents(options, dense))


def boundaries(is_first: Tensor) -> Tensor:
    """The cu_seqlens of a batch laid end to end, from (batch, length) flags of the tokens that begin a sequence."""
    flags = torch.nn.functional.pad(is_first[:, 1:], (1, 0), value=True).flatten()
    return torch.nn.functional.pad(flags, (0, 1), value=True).nonzero()[:, 0]


def _pattern(function: Any) -> Options | None:
    """Its options apart from padding, or None if there are none that say the same."""
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {"causal": False}
    if torch.compiler.is_compiling() or getattr(function, "__code__", None) is not _BOTH:
        return None
    parts = _captured(function)
    if len(parts) != 2:
        return None
    first_code, second_code = (getattr(each, "__code__", None) for each in parts)
    if first_code is _WINDOW and parts[1] is masking_utils.causal_mask_function and _captured(parts[0]) > 0:
        return {"causal": True, "window": (_captured(parts[0]) - 1, 0)}
    if first_code is _TWO_SIDED_WINDOW and parts[1] is masking_utils.bidirectional_mask_function:
        return {"causal": False, "window": (_captured(parts[0]),) * 2}
    if second_code is _PACKED and not is_tracing() and (options := _pattern(parts[0])) is not None:
        ids = _captured(parts[1])
        starts = boundaries(ids != ids.roll(1, dims=1))
        return options | {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    return None


def _captured(closure: Any) -> Any:
    return closure.__closure__[0].cell_contents


def _runs(padding: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each row's real keys start and end, and whether they are one run in every row."""
    starts = padding.byte().argmax(dim=1)
    ends = starts + padding.sum(dim=1)
    rows = torch.arange(padding.shape[1], device=padding.device)
    return starts, ends, (padding == (rows >= starts[:, None]) & (rows < ends[:, None])).all()


def _any_order_keys(padding: Tensor | None) -> Options:
    """Hides padding from queries whose position does not matter."""
    if padding is None:
        return {}
    if not is_tracing(padding):
        starts, ends, whole = _runs(padding)
        if whole:
            return {"key_starts": starts, "key_lengths": ends}
    return {"mask": padding[:, None, None]}


def _ordered_keys(padding: Tensor | None, first: Any, queries: int) -> Options:
    """Hides padding and leaves each query where it stands, so that the padding's own outputs are sdpa's too."""
    if padding is None:
        return {}
    if not is_tracing(padding):
        starts, ends, whole = _runs(padding)
        whole, on_left, on_right = torch.stack((whole, starts.any(), (ends < first + queries).any())).tolist()
        if whole and not on_right:
            return {"key_starts": starts}
        if whole and not on_left and first == 0:
            return {"key_lengths": ends, "top_left": True}
    return {"mask": padding[:, None, None]}


def _expect_attention_interface(config: Any) -> None:
    """transformers lets any model take our name, and one with attention code of its own would misread our masks."""
    if not torch.compiler.is_compiling() and _has_own_attention(type(config).__module__):
        raise ValueError(
            f'attn_implementation: got "seqfuse", expected another for {config.model_type}, whose layers do not use '
            "transformers' AttentionInterface"
        )


@functools.cache
def _has_own_attention(config_module: str) -> bool:
    if not config_module.startswith("transformers.models."):
        return False
    modeling = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    return modeling is not None and not hasattr(modeling, "ALL_ATTENTION_FUNCTIONS")


class _Contents:
    """What a lazy mask and its aliases share."""

    def __init__(self, options: Options, build: Callable[[], Tensor]) -> None:
        self.options: Options | None = options
        self.build = build

    @functools.cached_property
    def values(self) -> Tensor:
        self.options = None  # the model may now write to it
        return self.build()


class _LazyMask(Tensor):
    """A mask that takes no memory unless an operation of PyTorch needs its values."""

    contents: _Contents

    def __new__(cls, shape: tuple[int, ...], device: torch.device | str, contents: _Contents) -> "_LazyMask":
        mask: _LazyMask = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=torch.device(device))
        mask.contents = contents
        return mask

    def __init__(self, *_: Any) -> None:
        pass

    @property
    def seqfuse_options(self) -> Options | None:
        return self.contents.options

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # activation checkpointing does this to a layer's arguments
            return cls(tuple(args[0].shape), args[0].device, args[0].contents)
        args, kwargs = tree_map_only(cls, values_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def values_of(mask: Tensor) -> Tensor:
    """The mask as an ordinary tensor."""
    return mask.contents.values if isinstance(mask, _LazyMask) else mask
