"""How a file of this folder is imported under another package's name, and what is said of a name that is not here."""

import dis
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

FOLDER = os.path.dirname(__file__)

served: set[str] = set()  # the top-level names that enable() has claimed


def is_ours(module: ModuleType | None) -> bool:
    return isinstance(getattr(module, "__loader__", None), _Loader)


def add_finder() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def become(name: str) -> None:
    """Turns the shim that is being imported into the module that it stands for. Installed shims outlive releases of
    seqfuse, and all that they do is call this."""
    add_finder()
    module, source = sys.modules[name], _find(name, [FOLDER])
    if source is None or source.loader is None or module.__spec__ is None:
        raise ModuleNotFoundError(f"this seqfuse does not serve {name}: run `seqfuse shims remove`", name=name)
    # In place, since other threads wait on this module and its spec until the import ends.
    module.__file__ = module.__spec__.origin = source.origin
    module.__loader__ = module.__spec__.loader = source.loader
    if source.submodule_search_locations is not None:
        module.__path__ = module.__spec__.submodule_search_locations = source.submodule_search_locations
        module.__package__ = name
    source.loader.exec_module(module)


def _find(name: str, path: Sequence[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path)
    if spec is not None and isinstance(spec.loader, SourceFileLoader):
        spec.loader = _Loader(name, spec.loader.path)
    return spec


def _not_covered(name: str) -> str:
    return f"{name.partition('.')[0]} is served by seqfuse here, which does not cover {name}"


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in served:
            return _find(name, [FOLDER])
        if path is None or not is_ours(sys.modules.get(name.partition(".")[0])):
            return None
        spec = _find(name, path)
        # importlib.util.find_spec is how libraries ask whether a module exists, and they expect None.
        if spec is None and sys._getframe(2).f_code.co_name != "find_spec":
            raise ModuleNotFoundError(f"No module named {name!r}: {_not_covered(name)}", name=name)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).setdefault("__getattr__", self._refuse)

    def _refuse(self, attribute: str) -> Any:
        name, caller = f"{self.name}.{attribute}", sys._getframe(1)
        # hasattr needs an AttributeError, but `from module import name` would drop the message of one. It also goes
        # on to look in sys.modules, for a submodule that is still being imported.
        if dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM" and name not in sys.modules:
            raise ImportError(f"cannot import name {attribute!r}: {_not_covered(name)}", name=self.name)
        raise AttributeError(f"module {self.name!r}, as seqfuse serves it, has no attribute {attribute!r}")
