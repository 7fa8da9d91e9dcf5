"""Failures that the command reports in one line."""


class UsageError(Exception):
    """The command cannot do what it was asked. The message names the flag, what came and what is allowed."""
