"""fla's gated delta rule, served by seqfuse."""

from .layers import GatedDeltaNet

__version__ = "0.5.2"  # the release whose interface this follows

__all__ = ["GatedDeltaNet"]
