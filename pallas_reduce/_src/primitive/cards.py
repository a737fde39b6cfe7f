"""Which GPU a call is lowered for, and whether that is certain.

Mosaic fixes the architecture while a call is lowered, from the default device. Code for the wrong
one aborts the process when it is compiled, so a guess is never good enough for "auto".
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pallas_reduce._src import compat
from pallas_reduce._src.plan import hardware
from pallas_reduce._src.plan.hardware import Gpu

# Mosaic's runtime has a table of this many devices, indexed by their CUDA ordinals. It aborts on
# any other.
_MOST_LOCAL_GPUS = 8
_HOPPER = (9, 0)


@dataclasses.dataclass(frozen=True)
class Card:
    """The NVIDIA GPU that Mosaic will compile for.

    Attributes:
      doubt: why the program may run on another.
      obstacle: why Mosaic's kernels would abort the process.
      is_local: whether other processes of the job may be free of that obstacle. They would take
        kernels, so this one must not quietly compile another program.
    """

    gpu: Gpu
    doubt: str | None = None
    obstacle: str | None = None
    is_local: bool = False


def _gpu_of(device: compat.Device) -> Gpu | None:
    capability = getattr(device, "compute_capability", "")
    if not capability[:1].isdigit():
        return None
    major, minor = map(int, capability.split("."))
    shared_bytes = getattr(device, "shared_memory_per_block_optin", None)
    return hardware.identify(device.device_kind, (major, minor), device.core_count, shared_bytes)


def _ordinal(device: compat.Device) -> int:
    """`jax.distributed.initialize` picks a process's GPUs without numbering them anew."""
    return getattr(device, "local_hardware_id", None) or 0


def find_card(kind: str | None, devices: Sequence[compat.Device]) -> Card:
    """`kind` is what the mesh calls its devices, and `devices` are this process's own GPUs."""
    default = compat.default_device()
    is_default = kind in (None, default.device_kind)
    gpu = _gpu_of(default) if is_default else None
    possible = [_gpu_of(device) for device in devices if kind in (None, device.device_kind)]
    cards = [card for card in possible or [hardware.by_kind(kind or "")] if card]

    doubt = obstacle = None
    if gpu is None:
        hoppers = [card for card in cards if card.compute_capability == _HOPPER]
        gpu = hoppers[0] if hoppers else hardware.GPUS["h100"]
        # Mosaic assumes Hopper where the default device is no GPU, and that may be right.
        if not cards or cards != hoppers or _gpu_of(default):
            doubt = "the default device is not the GPU that the call is lowered for"
    elif any(card.compute_capability != gpu.compute_capability for card in cards):
        doubt = "this machine has GPUs of several architectures, and no mesh says which is meant"
    if cards and all(card.compute_capability != gpu.compute_capability for card in cards):
        obstacle = (
            f"it would compile for {gpu.architecture}, but the arrays are on {cards[0].name}."
            " Make that the default device, with jax.default_device"
        )
    if len(devices) > _MOST_LOCAL_GPUS:
        doubt = obstacle = (
            f"this process has {len(devices)} GPUs, and Mosaic allows {_MOST_LOCAL_GPUS}."
            " Run one process for each group of GPUs, each with its own CUDA_VISIBLE_DEVICES"
        )
    elif (ordinal := max(map(_ordinal, devices), default=0)) >= _MOST_LOCAL_GPUS:
        obstacle = (
            f"this process has the GPU with CUDA ordinal {ordinal}, and Mosaic allows only 0 to"
            f" {_MOST_LOCAL_GPUS - 1}. Give each process its GPUs with CUDA_VISIBLE_DEVICES, which"
            " numbers them from 0, and pass those numbers as local_device_ids"
        )
        return Card(gpu, doubt, obstacle, is_local=True)
    return Card(gpu, doubt, obstacle)
