"""Facts about this machine that need no torch."""

import contextlib
import os
import platform
from pathlib import Path


def cpu_name() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def cpu_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_memory() -> int:
    """Bytes that can still be allocated without swapping, within a container's limit."""
    kib = _field("/proc/meminfo", "MemAvailable").removesuffix("kB")
    available = int(kib) * 1024 if kib else os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # no such group, or "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(available, limit - int(_field("/sys/fs/cgroup/memory.stat", "anon ")))
    return available


def _field(path: str, key: str) -> str:
    with contextlib.suppress(OSError), open(path) as lines:
        return next((line[len(key) :].strip(" \t\n:") for line in lines if line.startswith(key)), "")
    return ""
