"""Block barriers, cluster barriers and mbarriers: who waits, and what they then know."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from tools.ptx.memory import WARP, Clocks, Fault


def _warps(threads: np.ndarray) -> np.ndarray:
    return np.unique(threads // WARP)


def _groups(keys: np.ndarray, threads: np.ndarray) -> list[tuple[int, np.ndarray]]:
    return [(key, threads[keys == key]) for key in np.unique(keys).tolist()]


@dataclasses.dataclass
class _Phases:
    """Counts arrivals and announced bytes, and keeps the clock that each phase passes on."""

    expected: int
    arrived: int = 0
    owed: int = 0  # Bytes that were announced and have not come. Early ones make it negative.
    completed: int = 0
    clocks: dict = dataclasses.field(default_factory=dict)
    tickets: dict = dataclasses.field(default_factory=dict)  # By phase, for `st.async`.
    # For an mbarrier: the thread that made it and when, and how far the cluster has been told.
    maker: tuple[int, int] = (0, 0)
    is_fenced: bool = False
    published_in: float = np.inf

    def arrive(self, count: int, clock: np.ndarray | int, announced: int = 0) -> int:
        phase = self.completed
        self.clocks[phase] = np.maximum(self.clocks.get(phase, 0), clock)
        self.arrived += count
        self.owed += announced
        if self.arrived >= self.expected and self.owed < 0:
            raise Fault("an mbarrier got more bytes than were announced")
        if not self.owed:
            ended, self.arrived = divmod(self.arrived, self.expected)
            self.completed += ended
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
        self.met_in = np.full(count, -1)  # The last phase of the cluster's that it waited for.
        self.made = collections.defaultdict(list)  # Each thread's mbarriers.
        self.ticket_numbers = itertools.count(1)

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
                if phase in barrier.tickets:
                    self.clocks.redeem(_warps(threads), barrier.tickets[phase])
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
            self.cluster_phase[group] = phase = barrier.arrive(len(group), clock)
            for made in self._made_by(group):
                if made.is_fenced:
                    made.published_in = min(made.published_in, phase)

    def wait_in_cluster(self, threads: np.ndarray) -> None:
        self.met_in[threads] = self.cluster_phase[threads]
        for barrier, group in self._clusters(threads):
            self._wait(group, barrier, self.cluster_phase[group[0]])

    def init(self, threads: np.ndarray, places: np.ndarray, counts: np.ndarray) -> None:
        times = self.clocks.now(threads)
        for thread, place, count, time in np.stack([threads, places, counts, times], 1).tolist():
            self.barriers["memory", place] = barrier = _Phases(count, maker=(thread, time))
            self.made[thread].append(barrier)

    def _made_by(self, threads: np.ndarray) -> list[_Phases]:
        makers = np.intersect1d(threads, list(self.made)).tolist()
        return [barrier for thread in makers for barrier in self.made[thread]]

    def fence_inits(self, threads: np.ndarray) -> None:
        for barrier in self._made_by(threads):
            barrier.is_fenced = True

    def _at(self, place: int, users: np.ndarray) -> _Phases:
        barrier = self.barriers.get(("memory", place))
        if barrier is None:
            raise Fault("use of an mbarrier that is not initialized")
        maker, time = (np.full_like(users, x) for x in barrier.maker)
        is_told = self.met_in[users] >= barrier.published_in
        if not (is_told | self.clocks.ordered(maker, time, users)).all():
            raise Fault("race: use of an mbarrier that may not be initialized yet")
        return barrier

    def arrive(self, threads: np.ndarray, places: np.ndarray, count: int, announced: int) -> None:
        for place, group in _groups(places, threads):
            clock = self.clocks.release(_warps(group))
            self._at(place, group).arrive(len(group) * count, clock, len(group) * announced)

    def deliver(self, threads: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
        """Counts each thread's bytes. Returns the tickets that waiting for their phases gives."""
        tickets = np.zeros(len(threads), np.int32)
        for place, group in _groups(places, threads):
            barrier = self._at(place, group)
            phase = barrier.arrive(0, self.clocks.release(_warps(group)), -len(group) * size)
            tickets[places == place] = barrier.tickets.setdefault(phase, next(self.ticket_numbers))
        return tickets

    def wait(self, threads: np.ndarray, places: np.ndarray, parity: int) -> None:
        for place, group in _groups(places, threads):
            barrier = self._at(place, group)
            is_current = barrier.completed % 2 == parity
            self._wait(group, barrier, barrier.completed if is_current else barrier.completed - 1)

    def all_were_awaited(self) -> bool:
        """Whether some warp has waited for each phase that counted an asynchronous store."""
        tickets = (t for barrier in self.barriers.values() for t in barrier.tickets.values())
        return all(ticket in self.clocks.holders for ticket in tickets)
