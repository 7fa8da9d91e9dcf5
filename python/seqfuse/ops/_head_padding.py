"""Head sizes that the tuned GPU kernels lack, for the adapters whose originals take any size at full speed."""

from typing import Any

from seqfuse.frameworks import Array
from seqfuse.ops.attention import attention, is_tensor

_MULTIPLE = 8


def attention_for(q: Array, v: Array) -> Any:
    """The function that runs these tensors on tuned kernels."""
    try:
        fits = q.shape[-1] % _MULTIPLE == 0 and v.shape[-1] % _MULTIPLE == 0
    except (AttributeError, IndexError, RuntimeError):  # attention says what is wrong
        return attention
    return attention if fits or not (is_tensor(q) and q.is_cuda) else _padded_attention


def needs_padding(array: Array) -> bool:
    return bool(array.shape[-1] % _MULTIPLE != 0 and is_tensor(array) and array.is_cuda)


def _padded_attention(q: Array, k: Array, v: Array, *, scale: float | None, return_lse: bool, **options: Any) -> Any:
    """attention on copies of torch tensors whose heads are filled up with zeros."""
    from torch.nn.functional import pad

    head_size, value_size = q.shape[-1], v.shape[-1]
    if is_tensor(k) and k.shape[-1:] == (head_size,):  # otherwise the error must show the caller's shapes
        q, k, v = [pad(each, (0, -each.shape[-1] % _MULTIPLE)) if needs_padding(each) else each for each in (q, k, v)]
    out, lse = attention(q, k, v, scale=head_size**-0.5 if scale is None else scale, return_lse=True, **options)
    out = out[..., :value_size].contiguous()
    return (out, lse) if return_lse else out
