"""The causal convolution under fla's names."""

import torch
from torch import Tensor, nn

from seqfuse.nn import _sequences as sequences
from seqfuse.nn._checks import expect_size, expect_state, expect_tokens
from seqfuse.nn.norm import Device


class ShortConvolution(nn.Conv1d):
    """`backend` names one of the original's two implementations of the same function; both run seqfuse's."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if activation not in (None, "silu", "swish"):
            raise ValueError(f'activation: got {activation!r}, expected None, "silu" or "swish"')
        if backend not in (None, "triton", "cuda"):
            raise ValueError(f'backend: got {backend!r}, expected "triton" or "cuda"')
        channels, width = expect_size("hidden_size", hidden_size), expect_size("kernel_size", kernel_size, 2, 8)
        super().__init__(
            channels, channels, width, padding=width - 1, groups=channels, bias=bias, device=device, dtype=dtype
        )
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Convolves (batch, length, hidden_size), zeroed where the mask is 0, and then adds the residual.

        Returns that and the new cache, (sequences, hidden_size, kernel_size), or None. As in the original, one token
        for each sequence moves the given cache on in place. chunk_indices follows from cu_seqlens, and is not read.
        """
        expect_tokens("x", x, ("batch", "length"), "hidden_size", self.hidden_size)
        count, width = sequences.count_sequences(x, cu_seqlens), self.kernel_size[0]
        if cache is not None:
            expect_state("cache", cache, (count, self.hidden_size, width), self.weight.device)
        if residual is not None and residual.shape != x.shape:
            raise ValueError(f"residual: got shape {tuple(residual.shape)}, expected {tuple(x.shape)} like x")
        if mask is not None:
            sequences.expect_mask(mask, x, cu_seqlens)
            x = x.masked_fill(mask[..., None] == 0, 0)
        activation: sequences.Activation = None if self.activation is None else "silu"
        if cache is not None and sequences.is_step(x, cu_seqlens):
            out = sequences.convolve_step(x[:, 0], self, cache, None, activation=activation)[:, None]
        else:
            out = sequences.convolve(x, self, cache, cu_seqlens, activation=activation)
            if cache is not None and x.shape[0] * x.shape[1] == count:
                cache.copy_(sequences.state_after(x, width, cache, cu_seqlens))
            else:
                cache = sequences.state_after(x, width, cache, cu_seqlens) if output_final_state else None
        return out if residual is None else out + residual, cache
