"""One of PyTorch's attention back ends as a peer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqfuse.cli.bench.operators import Case, require_gpu


def sdpa_with(backend: SDPBackend, case: Case) -> Callable[..., Tensor]:
    """torch's function on that back end alone, for (batch, length, heads, head_size) tensors."""
    if backend != SDPBackend.FLASH_ATTENTION:
        require_gpu(case)

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if q.shape[2] != k.shape[2]:
            options["enable_gqa"] = True
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        try:
            with sdpa_kernel(backend):
                return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)
        except RuntimeError as error:
            if str(error).startswith(("No available kernel", "No viable backend")):
                raise NotImplementedError("it does not take these arguments") from None
            raise

    return attend
