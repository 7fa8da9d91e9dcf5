"""Facts about this machine that need no torch."""

import contextlib
import ctypes
import os
import platform
import sys
from pathlib import Path


def cpu_name() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def cpu_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def total_memory() -> int:
    """Bytes, within a container's limit."""
    if sys.platform == "win32":
        return _windows_memory()[0]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(total, _container_limit() or total)


def available_memory() -> int:
    """Bytes that can still be allocated without swapping, within a container's limit."""
    if sys.platform == "win32":
        return _windows_memory()[1]
    kib = _field("/proc/meminfo", "MemAvailable").removesuffix("kB")
    available = int(kib) * 1024 if kib else total_memory() // 2  # a guess, as on macOS
    if limit := _container_limit():
        return min(available, limit - int(_field("/sys/fs/cgroup/memory.stat", "anon ") or 0))
    return available


def _container_limit() -> int | None:
    with contextlib.suppress(OSError, ValueError):  # no such group, or "max"
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    return None


if sys.platform == "win32":

    def _windows_memory() -> tuple[int, int]:
        """The total and the available bytes: MEMORYSTATUSEX is eight words, and the first holds its size."""
        status = (ctypes.c_uint64 * 8)(64)
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1], status[2]


def _field(path: str, key: str) -> str:
    with contextlib.suppress(OSError), open(path) as lines:
        return next((line[len(key) :].strip(" \t\n:") for line in lines if line.startswith(key)), "")
    return ""
