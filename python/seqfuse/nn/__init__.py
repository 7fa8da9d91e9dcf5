"""PyTorch layers over the operators. Importing this imports torch."""

from seqfuse.nn.mamba import Mamba, MambaCache
from seqfuse.nn.norm import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "Mamba", "MambaCache", "RMSNorm"]
