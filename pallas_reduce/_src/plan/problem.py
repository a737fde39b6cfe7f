"""One call on one device: a graph and the shapes that it runs over."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from pallas_reduce._src import dtypes
from pallas_reduce._src.program import monoids
from pallas_reduce._src.program.graph import Graph
from pallas_reduce._src.program.nodes import Node

Shape = tuple[int, ...]


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def squashed(shape: Sequence[int], dims: Sequence[int]) -> Shape:
    """`shape` with size 1 along `dims`."""
    return tuple(1 if d in dims else size for d, size in enumerate(shape))


def strides(shape: Sequence[int]) -> Shape:
    """Row-major strides in elements, with 0 along the dimensions that broadcast."""
    return tuple(math.prod(shape[d + 1 :]) if size > 1 else 0 for d, size in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Problem:
    """The row is `axes` of `shape`, in row-major order; the other dimensions count rows.

    Operands and results have the rank of `shape`. An operand is broadcast, and a result is summed,
    along its dimensions of size 1.
    """

    graph: Graph
    shape: Shape
    axes: tuple[int, ...]
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]
    donated: frozenset[Node] = frozenset()  # Inputs whose memory a result may take.

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(d for d in range(len(self.shape)) if d not in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def length(self) -> int:
        return self.count(self.axes)

    def count(self, dims: Sequence[int]) -> int:
        return math.prod(self.shape[d] for d in dims)

    @property
    def is_columnar(self) -> bool:
        """Whether neighbours in memory belong to different rows."""
        return len(self.shape) - 1 not in self.axes

    @property
    def has_contiguous_rows(self) -> bool:
        return bool(self.axes) and self.axes == tuple(range(self.axes[0], len(self.shape)))

    @functools.cached_property
    def summed(self) -> tuple[tuple[int, ...], ...]:
        """For each result, the dimensions that it is summed over."""
        return tuple(
            tuple(
                d
                for d, size in enumerate(shape)
                if size != self.shape[d] and (output.is_row or d not in self.axes)
            )
            for output, shape in zip(self.graph.outputs, self.results, strict=True)
        )

    @functools.cached_property
    def summed_rows(self) -> tuple[int, ...]:
        """Which results are summed rows, such as the gradient of a weight."""
        return tuple(i for i, y in enumerate(self.graph.outputs) if y.is_row and self.summed[i])

    @functools.cached_property
    def looped(self) -> tuple[int, ...]:
        """The kept dimensions that all summed rows share, along which a worker adds up."""
        shared = (d for d in self.kept if all(d in self.summed[i] for i in self.summed_rows))
        return tuple(shared) if self.summed_rows else ()

    @property
    def in_place(self) -> dict[int, int]:
        """Maps at most one operand to the result that overwrites it.

        Every kernel has used an element for the last time when it writes the same position.
        """
        pairs = (
            (i, j)
            for i, x in enumerate(self.graph.inputs)
            for j, y in enumerate(self.graph.outputs)
            if x in self.donated and x.is_row and y.is_row and x.dtype == y.dtype
            if self.operands[i] == self.results[j] == self.shape
        )
        return dict(itertools.islice(pairs, 1))

    @property
    def is_sum_of_products(self) -> bool:
        """Whether the program is a dot product, with any scalar work after it."""
        graph = self.graph
        if len(graph.passes) != 1 or not graph.stages:
            return False
        factors = [x for x in graph.rows_read(graph.passes[0]) if x.dtype != dtypes.BOOL]
        return len(factors) > 1 and all(fold.param is monoids.SUM for fold in graph.stages[0])

    @property
    def reuse(self) -> int:
        """How often each value of the largest array is used. Above 1, this is a matrix product."""
        return self.size // max(math.prod(shape) for shape in (*self.operands, *self.results))

    def collapsed(self) -> Problem:
        """The same problem with no dimension of size 1, and with like neighbours merged."""
        arrays = (*self.operands, *self.results)

        def role(d: int) -> tuple[bool, ...]:
            return d in self.axes, *(shape[d] > 1 for shape in arrays)

        real = (d for d, size in enumerate(self.shape) if size > 1)
        groups = [list(group) for _, group in itertools.groupby(real, role)] or [[]]

        def merged(shape: Shape) -> Shape:
            return tuple(math.prod(shape[d] for d in group) for group in groups)

        return Problem(
            self.graph,
            merged(self.shape),
            tuple(i for i, group in enumerate(groups) if group and group[0] in self.axes),
            tuple(map(merged, self.operands)),
            tuple(map(merged, self.results)),
            self.donated,
        )
