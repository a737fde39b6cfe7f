"""How much memory the default device has."""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
import sys

import jax


def total_bytes() -> int:
    reported = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if reported or not hasattr(os, "sysconf"):
        return reported or sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_bytes() -> int:
    """What one more program could have. Linux ends a process that takes more, with no error."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    free = total_bytes() - statistics.get("bytes_in_use", 0)
    if jax.default_backend() != "cpu":
        return free
    for file_name, pattern, unit in (
        ("/proc/meminfo", r"MemAvailable: +(\d+) kB", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),  # A container's limit.
    ):
        with contextlib.suppress(OSError):
            if found := re.search(pattern, pathlib.Path(file_name).read_text()):
                free = min(free, int(found[1]) * unit)
    return free
