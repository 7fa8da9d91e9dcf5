"""causal-conv1d's compiled module. Each release changed its arguments, and their count tells the forms apart."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.compat._dtypes import widened
from seqfuse.compat.causal_conv1d.cpp_functions import causal_conv1d_bwd_function as _backward
from seqfuse.compat.causal_conv1d.cpp_functions import causal_conv1d_fwd_function as _forward
from seqfuse.compat.causal_conv1d.cpp_functions import causal_conv1d_update_function as _update
from seqfuse.frameworks.torch import FRAMEWORK


@torch.no_grad()
def causal_conv1d_fwd(*arguments: Any) -> Tensor | None:
    """Returns the output, or from release 1.5.1 on writes it to `out`."""
    match arguments:
        case x, weight, bias, silu:  # 1.0
            return _forward(x, weight, bias, None, None, None, silu)
        case x, weight, bias, seq_idx, silu:  # 1.1
            return _forward(x, weight, bias, seq_idx, None, None, silu)
        case x, weight, bias, seq_idx, initial_states, final_states_out, silu:  # 1.2
            return _forward(x, weight, bias, seq_idx, initial_states, final_states_out, silu)
        case x, weight, bias, seq_idx, initial_states, out, final_states_out, silu:  # 1.5.1
            _expect_buffer(out, "out", x, "x")
            out.copy_(_forward(x, weight, bias, seq_idx, initial_states, final_states_out, silu))
            return None
    raise _wrong_count("causal_conv1d_fwd", arguments, "4, 5, 7 or 8")


@torch.no_grad()
def causal_conv1d_bwd(*arguments: Any) -> list[Tensor | None] | None:
    """Returns [dx, dweight, dbias], and from release 1.2 on dinitial_states too. From 1.5.1 on it fills the caller's
    buffers instead, adding to dweight and dbias."""
    match arguments:
        case x, weight, bias, dout, dx, silu:  # 1.0
            return list(_backward(x, weight, bias, dout, None, None, None, dx, False, silu)[:3])
        case x, weight, bias, dout, seq_idx, dx, silu:  # 1.1
            return list(_backward(x, weight, bias, dout, seq_idx, None, None, dx, False, silu)[:3])
        case x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, wanted, silu:  # 1.2
            return list(_backward(x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, wanted, silu))
        case x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, dweight, dbias, dinitial, silu:  # 1.5.1
            _expect_buffer(dx, "dx", x, "x")
            _expect_buffer(dweight, "dweight", weight, "weight")
            if bias is not None:
                _expect_buffer(dbias, "dbias", bias, "bias")
            wanted = dinitial is not None
            if wanted:
                _expect_shape(dinitial, "dinitial_states", (*x.shape[:2], weight.shape[-1] - 1))
            _, *gradients = _backward(
                x, widened(weight), widened(bias), dout, seq_idx, initial_states, dfinal_states, dx, wanted, silu
            )
            dweight.add_(gradients[0])
            if bias is not None:
                dbias.add_(gradients[1])
            if wanted:
                dinitial.copy_(gradients[2])
            return None
    raise _wrong_count("causal_conv1d_bwd", arguments, "6, 7, 10 or 12")


@torch.no_grad()
def causal_conv1d_update(*arguments: Any) -> Tensor | None:
    """Moves the state on in place. Returns the output, or from release 1.5.1 on writes it to `out`."""
    match arguments:
        case x, state, weight, bias, out, silu, cache_seqlens, indices:  # 1.5.1
            _expect_buffer(out, "out", x, "x")
            out.copy_(_update(x, state, weight, bias, silu, cache_seqlens, indices))
            return None
        case x, state, weight, bias, silu, *later if len(later) <= 2:  # 1.4 added cache_seqlens, and 1.5.0 indices
            return _update(x, state, weight, bias, silu, *later)
    raise _wrong_count("causal_conv1d_update", arguments, "5 to 8")


def _expect_buffer(buffer: Tensor, name: str, like: Tensor, like_name: str) -> None:
    FRAMEWORK.check(like, like_name)
    _expect_shape(buffer, name, tuple(like.shape))


def _expect_shape(buffer: Tensor, name: str, shape: tuple[int, ...]) -> None:
    FRAMEWORK.check(buffer, name)
    if buffer.shape != shape:
        raise ValueError(f"{name}: got shape {tuple(buffer.shape)}, expected {shape}")


def _wrong_count(function: str, arguments: tuple[Any, ...], counts: str) -> TypeError:
    return TypeError(f"{function}: got {len(arguments)} arguments, expected {counts}")
