"""What a checkpoint's config.json holds."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class MambaConfig:
    d_model: int = 2560
    d_intermediate: int = 0  # the width of each block's MLP; 0 for none
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = dataclasses.field(default_factory=dict)  # the mixer's arguments, and "layer", its kind
    attn_layer_idx: list[int] = dataclasses.field(default_factory=list)  # the blocks that mix by attention instead
    attn_cfg: dict[str, Any] = dataclasses.field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True
