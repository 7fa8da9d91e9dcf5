"""Other packages' import names, served by seqfuse.

Each public module or folder beside this file stands for the top-level package of the same name. Once enabled it is
imported under that name, so it reaches its own submodules by relative imports and all else by `seqfuse.` ones.
"""

import pkgutil
import sys

from seqfuse.compat import _imports

__all__ = ["disable", "enable", "names"]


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
        module = sys.modules.get(name)
        if name not in _imports.served and module is not None and not _imports.is_ours(module):
            raise RuntimeError(f"{name} is already imported: call seqfuse.compat.enable() before importing it")
    _imports.served.update(packages or known)
    _imports.add_finder()


def disable() -> None:
    """Undoes enable() for later imports. What has been imported keeps working."""
    for name in [name for name in sys.modules if name.partition(".")[0] in _imports.served]:
        del sys.modules[name]
    _imports.served.clear()
