"""Global and shared memory, with the checks that a GPU does not make."""

from __future__ import annotations

import collections

import numpy as np

WARP = 32
NOBODY = -1
SEVERAL = -2


class Fault(AssertionError):
    """The kernel did something whose result on a GPU is undefined, or is not what it promises."""


def distinct(keys: np.ndarray) -> int:
    """Counts different values. Keys mostly come in order, which a stable sort is quick on."""
    return int(np.count_nonzero(np.diff(np.sort(keys, kind="stable")))) + 1


def _check_access(offsets: np.ndarray, size: int, limit: int, alignment: int = 0) -> None:
    if (offsets % (alignment or size)).any():
        raise Fault(f"misaligned {size}-byte access")
    if offsets.min() < 0 or offsets.max() + size > limit:
        raise Fault(f"out of bounds: byte {offsets.max() + size} of {limit}")


class Buffer:
    """One kernel argument. `role` is "input", "output", "both", or "total" for atomics."""

    def __init__(self, data: np.ndarray, role: str) -> None:
        self.data = data
        self.role = role
        # Untouched pages of `zeros` take no memory, so a huge array costs only what is used.
        self.written = np.zeros(data.size if role in ("output", "both") else 0, bool)
        self.loaded = collections.Counter()  # Bytes, by the width of the access.
        self.stored = collections.Counter()
        self.sectors = self.atomics = 0

    def _bytes(
        self, threads: np.ndarray, offsets: np.ndarray, size: int, alignment: int = 0
    ) -> np.ndarray:
        _check_access(offsets, size, self.data.size, alignment)
        self.sectors += distinct(threads // WARP << 40 | offsets // 32)
        return offsets[:, None] + np.arange(size)

    def load(
        self, threads: np.ndarray, offsets: np.ndarray, size: int, alignment: int = 0
    ) -> np.ndarray:
        """`alignment` is the size of an access of which only `size` bytes are read."""
        index = self._bytes(threads, offsets, size, alignment)
        if self.role not in ("input", "both"):
            raise Fault("read of a result buffer")
        self.loaded[size] += index.size
        return self.data[index]

    def store(self, threads: np.ndarray, offsets: np.ndarray, values: np.ndarray) -> None:
        index = self._bytes(threads, offsets, values.shape[1])
        if self.role not in ("output", "both"):
            raise Fault(f"store to an {self.role} buffer")
        if self.written[index].any() or distinct(offsets) < len(offsets):
            raise Fault("two writers for one global address")
        self.stored[values.shape[1]] += index.size
        self.data[index] = values
        self.written[index] = True

    def combine(
        self, threads: np.ndarray, offsets: np.ndarray, values: np.ndarray, ufunc: np.ufunc
    ) -> None:
        self._bytes(threads, offsets, values.itemsize)
        if self.role != "total":
            raise Fault(f"atomic on an {self.role} buffer")
        self.atomics += len(offsets)
        ufunc.at(self.data.view(values.dtype), offsets // values.itemsize, values)


class Clocks:
    """Vector clocks, one per warp, over the warps of its cluster.

    Only barriers order the accesses of two threads, so a race is found whichever ran first.
    """

    def __init__(self, warps: int, per_cluster: int) -> None:
        self.per_cluster = per_cluster
        self.known = np.zeros((warps, per_cluster), np.int32)
        # A ticket stands for one phase of an mbarrier. These warps have waited for it.
        self.holders = collections.defaultdict(set)

    def redeem(self, warps: np.ndarray, ticket: int) -> None:
        self.holders[ticket].update(warps.tolist())

    def hold(self, threads: np.ndarray, tickets: np.ndarray) -> bool:
        pairs = np.unique(np.stack([threads // WARP, tickets], 1), axis=0).tolist()
        return all(warp in self.holders.get(ticket, ()) for warp, ticket in pairs)

    def now(self, threads: np.ndarray) -> np.ndarray:
        warps = threads // WARP
        return self.known[warps, warps % self.per_cluster]

    def release(self, warps: np.ndarray) -> np.ndarray:
        self.known[warps, warps % self.per_cluster] += 1
        return self.known[warps].max(0)

    def acquire(self, warps: np.ndarray, clock: np.ndarray) -> None:
        self.known[warps] = np.maximum(self.known[warps], clock)

    def ordered(self, earlier: np.ndarray, when: np.ndarray, later: np.ndarray) -> np.ndarray:
        seen = self.known[later // WARP, earlier // WARP % self.per_cluster]
        return (earlier == later) | (seen > when)


class Shared:
    """The shared memory of several blocks. Races are tracked for each word of `grain` bytes."""

    def __init__(
        self, blocks: int, size: int, clocks: Clocks, threads: int, allows_echoes: bool
    ) -> None:
        # Our Mosaic kernels give every value a whole word. Other compilers pack bytes.
        self.allows_echoes = allows_echoes
        self.grain = 1 if allows_echoes else 4
        self.size = size
        self.pitch = -(-size // 128) * 128
        self.clocks = clocks
        self.data = np.zeros(blocks * self.pitch, np.uint8)
        words = self.data.size // self.grain
        self.writer, self.reader = np.full((2, words), NOBODY, np.int32)
        self.written_at, self.read_at, self.group, self.ticket = np.zeros((4, words), np.int32)
        self.reads = np.zeros((3, 0), np.int64)  # (word, thread, time), for words read by SEVERAL.
        # Each thread's groups of asynchronous copies.
        self.committed, self.completed = np.zeros((2, threads), np.int32)
        self.conflicts = 0

    def _words(
        self, threads: np.ndarray, blocks: np.ndarray, offsets: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        _check_access(offsets, size, self.size)
        start = blocks * self.pitch + offsets
        count = max(size // self.grain, 1)
        self._count_conflicts(threads, blocks, offsets, max(size // 4, 1))
        words = (start[:, None] // self.grain + np.arange(count)).ravel()
        return start[:, None] + np.arange(size), words, np.repeat(threads, count)

    def _count_conflicts(
        self, threads: np.ndarray, blocks: np.ndarray, offsets: np.ndarray, count: int
    ) -> None:
        """A warp is served 128 bytes at a time, and each bank gives one word of those."""
        phases = (threads // (WARP // count) * 64 + blocks % 64)[:, None] << 24
        wanted = (phases | offsets[:, None] // 4 + np.arange(count)).ravel()
        if (banks := distinct(wanted >> 24 << 5 | wanted % 32)) < len(wanted):
            self.conflicts += distinct(wanted) - banks

    def _check_after_write(self, words: np.ndarray, threads: np.ndarray, what: str) -> None:
        writers = self.writer[words]
        known = writers != NOBODY
        words = words[known]
        writers = writers[known]
        threads = threads[known]
        if (self.group[words] > self.completed[writers]).any():
            raise Fault(f"{what} of shared memory before its asynchronous copy has finished")
        if not self.clocks.ordered(writers, self.written_at[words], threads).all():
            raise Fault(f"race: {what} of shared memory that another thread wrote, with no barrier")

    def load(
        self, threads: np.ndarray, blocks: np.ndarray, offsets: np.ndarray, size: int
    ) -> np.ndarray:
        index, words, threads = self._words(threads, blocks, offsets, size)
        if (self.writer[words] == NOBODY).any():
            raise Fault("read of shared memory that nobody has written")
        is_sent = self.ticket[words] > 0
        if is_sent.any() and not self.clocks.hold(threads[is_sent], self.ticket[words[is_sent]]):
            raise Fault("read of an asynchronous store before a wait for its mbarrier")
        self._check_after_write(words, threads, "read")
        before = self.reader[words]
        now = self.clocks.now(threads)
        earlier = np.stack([words, before, self.read_at[words]])[
            :, (before >= 0) & (before != threads)
        ]
        self.reader[words] = threads
        self.read_at[words] = now
        crowded = (self.reader[words] != threads) | ((before != NOBODY) & (before != threads))
        if crowded.any():
            self.reader[words[crowded]] = SEVERAL
            logged = np.stack([words, threads, now])[:, self.reader[words] == SEVERAL]
            self.reads = np.concatenate([self.reads, earlier, logged], axis=1)
        return self.data[index]

    def store(
        self,
        threads: np.ndarray,
        blocks: np.ndarray,
        offsets: np.ndarray,
        values: np.ndarray,
        *,
        is_async: bool = False,
    ) -> np.ndarray:
        """Returns the words that it wrote."""
        index, words, threads = self._words(threads, blocks, offsets, values.shape[1])
        if self.allows_echoes:
            self.data[index] = values
        if distinct(words) < len(words) and not (
            self.allows_echoes and (self.data[index] == values).all()
        ):
            raise Fault("race: two writers for one word of shared memory")
        self._check_after_write(words, threads, "write")
        readers = self.reader[words]
        one = readers >= 0
        safe = self.clocks.ordered(readers[one], self.read_at[words[one]], threads[one]).all()
        # Of several echoes the first counts, as that is the thread that Pallas signals from.
        self.writer[words[::-1]] = threads[::-1]
        self.written_at[words[::-1]] = self.clocks.now(threads[::-1])
        if (readers == SEVERAL).any():
            hit = np.isin(self.reads[0], words)
            word, reader, when = self.reads[:, hit]
            safe &= self.clocks.ordered(reader, when, self.writer[word]).all()
            self.reads = self.reads[:, ~hit]
        if not safe:
            raise Fault("race: write of shared memory that another thread read, with no barrier")
        self.reader[words] = NOBODY
        self.group[words] = self.committed[threads] + 1 if is_async else 0
        self.ticket[words] = 0
        self.data[index] = values
        return words
