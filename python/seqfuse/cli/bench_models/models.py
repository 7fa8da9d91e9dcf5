"""The models that are timed, and on how many tokens."""

import dataclasses
from collections.abc import Mapping
from typing import Any

Tokens = Mapping[str, tuple[int, int]]  # (batch, length) for each device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    family: str  # its folder in transformers.models
    prefix: str  # of its classes' names
    config: Mapping[str, Any]
    prompt: Tokens
    training: Tokens


_DECODER = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}

MODELS = {
    # Without seqfuse, its backward pass takes time quadratic in the length.
    "mamba": Model(
        family="mamba",
        prefix="Mamba",
        config={"vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 24},
        prompt={"cuda": (4, 512), "cpu": (1, 256)},
        training={"cuda": (4, 128), "cpu": (1, 64)},
    ),
    # Three Gated DeltaNet layers to each attention layer, with the original's head sizes and a dense MLP.
    "qwen3-next": Model(
        family="qwen3_next",
        prefix="Qwen3Next",
        config=_DECODER | {"mlp_only_layers": list(range(8)), "linear_num_key_heads": 8, "linear_num_value_heads": 16},
        prompt={"cuda": (4, 4096), "cpu": (1, 512)},
        training={"cuda": (4, 2048), "cpu": (1, 256)},
    ),
    # On fewer tokens a GPU waits for Python, and the time says nothing about attention.
    "llama": Model(
        family="llama",
        prefix="Llama",
        config=_DECODER,
        prompt={"cuda": (4, 8192), "cpu": (1, 1024)},
        training={"cuda": (4, 8192), "cpu": (1, 512)},
    ),
}
