"""mamba_ssm, served by seqfuse."""
