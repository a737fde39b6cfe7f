"""The five ways in which a CPU kernel walks its rows. Each kernel has one.

A schedule's `str` is the name that `explain` gives it.
"""

from __future__ import annotations

import dataclasses
import itertools

from pallas_reduce._src.plan.problem import Shape


class _WholeRows:
    def __str__(self) -> str:
        return "row"


@dataclasses.dataclass(frozen=True)
class Bundles(_WholeRows):
    """Vectors lie along the row. So many `rows` run each stage before the next stage starts."""

    rows: int


@dataclasses.dataclass(frozen=True)
class RowPerLane(_WholeRows):
    """So many very short `rows` are transposed, and each lane of a vector holds one of them."""

    rows: int


@dataclasses.dataclass(frozen=True)
class Tiles(_WholeRows):
    """For a sum of products: `shape` counts the rows that share loads, along each dimension."""

    shape: Shape

    @property
    def offsets(self) -> list[tuple[int, ...]]:
        """Where each row of a tile lies, from its first one."""
        return list(itertools.product(*map(range, self.shape)))


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A long row is cut into pieces, of extent `piece` along the kernel's `axis`."""

    piece: int

    def __str__(self) -> str:
        return "split"


@dataclasses.dataclass(frozen=True)
class Columns:
    """Vectors lie across `count` adjacent columns. Long ones are cut, unless `piece` is 0."""

    count: int
    piece: int

    def __str__(self) -> str:
        return "split" if self.piece else "column"


Schedule = Bundles | RowPerLane | Tiles | Pieces | Columns
