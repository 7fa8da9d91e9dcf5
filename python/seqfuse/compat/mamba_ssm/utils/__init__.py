"""What mamba_ssm's layers need of its utilities."""
