"""Block barriers, cluster barriers and mbarriers: who waits, and what they then know."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from tools.ptx.memory import WARP, Clocks, Fault


def _warps(threads: np.ndarray) -> np.ndarray:
    return np.unique(threads // WARP)


def _groups(keys: np.ndarray, threads: np.ndarray) -> list[tuple[int, np.ndarray]]:
    return [(key, threads[keys == key]) for key in np.unique(keys).tolist()]


@dataclasses.dataclass
class _Phases:
    """Counts arrivals, and keeps the clock that each completed phase passes on."""

    expected: int
    arrived: int = 0
    clocks: dict = dataclasses.field(default_factory=dict)

    @property
    def completed(self) -> int:
        return self.arrived // self.expected

    def arrive(self, count: int, clock: np.ndarray | int) -> int:
        phase = self.completed
        self.clocks[phase] = np.maximum(self.clocks.get(phase, 0), clock)
        self.arrived += count
        return phase


class Barriers:
    def __init__(self, clocks: Clocks, count: int, block_threads: int, cluster: int) -> None:
        self.clocks = clocks
        self.block_threads = block_threads
        self.cluster_threads = block_threads * cluster
        self.barriers = {}
        self.waiting = []  # (threads, barrier, the phase that must complete)
        self.blocked = np.zeros(count, bool)
        self.cluster_phase = np.full(count, -1)
        self.has_met_cluster = np.zeros(count, bool)

    def _wait(self, threads: np.ndarray, barrier: _Phases, phase: int) -> None:
        self.blocked[threads] = True
        self.waiting.append((threads, barrier, phase))

    def wake(self) -> None:
        waiting = self.waiting
        self.waiting = []
        for threads, barrier, phase in waiting:
            if barrier.completed > phase:
                self.blocked[threads] = False
                self.clocks.acquire(_warps(threads), barrier.clocks.get(phase, 0))
            else:
                self.waiting.append((threads, barrier, phase))

    def sync(self, threads: np.ndarray, numbers: np.ndarray, expected: int) -> None:
        for key, group in _groups(threads // self.block_threads * 16 + numbers, threads):
            barrier = self.barriers.setdefault(("block", key, expected), _Phases(expected))
            self._wait(
                group, barrier, barrier.arrive(len(group), self.clocks.release(_warps(group)))
            )

    def sync_warp(self, threads: np.ndarray) -> None:
        for warp in _warps(threads):
            self.clocks.release(warp[None])

    def _clusters(self, threads: np.ndarray) -> Iterator[tuple[_Phases, np.ndarray]]:
        for key, group in _groups(threads // self.cluster_threads, threads):
            yield self.barriers.setdefault(("cluster", key), _Phases(self.cluster_threads)), group

    def arrive_in_cluster(self, threads: np.ndarray, releases: bool) -> None:
        for barrier, group in self._clusters(threads):
            clock = self.clocks.release(_warps(group)) if releases else 0
            self.cluster_phase[group] = barrier.arrive(len(group), clock)

    def wait_in_cluster(self, threads: np.ndarray) -> None:
        self.has_met_cluster[threads] = True
        for barrier, group in self._clusters(threads):
            self._wait(group, barrier, self.cluster_phase[group[0]])

    def init(self, places: np.ndarray, counts: np.ndarray) -> None:
        for place, count in zip(places.tolist(), counts.tolist(), strict=True):
            self.barriers["memory", place] = _Phases(count)

    def _at(self, place: int) -> _Phases:
        if ("memory", place) not in self.barriers:
            raise Fault("use of an mbarrier that is not initialized")
        return self.barriers["memory", place]

    def arrive(self, threads: np.ndarray, places: np.ndarray, count: int) -> None:
        for place, group in _groups(places, threads):
            self._at(place).arrive(len(group) * count, self.clocks.release(_warps(group)))

    def wait(self, threads: np.ndarray, places: np.ndarray, parity: int) -> None:
        for place, group in _groups(places, threads):
            barrier = self._at(place)
            is_current = barrier.completed % 2 == parity
            self._wait(group, barrier, barrier.completed if is_current else barrier.completed - 1)
