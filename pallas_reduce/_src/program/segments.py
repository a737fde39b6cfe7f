"""The 1-D arrays of a row program, as lists of nodes.

A graph has rows of one length only. So the program's row is cut into equal parts, and each of its
arrays becomes some parts, or some scalars, or both.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pallas_reduce._src.ir import dtypes, monoids, nodes
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.program import refusals
from pallas_reduce._src.program.forms import MOST_PARTS, MOST_STACKED

# A slice that is no part of the row is picked value by value, up to this size.
_MOST_PICKED = 8


class Segment(NamedTuple):
    """A row node for exactly one part, or a scalar node that is repeated `size` times."""

    node: Node
    size: int


@dataclasses.dataclass(frozen=True)
class Vector:
    """With a `step`, the array has only one of each so many values of the segments."""

    segments: tuple[Segment, ...]
    step: int = 1

    @classmethod
    def of(cls, values: Sequence[Node], size: int = 1, step: int = 1) -> Vector:
        return cls(tuple(Segment(x, size) for x in values), step)

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def has_rows(self) -> bool:
        return any(segment.node.is_row for segment in self.segments)

    @property
    def is_uniform(self) -> bool:
        return len(self.segments) == 1 and not self.has_rows

    def within(self, start: int, stop: int) -> Iterator[tuple[Node, int, int]]:
        """Each segment that overlaps the range, with the overlap in the array's positions."""
        at = 0
        for node, size in self.segments:
            if max(at, start) < min(at + size, stop):
                yield node, max(at, start), min(at + size, stop)
            at += size


class TooCoarseError(Exception):
    """The program has to be translated again, with parts of this smaller length."""

    def __init__(self, part: int) -> None:
        self.part = part


class CannotCutError(Exception):
    def __init__(self, reason: str, advice: str = refusals.PARTS) -> None:
        self.reason = reason
        self.advice = advice


