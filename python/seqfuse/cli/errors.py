"""Failures that the command reports in one line."""

import importlib


class UsageError(Exception):
    """The command cannot do what it was asked. The message names the flag, what came and what is allowed."""


def require_torch() -> None:
    try:
        importlib.import_module("torch")
    except Exception as error:  # a broken install raises all kinds
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise UsageError("torch is not installed: pip install torch") from None
        raise UsageError(f"torch cannot be imported ({first_line(error)}): `seqfuse doctor` says why") from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
