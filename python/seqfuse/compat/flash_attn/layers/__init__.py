"""FlashAttention's layers."""
