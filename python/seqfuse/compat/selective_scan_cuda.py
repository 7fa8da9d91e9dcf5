"""mamba_ssm's compiled module, which forks call from autograd functions of their own. It works on the CPU too."""

import warnings
import weakref

import torch
from torch import Tensor
from torch.nn import functional

from seqfuse.frameworks.torch import FRAMEWORK
from seqfuse.ops.selective_scan import selective_scan_backward, selective_scan_forward

_CHUNK = 2048  # the original's, which sets the shape of x

# The original's backward pass starts from x. Ours needs checkpoints, which live as long as x's memory does.
_checkpoints: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()


@torch.no_grad()
def fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    /,
) -> list[Tensor]:
    """Returns [out, x], then with z the gated output. x[:, :, -1, 1::2] is the last state, and the rest of x is 0."""
    FRAMEWORK.check(u, "u")
    if z is not None:
        _expect_like(z, "z", u)
    inputs = (u, delta, A, B, C, D, None, delta_bias, None, None)
    out, state, checkpoints = selective_scan_forward(
        FRAMEWORK, inputs, (delta_softplus, False), with_final_state=True, with_checkpoints=True
    )
    if out.stride() != delta.stride():  # callers flatten it in the order that they gave delta
        out = torch.empty_like(delta).copy_(out)
    batch, channels, length = u.shape
    x = state.new_zeros(batch, channels, max(-(-length // _CHUNK), 1), 2 * A.shape[1])
    x[:, :, -1, 1::2] = state
    _checkpoints[x.untyped_storage()] = checkpoints
    return [out, x] if z is None else [out, x, functional.silu(z).mul_(out)]


@torch.no_grad()
def bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    out: Tensor | None,
    dz: Tensor | None,
    delta_softplus: bool,
    recompute_out_z: bool,
    /,
) -> list[Tensor | None]:
    """Returns [du, ddelta, dA, dB, dC, dD, ddelta_bias], then with z dz, and then if asked the gated output.

    A given dz is written in place. `out` is not read.
    """
    if z is None and (dz is not None or recompute_out_z):
        raise ValueError("z: got None, expected a tensor when dz or recompute_out_z is given")
    for name, tensor in (("u", u), ("delta", delta), ("A", A), ("B", B), ("C", C)):
        FRAMEWORK.check(tensor, name)
    if dz is not None:
        FRAMEWORK.will_write(dz, "dz")
    inputs, options = (u, delta, A, B, C, D, z, delta_bias, None, None), (delta_softplus, False)
    checkpoints = None if x is None else _checkpoints.get(x.untyped_storage())
    if checkpoints is None:
        warnings.warn("x is not the tensor that fwd returned, so bwd runs the scan again", stacklevel=3)
        _, _, checkpoints = selective_scan_forward(FRAMEWORK, inputs, options, with_checkpoints=True)
    out_z = torch.empty_like(delta) if recompute_out_z else None
    *gradients, dz, ddelta_bias, _ = selective_scan_backward(
        FRAMEWORK, inputs, checkpoints, dout, None, options, dz=dz, out=out_z
    )
    return [*gradients, ddelta_bias, *(each for each in (dz, out_z) if each is not None)]


def _expect_like(tensor: Tensor, name: str, u: Tensor) -> None:
    FRAMEWORK.check(tensor, name)
    for trait in ("shape", "dtype", "device"):
        if getattr(tensor, trait) != getattr(u, trait):
            raise ValueError(f"{name}: got {trait} {getattr(tensor, trait)}, expected {getattr(u, trait)} like u")
