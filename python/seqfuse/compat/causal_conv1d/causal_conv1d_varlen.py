"""The states that packed sequences leave behind."""

import torch
from torch import Tensor


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """From x (tokens, channels), each sequence's last tokens as (sequences, channels, state_len), zeros on the left."""
    if x.ndim != 2:
        raise ValueError(f"x: got shape {tuple(x.shape)}, expected (tokens, channels)")
    if len(x) == 0:
        return x.new_zeros(len(cu_seqlens) - 1, x.shape[1], state_len)
    tokens = cu_seqlens[1:, None] + torch.arange(-state_len, 0, device=x.device)
    inside = tokens >= cu_seqlens[:-1, None]
    return x[tokens.clamp(0, len(x) - 1)].where(inside[:, :, None], 0).transpose(1, 2)


causal_conv1d_varlen_states_ref = causal_conv1d_varlen_states
