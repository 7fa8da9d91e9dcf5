"""FlashAttention 2's package."""

from .flash_attn_interface import flash_attn_func

__version__ = "2.8.4"  # the release whose interface this follows

__all__ = ["flash_attn_func"]
