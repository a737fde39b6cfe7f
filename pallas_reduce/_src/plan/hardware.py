"""The devices that kernels are planned for: the limits of NVIDIA GPUs, and the name of this CPU."""

from __future__ import annotations

import dataclasses
import functools
import os
import pathlib
import platform
import re

KIB = 1024


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most that one block may ask for.
    # A launch with a cluster that the device refuses aborts the process, so this never exceeds
    # the portable size of 8.
    cluster: int

    @property
    def architecture(self) -> str:
        major, minor = self.compute_capability
        return f"sm_{major}{minor}"


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", (8, 0), 108, 163 * KIB, 1),
        Gpu("l4", (8, 9), 58, 99 * KIB, 1),
        Gpu("h100", (9, 0), 132, 227 * KIB, 8),
        Gpu("h200", (9, 0), 132, 227 * KIB, 8),
        Gpu("b200", (10, 0), 148, 227 * KIB, 8),
    )
}


def by_kind(device_kind: str) -> Gpu | None:
    """The table's entry for a name such as "NVIDIA H100 80GB HBM3"."""
    words = re.split(r"[^a-z0-9]+", device_kind.lower())
    return next((gpu for name, gpu in GPUS.items() if name in words), None)


def identify(
    device_kind: str,
    compute_capability: tuple[int, int],
    multiprocessors: int,
    shared_bytes: int | None = None,
) -> Gpu:
    """Limits that are safe for a device. What it reports itself counts, and then the table."""
    if not shared_bytes:
        alike = [gpu for gpu in GPUS.values() if gpu.compute_capability == compute_capability]
        # Every chip since Ampere offers a block at least the L4's shared memory.
        shared_bytes = (alike[0] if alike else GPUS["l4"]).shared_bytes
    # No device reports its clusters. Hopper and data-centre Blackwell have them, but a small slice
    # of a partitioned GPU may have no group of multiprocessors for a whole one.
    has_clusters = compute_capability[0] in (9, 10) and multiprocessors >= 64
    known = by_kind(device_kind)
    name = known.name if known else device_kind
    return Gpu(name, compute_capability, multiprocessors, shared_bytes, 8 if has_clusters else 1)


@functools.cache
def processor() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores"
