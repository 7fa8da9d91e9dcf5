"""The causal-conv1d package."""

from .causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__version__ = "1.6.1"  # the release whose interface this follows

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
