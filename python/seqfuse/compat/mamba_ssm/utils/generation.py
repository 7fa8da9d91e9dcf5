"""The cache that mamba_ssm's layers share."""

import dataclasses
from typing import Any

from torch import Tensor


@dataclasses.dataclass
class InferenceParams:
    """Each layer keeps its states under its layer_idx. The caller advances seqlen_offset; at 0, layers start afresh."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Any] = dataclasses.field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()
