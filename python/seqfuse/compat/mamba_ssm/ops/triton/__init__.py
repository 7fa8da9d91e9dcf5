"""Operators under the paths that they have in mamba_ssm. No Triton is involved."""
