"""The parts of fla's layers."""

from .convolution import ShortConvolution
from .fused_norm_gate import FusedRMSNormGated

__all__ = ["FusedRMSNormGated", "ShortConvolution"]
