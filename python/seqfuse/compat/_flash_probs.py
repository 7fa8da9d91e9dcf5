"""FlashAttention 2's S_dmask, which shows tests the dropout mask. It is plain PyTorch, with every score in memory."""

from typing import Any

import torch
from torch import Tensor

from seqfuse.reference.attention import Rows, attention_scores, dropout_keeps

_ROUNDING = 128  # of both lengths


@torch.no_grad()
def signed_weights(
    q: Tensor,
    k: Tensor,
    block: int,
    most_queries: int | None = None,
    most_keys: int | None = None,
    *,
    dropout: float,
    dropout_seed: Tensor,
    deterministic: bool,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    key_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """(sequences, heads, queries, keys): exp(score - the largest score in this block of keys or a later one), negated
    where it was dropped."""
    if page_table is not None:
        k = k[page_table.clamp(0, len(k) - 1)].flatten(1, 2)
    queries = keys = None
    if cu_seqlens_q is not None:
        queries = Rows.of(q, cu_seqlens_q, None, None, most_queries)
        keys = Rows.of(k, cu_seqlens_k, None, key_lengths, most_keys)
        q, k = queries.gather(q), keys.gather(k)
    with torch.autocast(q.device.type, enabled=False):
        scores = attention_scores(q.float(), k.float(), queries, keys, **options)
    padding = (0, -k.shape[1] % _ROUNDING, 0, -q.shape[1] % _ROUNDING)
    blocks = torch.nn.functional.pad(scores, padding, value=-torch.inf).unflatten(3, (-1, block))
    running = blocks.amax(dim=4, keepdim=True).flip(3).cummax(dim=3).values.flip(3)
    weights = (blocks - running.nan_to_num(neginf=0)).exp().flatten(3)
    return torch.where(dropout_keeps(dropout, dropout_seed, weights.shape), weights, -weights)
