"""Failures that the command reports in one line."""

import importlib
import importlib.util


class UsageError(Exception):
    """The command cannot do what it was asked. The message names the flag, what came and what is allowed."""


def require_torch() -> None:
    try:
        importlib.import_module("torch")
    except Exception as error:  # a broken install raises all kinds
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            raise UsageError("torch is not installed: pip install torch") from None
        raise UsageError(f"torch cannot be imported ({first_line(error)}): `seqfuse doctor` says why") from None


def require_installed(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{module} is not installed: pip install {module}")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
