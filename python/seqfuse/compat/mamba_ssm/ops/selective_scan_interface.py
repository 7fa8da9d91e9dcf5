"""The selective scan under mamba_ssm's names."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.compat._dtypes import widened
from seqfuse.frameworks import framework_of
from seqfuse.ops.selective_scan import differentiable_scan
from seqfuse.reference.selective_scan import selective_scan as reference_scan

from ._inner import mamba_inner_fn, mamba_inner_ref

__all__ = ["mamba_inner_fn", "mamba_inner_ref", "selective_scan_fn", "selective_scan_ref"]

_WEIGHT_DTYPES = (torch.float32, torch.complex64)


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """seqfuse.selective_scan, except that autocast casts nothing, the last state has no gradient, and dtypes may be
    mixed: the scan then runs in float32, and the output is in u's dtype."""
    framework = framework_of(u, "u")
    dtype = u.dtype
    inputs = (u, delta, A, B, C, D, z, delta_bias, None, None)
    if _is_mixed(*inputs[:8]):
        inputs = _unmixed(inputs)
    results = differentiable_scan(framework, inputs, (delta_softplus, False), return_last_state)
    out = results[0] if return_last_state else results
    if inputs[0] is not u:
        out = out.to(dtype)
    return (out, results[1].detach()) if return_last_state else out


def selective_scan_ref(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """The same in plain PyTorch, in float32 throughout."""
    out, state = reference_scan(
        *map(widened, (u, delta, A, B, C)),
        D=widened(D),
        z=widened(z),
        delta_bias=widened(delta_bias),
        delta_softplus=delta_softplus,
        return_final_state=True,
    )
    return (out.to(u.dtype), state) if return_last_state else out.to(u.dtype)


def _is_mixed(u: Any, delta: Any, A: Any, B: Any, C: Any, D: Any, z: Any, delta_bias: Any) -> bool:
    """A quick test that is false for the usual call, and for one that only the library's own error can explain."""
    dtype = u.dtype
    try:
        return not (
            delta.dtype is dtype
            and A.dtype in _WEIGHT_DTYPES
            and B.dtype is (dtype if B.ndim > 2 else A.dtype)
            and C.dtype is (dtype if C.ndim > 2 else A.dtype)
            and (z is None or z.dtype is dtype)
            and (D is None or D.dtype is torch.float32)
            and (delta_bias is None or delta_bias.dtype is torch.float32)
        )
    except AttributeError:
        return False


def _unmixed(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Weights in float32, and what has a value for each token too unless it is all of one dtype."""
    by_token = [isinstance(each, Tensor) and each.ndim > 2 for each in inputs]
    agree = len({each.dtype for each, varies in zip(inputs, by_token, strict=True) if varies}) == 1
    return tuple(each if varies and agree else widened(each) for each, varies in zip(inputs, by_token, strict=True))
