"""Writes BUILD/tidy/compile_commands.json, the build's commands as clang-tidy should see them."""

import json
import shlex
import shutil
import sys
from pathlib import Path


def as_module(header: Path, folder: Path) -> list[str]:
    """Flags that read a header once for all sources. clang-tidy cannot precompile one, but can make a module of it."""
    folder.mkdir(exist_ok=True)
    copy, module_map = folder / "common.hpp", folder / "common.modulemap"
    shutil.copyfile(header, copy)
    module_map.write_text(f'module common [system] {{ header "{copy.name}" export * }}\n')
    return [
        "-fmodules",
        "-fno-implicit-module-maps",
        f"-fmodule-map-file={module_map}",
        f"-fmodules-cache-path={folder}",
        f"-include{copy}",
    ]


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    tidy = build / "tidy"
    shutil.rmtree(tidy, ignore_errors=True)
    tidy.mkdir()
    # A SIMD source is built once per instruction set, and checked for one.
    entries = json.loads((build / "compile_commands.json").read_text())
    entries.sort(key=lambda entry: "SF_ISA=avx2" in entry["command"])
    entries = list({entry["file"]: entry for entry in entries if "cmake_pch" not in entry["file"]}.values())
    for entry in entries:
        words = entry["arguments"] = shlex.split(entry.pop("command"))
        if "-include" in words:
            at = words.index("-include")
            header = Path(words[at + 1])
            words[at : at + 2] = as_module(header, tidy / header.parent.name)
    (tidy / "compile_commands.json").write_text(json.dumps(entries))


if __name__ == "__main__":
    main()
