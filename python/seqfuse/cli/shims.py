"""`seqfuse shims`: the peers' distributions, stood in for in the current environment."""

import argparse
from collections.abc import Callable

from seqfuse.cli.errors import UsageError
from seqfuse.compat._shims import SHIMS, Shim, find, site_packages


def add_command(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "shims",
        help="stand in for flash-attn, mamba-ssm and the others in this environment",
        description="Shims are tiny distributions under other packages' names, whose imports seqfuse serves.",
    )
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, run, summary in (
        ("install", _install, "add shims, unless the real package is installed"),
        ("remove", _remove, "take shims out, and never a real package"),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SHIMS)} (default: all)")
        action.set_defaults(run=run)
    actions.add_parser("list", help="say what provides each name").set_defaults(run=_list)


def _install(arguments: argparse.Namespace) -> int:
    shims, site = _chosen(arguments.names), site_packages()
    if originals := {shim.name: original for shim in shims if (original := shim.original())}:
        others = [shim.name for shim in shims if shim.name not in originals]
        raise UsageError(
            "".join(f"{name} is already installed ({where}). " for name, where in originals.items())
            + "Nothing was written: a shim never replaces a real install. Uninstall it first"
            + (f", or run: seqfuse shims install {' '.join(others)}" if others else ".")
        )
    for shim in shims:
        try:
            shim.install(site)
        except OSError as error:
            raise UsageError(
                f"cannot write {shim.name} to {site} ({error.strerror}): use an environment of your own, or "
                "seqfuse.compat.enable()"
            ) from None
        print(f"installed {shim.name} {shim.version}")
    return 0


def _remove(arguments: argparse.Namespace) -> int:
    site = site_packages()
    for shim in _chosen(arguments.names):
        try:
            removed = shim.remove(site)
        except OSError as error:
            raise UsageError(f"cannot remove {shim.name} from {site} ({error.strerror})") from None
        print(f"removed {shim.name}" if removed else f"{shim.name}: no shim in {site}")
    return 0


def _list(arguments: argparse.Namespace) -> int:
    for shim in SHIMS.values():
        if original := shim.original():
            state = f"real install: {original}"
        elif installed := shim.installed():
            state = f"shim {installed.version}, serving {', '.join(shim.modules)}"
        else:
            state = "not installed"
        print(f"{shim.name:<24}{state}")
    return 0


def _chosen(names: list[str]) -> list[Shim]:
    shims = []
    for name in names or SHIMS:
        if (shim := find(name)) is None:
            raise UsageError(f"NAME: got {name!r}, expected any of {', '.join(SHIMS)}")
        shims.append(shim)
    return list(dict.fromkeys(shims))