def spread(
    formula: Sequence[Node], given: Mapping[Node, Sequence[Node]], *, over_rows: bool
) -> list[Node]:
    """A formula of elementary folds, with a list of nodes for each of its placeholders.

    The lists hold the parts of a row if `over_rows`, and else scalars.
    """
    count = max(map(len, given.values()))
    found = dict(given)
    for x in nodes.walk(formula, given):
        if x in found:
            continue
        width = count if x.is_row or x.op == "fold" else 1
        args = [list(found[arg]) * (width // len(found[arg])) for arg in x.args]
        if x.op == "fold":
            joint = functools.reduce(functools.partial(nodes.apply, x.param.combine), args[0])
            found[x] = monoids.fold(x.param, [joint]) if over_rows else [joint]
        elif x.op == "field":
            found[x] = args[0]
        else:
            found[x] = [nodes.rebuild(x, column) for column in zip(*args, strict=True)] or [x]
    return [found[root][0] for root in formula]


def placeholders(lists: Sequence[Sequence[Node]]) -> dict[Node, Sequence[Node]]:
    return {
        nodes.placeholder(("list", i), values[0].dtype, is_row=True): values
        for i, values in enumerate(lists)
    }


@dataclasses.dataclass(frozen=True)
class Cutter:
    """Works on the arrays of a program whose row of `length` values is cut into `part`s."""

    length: int
    part: int

    def _may_cut_at(self, *boundaries: int) -> bool:
        """True if they lie between parts, and raises if they would between smaller parts."""
        part = math.gcd(self.part, *boundaries)
        if part == 1 or self.length // part > MOST_PARTS:
            return False
        if part < self.part:
            raise TooCoarseError(part)
        return True

    def count(self, size: int) -> int:
        """How many parts an array has."""
        if not self._may_cut_at(size) or size // self.part > MOST_STACKED:
            raise CannotCutError(f"has {size} values, which are no parts of a row of {self.length}")
        return size // self.part

    @property
    def _iota(self) -> Node:
        return nodes.node(
            "iota", dtypes.INT32 if self.length < 2**31 else dtypes.INT64, is_row=True
        )

    def positions(self, size: int, dtype: np.dtype, *, as_rows: bool = False) -> Vector:
        is_whole_parts = self.part > 1 and size % self.part == 0
        if not (as_rows or is_whole_parts) and size <= MOST_STACKED:
            return Vector.of([nodes.constant(i, dtype) for i in range(size)])
        starts = range(0, self.count(size) * self.part, self.part)
        rows = (self._iota + start if start else self._iota for start in starts)
        return Vector.of([nodes.convert(row, dtype) for row in rows], self.part)

    def is_row(self, x: Vector) -> bool:
        """Whether it is better seen as parts than as scalars."""
        fills_a_row = x.is_uniform and x.size == self.length > 1
        return x.has_rows or fills_a_row or x.size > MOST_STACKED

    def parts(self, x: Vector) -> list[Node]:
        found = []
        for start in range(0, self.count(x.size) * self.part, self.part):
            *earlier, (part, _, _) = x.within(start, start + self.part)
            for node, _, stop in reversed(earlier):
                part = nodes.select(self._iota < stop - start, node, part)
            found.append(part)
        return found

    def _picked(self, row: Node, position: int) -> Node:
        is_there = nodes.compare("eq", self._iota, position % self.part)
        monoid = monoids.ANY if row.dtype == dtypes.BOOL else monoids.SUM
        wide = nodes.convert(row, dtypes.widen_float(row.dtype))
        return nodes.convert(monoids.fold(monoid, [nodes.select(is_there, wide, 0)])[0], row.dtype)

    def scalars(self, x: Vector, start: int = 0, stop: int | None = None) -> list[Node]:
        return [
            self._picked(node, i) if node.is_row else node
            for node, first, last in x.within(start, x.size if stop is None else stop)
            for i in range(first, last)
        ]

    def sliced(self, x: Vector, start: int, stop: int) -> Vector:
        overlaps = list(x.within(start, stop))
        edges = [edge for node, *both in overlaps if node.is_row for edge in both]
        if not edges or (stop - start > 1 and self._may_cut_at(start, stop, *edges)):
            return Vector(tuple(Segment(node, last - first) for node, first, last in overlaps))
        if stop - start > _MOST_PICKED:
            raise CannotCutError(f"takes the values {start} to {stop} of {x.size}")
        return Vector.of(self.scalars(x, start, stop))

    def joined(self, pieces: Sequence[Vector]) -> Vector:
        *starts, total = itertools.accumulate((x.size for x in pieces), initial=0)
        edges = [start for start, x in zip(starts, pieces, strict=True) if x.has_rows]
        if edges and not self._may_cut_at(total, *edges):
            if any(x.has_rows and x.size > _MOST_PICKED for x in pieces):
                sizes = ", ".join(str(x.size) for x in pieces)
                raise CannotCutError(f"joins arrays of {sizes} values")
            pieces = [Vector.of(self.scalars(x)) if x.has_rows else x for x in pieces]
        return Vector(tuple(segment for x in pieces for segment in x.segments))

    def mapped(
        self, fn: Callable[[list[Node]], Sequence[Node]], args: Sequence[Vector], size: int
    ) -> list[Vector]:
        """An elementwise operation with results of `size` values. Arguments may be scalars."""
        steps = {x.step for x in args if not x.is_uniform} or {1}
        if len(steps) > 1:
            raise CannotCutError("mixes the scales of quantize with other values", refusals.GROUPS)
        (step,) = steps
        # With a step, the last group may be short.
        span = next(x.size for x in args if not x.is_uniform) if step > 1 else size
        args = [Vector.of([x.segments[0].node], span) if x.is_uniform else x for x in args]
        if any(x.has_rows for x in args):
            columns = list(map(list, zip(*map(self.parts, args), strict=True)))
            sizes = [self.part] * len(columns)
        else:
            ends = (itertools.accumulate(s.size for s in x.segments) for x in args)
            ranges = list(itertools.pairwise(sorted({0}.union(*ends))))
            columns = [[next(x.within(*each))[0] for x in args] for each in ranges]
            sizes = [stop - start for start, stop in ranges]
        results = zip(*map(fn, columns), strict=True)
        return [Vector(tuple(map(Segment, values, sizes)), step) for values in results]

    def lists(self, args: Sequence[Vector]) -> tuple[list[list[Node]], bool]:
        """Arrays of one size as lists of one length, and whether those hold parts."""
        over_rows = any(map(self.is_row, args))
        return [self.parts(x) if over_rows else self.scalars(x) for x in args], over_rows

    def folded(self, monoid: monoids.Monoid, args: Sequence[Vector]) -> Sequence[Node]:
        lists, over_rows = self.lists(args)
        if monoid.combine:
            given = placeholders(lists)
            return spread(monoids.fold(monoid, list(given)), given, over_rows=over_rows)
        if not over_rows:
            given = placeholders(lists)
            return spread(monoid.state_of(monoids.EVERY, *given), given, over_rows=False)
        # Each part keeps the compound monoid, so all of them still take one stage.
        states = [monoids.fold(monoid, column) for column in zip(*lists, strict=True)]
        if len(states) == 1:
            return states[0]
        given = placeholders(list(zip(*states, strict=True)))
        return spread(monoid.merge(*given), given, over_rows=False)

    def grouped(self, monoid: monoids.Monoid, x: Vector, size: int) -> Vector:
        if x.size % size:
            if not (self.is_row(x) and x.size == self.part == self.length):
                reason = f"has a short last group of {size} values, in a row that is cut into parts"
                raise CannotCutError(reason, "Quantize this array outside the fused function.")
            # A GPU's threads fold the whole last group, with values from past the row's end.
            (row,) = self.parts(x)
            filler = nodes.constant(monoid.identity(row.dtype)[0], row.dtype)
            x = Vector.of([nodes.select(self._iota < self.length, row, filler)], self.part)
        if not self.is_row(x) or size % self.part == 0:
            groups = (self.sliced(x, at, at + size) for at in range(0, x.size, size))
            return Vector.of([self.folded(monoid, [values])[0] for values in groups], size)
        if self.part % size and self.part != self.length:
            reason = f"has groups of {size} values in parts of {self.part}"
            raise CannotCutError(reason, "One of the two sizes must divide the other.")

        def of_part(row: Node) -> Node:
            if row.is_row:
                return nodes.node("group", row.dtype, (row,), nodes.Group(monoid.combine, size))
            return row * size if monoid is monoids.SUM else row

        return Vector.of(list(map(of_part, self.parts(x))), self.part)

    def per_group(self, x: Vector, size: int) -> Vector:
        if x.has_rows:
            return Vector.of(self.parts(x), self.part, step=size)
        return Vector(tuple(Segment(node, count // size) for node, count in x.segments))
