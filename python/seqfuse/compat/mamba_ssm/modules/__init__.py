"""mamba_ssm's layers."""
