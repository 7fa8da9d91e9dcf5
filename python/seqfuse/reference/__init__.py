"""Each operator's maths in plain PyTorch, in any dtype: the oracle in float64, and the baseline for rounding error."""
