"""What the FlashAttention 2 and 3 adapters share."""

from collections.abc import Sequence

from seqfuse.compat._options import not_built


def is_causal(causal: bool, window_size: Sequence[int]) -> bool:
    """Whether `causal` and `window_size` together are the causal mask. Any window but that or none raises."""
    left, right = window_size
    if left >= 0 or (right > 0 and not causal):
        raise not_built("window_size", window_size, "(-1, -1) or (-1, 0)")
    return bool(causal or right == 0)
