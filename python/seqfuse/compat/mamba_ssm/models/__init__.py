"""mamba_ssm's language model."""
