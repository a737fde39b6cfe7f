"""Plans for a GPU: which thread holds which element, and where a row waits."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math

from pallas_reduce._src import dtypes
from pallas_reduce._src.plan.problem import Problem, cdiv
from pallas_reduce._src.program import monoids
from pallas_reduce._src.program.nodes import Node

WARP = 32
# Accumulators cross a block's warps this many 32-bit words per thread at a time.
FOLD_WORDS = 16


class Schedule(enum.StrEnum):
    WARP = "warp"
    BLOCK = "block"
    CLUSTER = "cluster"
    STREAM = "stream"
    SPLIT = "split"
    COLUMN = "column"


class Staging(enum.StrEnum):
    """Where a row waits between sweeps. It never changes a result's bits."""

    REGISTERS = "registers"
    SHARED = "shared"
    GLOBAL = "global"


class Finish(enum.Enum):
    """What a kernel does with its scalar results."""

    STORE = "store"
    STORE_PER_PIECE = "store per piece"
    ATOMIC = "atomic"


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch. A team of threads works on a bundle of rows, or on one piece of those rows.

    A block's threads are numbered (outer, threads, inner): `inner` and `outer` count its teams.

    Attributes:
      vector: the adjacent elements in one access of a thread.
      threads: a team's threads in one block.
      unroll: the vectors that a thread folds as one tile.
      bundle: how many rows a team takes along each dimension.
      cluster: the blocks that a team spans.
      piece: the length of the pieces that a row is cut into, or 0 for none.
      parts: how many teams share the looped dimensions, each adding up its own partial sum.
      prefetch: how many rows ahead a looping team copies into shared memory.
    """

    problem: Problem
    vector: int
    threads: int
    unroll: int
    bundle: tuple[int, ...]
    inner: int = 1
    outer: int = 1
    cluster: int = 1
    piece: int = 0
    staging: Staging = Staging.GLOBAL
    parts: int = 1
    prefetch: int = 0
    finish: Finish = Finish.STORE

    @property
    def block_threads(self) -> int:
        return self.outer * self.threads * self.inner

    @property
    def teams(self) -> int:
        """Per block."""
        return self.outer * self.inner

    @property
    def lanes(self) -> int:
        """A team's threads in one warp."""
        return min(self.threads, WARP // self.inner)

    @property
    def run(self) -> int:
        """The elements of one row in one vector."""
        return 1 if self.problem.is_columnar else self.vector

    @property
    def is_odd(self) -> bool:
        """Whether rows end inside a vector, so that the next one starts off a vector's boundary."""
        return self.problem.length % self.run != 0

    @property
    def plain_vectors(self) -> int:
        """How many of a row's vectors need no care for its end, whatever its alignment."""
        return self.problem.length // self.run - self.is_odd

    @property
    def pieces(self) -> int:
        return max(cdiv(self.plain_vectors * self.run, self.piece), 1) if self.piece else 1

    @property
    def vectors(self) -> int:
        """The most vectors that a thread holds of one row."""
        last = self.problem.length - (self.pieces - 1) * self.piece
        longest = max(last, self.piece) if self.pieces > 1 else last
        return cdiv(longest, self.run * self.threads * self.cluster)

    @property
    def bundled_rows(self) -> list[tuple[int, ...]]:
        """Where each row of a bundle lies, from its first one."""
        return list(itertools.product(*map(range, self.bundle)))

    def bundles(self, dims: tuple[int, ...]) -> int:
        return math.prod(self.problem.shape[d] // self.bundle[d] for d in dims)

    @property
    def fixed(self) -> tuple[int, ...]:
        """The kept dimensions that the grid covers, as opposed to a team's loop."""
        return tuple(d for d in self.problem.kept if d not in self.problem.looped)

    @property
    def parts_are_neighbours(self) -> bool:
        """Whether adjacent teams differ in their part, rather than along the fixed dimensions."""
        return bool(self.problem.looped) and (
            self.inner == 1 or self.problem.kept[-1] in self.problem.looped
        )

    @property
    def teams_per_partial(self) -> int:
        """A block's teams add up their partial sums where they all belong to the same result."""
        return self.teams if self.parts_are_neighbours and self.parts % self.teams == 0 else 1

    @property
    def steps(self) -> int:
        return cdiv(self.bundles(self.problem.looped), self.parts)

    @property
    def grid(self) -> int:
        """In clusters."""
        return cdiv(self.parts * self.bundles(self.fixed), self.teams) * self.pieces

    @property
    def streamed(self) -> list[Node]:
        """The row operands of full size. Smaller ones are reread from the cache."""
        operands = zip(self.problem.graph.inputs, self.problem.operands, strict=True)
        return [x for x, shape in operands if x.is_row and shape == self.problem.shape]

    @property
    def staged(self) -> list[Node]:
        """The operands that wait in registers or shared memory."""
        if self.staging is Staging.GLOBAL:
            return []
        everything = self.staging is Staging.REGISTERS or self.problem.looped
        return [x for x in self.streamed if everything or x in self.problem.graph.reread]

    def slot_bytes(self, x: Node) -> int:
        """The shared memory for one vector of an operand."""
        return max(4, self.vector * dtypes.bits(x.dtype) // 8)

    @property
    def staging_bytes(self) -> int:
        """For one row of each team."""
        if self.staging is not Staging.SHARED:
            return 0
        return sum(map(self.slot_bytes, self.staged)) * self.vectors * self.block_threads

    @property
    def state_words(self) -> int:
        """The 32-bit words that a team exchanges in its largest stage."""
        words = (
            sum(cdiv(x.dtype.itemsize, 4) for fold in stage for x in monoids.fields(fold))
            for stage in self.problem.graph.stages
        )
        return max(words, default=0) * math.prod(self.bundle)

    @property
    def warp_slots(self) -> int:
        return self.block_threads // WARP * self.inner if self.threads > self.lanes else 0

    @property
    def cluster_slots(self) -> int:
        return self.cluster * self.teams if self.cluster > 1 else 0

    @property
    def exchange_bytes(self) -> int:
        """Stages use the buffer's halves in turn, so that each needs only one barrier."""
        return cdiv(2 * 4 * self.state_words * (self.warp_slots + self.cluster_slots), 128) * 128

    @property
    def shared_bytes(self) -> int:
        several_warps = self.teams_per_partial * self.threads > max(WARP, self.threads * self.inner)
        folding = 4 * FOLD_WORDS * self.block_threads if several_warps else 0
        return self.exchange_bytes + max(self.staging_bytes * (self.prefetch + 1), folding)

    def __str__(self) -> str:
        facts = [
            f"{self.threads * self.cluster} threads x {self.vectors} vectors of {self.vector}",
            f"cluster of {self.cluster}" * (self.cluster > 1),
            f"{self.pieces} pieces" * (self.pieces > 1),
            f"row in {self.staging}" * bool(self.staged),
            f"{self.parts // self.teams_per_partial} partial sums" * bool(self.problem.looped),
        ]
        return ", ".join(filter(None, facts))


@dataclasses.dataclass(frozen=True)
class GpuPlan:
    """Kernels in order. The results of each but the last stand for the nodes in `defines`."""

    schedule: Schedule
    kernels: tuple[Kernel, ...]
    defines: tuple[tuple[Node, ...], ...] = ((),)

    @property
    def passes(self) -> int:
        """How often a row is read from global memory."""
        first = self.kernels[0]
        if len(self.kernels) > 1:
            return sum(k.problem.shape == first.problem.shape for k in self.kernels)
        graph = first.problem.graph
        return len(graph.passes) if graph.reread and first.staging is Staging.GLOBAL else 1

    def __str__(self) -> str:
        return str(self.kernels[0])
