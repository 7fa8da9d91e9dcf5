"""Tiny distributions under the peers' names, whose modules hand over to seqfuse when they are imported."""

import base64
import contextlib
import dataclasses
import hashlib
import importlib.metadata
import os
import re
import shutil
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

_LOCAL_VERSION = "+seqfuse"
_MARK = "# Written by `seqfuse shims install`."
_MODULE = f"{_MARK}\n__import__('importlib').import_module('seqfuse.compat._imports').become(__name__)\n"


@dataclasses.dataclass(frozen=True)
class Shim:
    name: str
    release: str  # of the original, whose interface seqfuse follows
    modules: tuple[str, ...]

    @property
    def version(self) -> str:
        return self.release + _LOCAL_VERSION

    def installed(self) -> importlib.metadata.Distribution | None:
        """The shim, of this release or another, if Python can see it."""
        return next((each for each in self._distributions() if each.version.endswith(_LOCAL_VERSION)), None)

    def original(self) -> str | None:
        """Describes a real install that has the distribution's name or any of its modules', if there is one."""
        for distribution in self._distributions():
            if not distribution.version.endswith(_LOCAL_VERSION):
                return f"{self.name} {distribution.version} in {distribution.locate_file('')}"
        for folder in _search_path():
            for module in self.modules:
                spec = PathFinder.find_spec(module, [folder])
                if spec is not None and spec.origin is not None and not _is_shim(Path(spec.origin)):
                    return spec.origin
        return None

    def install(self, site: Path) -> None:
        """Replaces any earlier shim, and leaves none if it fails."""
        self.remove(site)
        try:
            for path, text in self._files().items():
                (site / path).parent.mkdir(exist_ok=True)
                (site / path).write_bytes(text.encode())
        except BaseException:
            self.remove(site)
            raise

    def remove(self, site: Path) -> bool:
        """Deletes only what a shim wrote, and says whether there was any."""
        folders = list(site.glob(f"{self._stem}-*{_LOCAL_VERSION}.dist-info"))
        modules = [module for module in self.modules if _is_shim(site / f"{module}.py")]
        for module in modules:
            for path in (site / f"{module}.py", *site.glob(f"__pycache__/{module}.*.pyc")):
                path.unlink()
            with contextlib.suppress(OSError):
                (site / "__pycache__").rmdir()  # only if empty
        for folder in folders:
            shutil.rmtree(folder)
        return bool(folders or modules)

    @property
    def _stem(self) -> str:
        return self.name.replace("-", "_")

    def _distributions(self) -> list[importlib.metadata.Distribution]:
        return list(importlib.metadata.distributions(name=self.name, path=_search_path()))

    def _files(self) -> dict[str, str]:
        """What a wheel's installer would write, so that pip and uv can list, replace and uninstall it."""
        info = f"{self._stem}-{self.version}.dist-info"
        files = {f"{module}.py": _MODULE for module in self.modules} | {
            f"{info}/METADATA": (
                f"Metadata-Version: 2.1\nName: {self.name}\nVersion: {self.version}\n"
                f"Summary: The import names of {self.name}, served by seqfuse\nRequires-Dist: seqfuse\n"
            ),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: seqfuse\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/INSTALLER": "seqfuse\n",
            f"{info}/top_level.txt": "".join(f"{module}\n" for module in self.modules),
        }
        record = "".join(f"{path},sha256={_digest(text)},{len(text)}\n" for path, text in files.items())
        return files | {f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}


SHIMS = {
    shim.name: shim
    for shim in (
        Shim("flash-attn", "2.8.4", ("flash_attn",)),
        Shim("flash-attn-3", "3.0.0", ("flash_attn_interface",)),
        Shim("mamba-ssm", "2.3.2.post1", ("mamba_ssm", "selective_scan_cuda")),
        Shim("causal-conv1d", "1.6.1", ("causal_conv1d", "causal_conv1d_cuda")),
        Shim("flash-linear-attention", "0.5.2", ("fla",)),
    )
}


def find(name: str) -> Shim | None:
    """By its distribution's name, in any spelling that pip takes."""
    return SHIMS.get(re.sub(r"[-_.]+", "-", name).lower())


def site_packages() -> Path:
    return Path(sysconfig.get_path("purelib"))


def _search_path() -> list[str]:
    """sys.path without the working directory, where a checkout is not an install."""
    folders = [folder for folder in sys.path if os.path.abspath(folder) != os.getcwd()]
    return list(dict.fromkeys([*folders, str(site_packages())]))


def _is_shim(path: Path) -> bool:
    return path.suffix == ".py" and path.is_file() and path.read_bytes().startswith(_MARK.encode())


def _digest(text: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()
