"""From a kernel's counts to an estimate of its speed. No GPU has confirmed the model.

A kernel is taken to run as fast as its scarcest resource allows, so the estimate is a ceiling.
`make static` saves the estimates, and a timed run on a card prints them beside its measurements.
"""

from __future__ import annotations

import dataclasses
import json
import pathlib
from typing import TYPE_CHECKING

from pallas_reduce._src.plan.hardware import KIB, by_kind

if TYPE_CHECKING:
    from benchmarks.counts import Counts

SAVED = pathlib.Path(__file__).with_name("estimates.json")
# What a multiprocessor issues in a clock, counted in threads.
_INSTRUCTIONS = 128
_SPECIAL_FUNCTIONS = 16
_CONVERSIONS = 64
# The L2 cache's bandwidth, over that of a copy.
_L2_SPEED = 1.8
# The clocks that a load takes when memory is busy, with a margin. On an H100 they are 32 KiB.
_LATENCY = 32 * KIB / 11.5
# The bytes that a multiprocessor moves in a clock, during a copy.
BYTES_A_CLOCK = {"h100": 11.5, "h200": 16.4, "b200": 24.2}


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A share of the speed of a copy of the floor's bytes, and the resource that bounds it."""

    share: float
    bound: str


def bytes_to_request(counts: Counts, gpu: str) -> float:
    """What a multiprocessor must keep in flight for its loads to keep up with a copy."""
    return _LATENCY * BYTES_A_CLOCK[gpu] * counts.loaded / counts.moved


def estimate(counts: Counts, floor: int, gpu: str) -> Estimate:
    copy = floor / BYTES_A_CLOCK[gpu]
    memory = counts.moved / BYTES_A_CLOCK[gpu]
    clocks = {
        "memory": memory,
        "L2": counts.through_l2 / BYTES_A_CLOCK[gpu] / _L2_SPEED,
        "latency": memory * bytes_to_request(counts, gpu) / max(counts.in_flight, 1),
        "instructions": counts.instructions / _INSTRUCTIONS,
        "special functions": counts.special_functions / _SPECIAL_FUNCTIONS,
        "conversions": counts.conversions / _CONVERSIONS,
    }
    bound = max(clocks, key=clocks.__getitem__)
    return Estimate(copy / clocks[bound], bound)


def _key(gpu: str, case: str, backward: bool) -> str:
    return f"{gpu}: {case}, {'forward + backward' if backward else 'forward'}"


def _read() -> dict[str, float]:
    return json.loads(SAVED.read_text())


def save(gpu: str, case: str, backward: bool, share: float) -> None:
    shares = _read() | {_key(gpu, case, backward): round(share, 2)}
    SAVED.write_text(json.dumps(shares, indent=0, sort_keys=True) + "\n")


def saved(device_kind: str, case: str, backward: bool) -> float | None:
    gpu = by_kind(device_kind)
    return _read().get(_key(gpu.name, case, backward)) if gpu else None
