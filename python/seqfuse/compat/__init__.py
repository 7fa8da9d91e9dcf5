"""Other packages' import names, served by seqfuse.

Each public module or folder beside this file stands for the top-level package of the same name. Once enabled it is
imported under that name, so it reaches its own submodules by relative imports and all else by `seqfuse.` ones.
"""

import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

__all__ = ["disable", "enable", "names"]

_served: set[str] = set()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, __path__) if name in _served else None


_FINDER = _Finder()


def names() -> list[str]:
    """The top-level import names that enable() can serve."""
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))


def enable(*packages: str) -> None:
    """Makes these import names, by default all of names(), resolve to seqfuse in this process, installed or not.

    Call it before they are imported. If one has been, this raises, since its importer would go on using the original.
    """
    known = names()
    for name in packages or known:
        if name not in known:
            raise ValueError(f"packages: got {name!r}, expected any of {', '.join(known)}")
        if name not in _served and sys.modules.get(name) is not None:
            raise RuntimeError(f"{name} is already imported: call seqfuse.compat.enable() before importing it")
    _served.update(packages or known)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def disable() -> None:
    """Undoes enable() for later imports. What has been imported keeps working."""
    for name in [name for name in sys.modules if name.partition(".")[0] in _served]:
        del sys.modules[name]
    _served.clear()
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
