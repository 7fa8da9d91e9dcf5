"""mamba_ssm, served by seqfuse."""

from .modules.mamba_simple import Mamba
from .ops.selective_scan_interface import mamba_inner_fn, selective_scan_fn

__version__ = "2.3.2.post1"  # the release whose interface this follows

__all__ = ["Mamba", "mamba_inner_fn", "selective_scan_fn"]
