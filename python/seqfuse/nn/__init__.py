"""PyTorch layers over the operators. Importing this imports torch."""

from seqfuse.nn.gated_deltanet import GatedDeltaNet, GatedDeltaNetCache
from seqfuse.nn.mamba import Mamba, MambaCache
from seqfuse.nn.mamba2 import Mamba2
from seqfuse.nn.norm import LayerNorm, RMSNorm

__all__ = ["GatedDeltaNet", "GatedDeltaNetCache", "LayerNorm", "Mamba", "Mamba2", "MambaCache", "RMSNorm"]
