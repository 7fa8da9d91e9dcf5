"""The library's process-wide settings. Each starts from the environment variable SEQFUSE_<NAME>."""

import contextlib
from collections.abc import Iterator

from seqfuse import _forms, _native


def cpu_isas() -> list[str]:
    """The instruction sets that this build can run on this CPU, best first: the choices of the `cpu_isa` setting."""
    return _native.cpu_isas.split()


def get_setting(name: str) -> str:
    """A setting's current value."""
    with _listing_forms():
        return _forms.get_setting() if name == "forms" else _native.get_setting(name)


def set_setting(name: str, value: str) -> None:
    """Changes a setting for every thread. An unknown name or value raises ValueError, which lists the known ones."""
    if not isinstance(value, str):
        raise TypeError(f"{name}: got {value!r}, expected a string")
    if name == "forms":
        _forms.set_setting(value)
        return
    with _listing_forms():
        _native.set_setting(name, value)


@contextlib.contextmanager
def _listing_forms() -> Iterator[None]:
    """The library's error for an unknown name ends with its own names, which lack the one that only Python has."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith("name: "):
            raise ValueError(f"{error}, forms") from None
        raise


@contextlib.contextmanager
def override_settings(**values: str) -> Iterator[None]:
    """Changes settings, for every thread, until the block ends: `with override_settings(cpu_isa="avx2"): ...`."""
    with contextlib.ExitStack() as undo:
        for name, value in values.items():
            undo.callback(set_setting, name, get_setting(name))
            set_setting(name, value)
        yield
