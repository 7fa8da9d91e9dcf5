"""A throwaway virtual environment that borrows this one's packages, for tests that install something."""

import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from seqfuse.compat._shims import SHIMS


class Environment:
    def __init__(self, folder):
        if any(shim.original() or shim.installed() for shim in SHIMS.values()):
            pytest.skip("needs an environment with neither the peers nor their shims")
        venv.create(folder, symlinks=True)
        self.python = str(Path(folder, "bin", "python"))
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        lines = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
        (self.site / "borrowed.pth").write_text("".join(lines))

    def run(self, *arguments):
        return subprocess.run([self.python, *arguments], capture_output=True, text=True)

    def output(self, *arguments):
        done = self.run(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def shims(self, *arguments):
        return self.run("-m", "seqfuse", "shims", *arguments)

    def contents(self):
        return {path: path.is_file() and path.read_bytes() for path in self.site.rglob("*")}
