"""One call on one device: a graph and the shapes that it runs over."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.ir.graph import Graph, Output
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.ir.parts import Part

Shape = tuple[int, ...]


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def with_ones(shape: Sequence[int], dims: Sequence[int]) -> Shape:
    """`shape` with size 1 along `dims`."""
    return tuple(1 if d in dims else size for d, size in enumerate(shape))


def strides(shape: Sequence[int]) -> Shape:
    """Row-major strides in elements, with 0 along the dimensions that broadcast."""
    return tuple(math.prod(shape[d + 1 :]) if size > 1 else 0 for d, size in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Access:
    """An operand or a result, as it lies in memory.

    Attributes:
      node: the graph's input, or the value that is stored. Its own dtype may be wider.
      is_donated: for an operand, whether a result may take its memory.
      part: where it lies in an array that holds more. `shape` is then that of the part alone.
      entries: for a table, how many arrays of that shape it holds, one after another.
    """

    node: Node
    dtype: np.dtype
    shape: Shape
    is_row: bool
    is_donated: bool = False
    part: Part | None = None
    entries: int = 1

    @classmethod
    def of_input(cls, x: Node, shape: Shape) -> Access:
        return cls(x, x.dtype, shape, x.is_row)

    @classmethod
    def of_output(cls, y: Output, shape: Shape) -> Access:
        return cls(y.value, y.dtype, shape, y.is_row)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The row is `axes` of `shape`, in row-major order; the other dimensions count rows.

    Operands and results have the rank of `shape`. An operand is broadcast, and a result is summed,
    along its dimensions of size 1.
    """

    graph: Graph
    shape: Shape
    axes: tuple[int, ...]
    operands: tuple[Access, ...]
    results: tuple[Access, ...]

    @classmethod
    def of(
        cls,
        graph: Graph,
        shape: Shape,
        axes: tuple[int, ...],
        operand_shapes: Sequence[Shape],
        result_shapes: Sequence[Shape],
    ) -> Problem:
        inputs = zip(graph.inputs, operand_shapes, strict=True)
        outputs = zip(graph.outputs, result_shapes, strict=True)
        operands = tuple(Access.of_input(*pair) for pair in inputs)
        return cls(graph, shape, axes, operands, tuple(Access.of_output(*pair) for pair in outputs))

    def with_graph(self, graph: Graph) -> Problem:
        """The same arrays, for a rewritten graph."""

        def linked(accesses: Sequence[Access], values: Sequence[Node]) -> tuple[Access, ...]:
            pairs = zip(accesses, values, strict=True)
            return tuple(dataclasses.replace(access, node=x) for access, x in pairs)

        operands = linked(self.operands, graph.inputs)
        return Problem(graph, self.shape, self.axes, operands, linked(self.results, graph.values))

    def with_donated(self, inputs: Collection[Node]) -> Problem:
        operands = (dataclasses.replace(x, is_donated=x.node in inputs) for x in self.operands)
        return dataclasses.replace(self, operands=tuple(operands))

    def keeping_parts(self, keeps: Callable[[Access], bool]) -> Problem:
        """The same, but each other part is an array of its own."""

        def changed(accesses: Sequence[Access]) -> tuple[Access, ...]:
            return tuple(x if keeps(x) else dataclasses.replace(x, part=None) for x in accesses)

        return dataclasses.replace(
            self, operands=changed(self.operands), results=changed(self.results)
        )

    def stored_shape(self, x: Access) -> Shape:
        """That of the whole array that an operand or a result lies in."""
        if x.part is None:
            return x.shape if x.entries == 1 else (x.entries, *x.shape)
        axis = self.axes[-1]
        size = cdiv(x.shape[axis] * x.part.count, x.part.step)
        return (*x.shape[:axis], size, *x.shape[axis + 1 :])

    def strides_of(self, x: Access) -> Shape:
        """In that array, with 0 along the dimensions where the part has size 1."""
        whole = strides(self.stored_shape(x) if x.part else x.shape)
        return tuple(stride if size > 1 else 0 for stride, size in zip(whole, x.shape, strict=True))

    def start_of(self, x: Access) -> int:
        """The element of that array at which it starts."""
        if x.part is None:
            return 0
        return x.part.index * math.prod(x.shape[self.axes[-1] :]) // x.part.step

    @functools.cached_property
    def owners(self) -> tuple[int, ...]:
        """For each result, the first one that lies in the same array."""
        return tuple(j - y.part.index if y.part else j for j, y in enumerate(self.results))

    @property
    def batch_axes(self) -> tuple[int, ...]:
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
                for d, size in enumerate(y.shape)
                if size != self.shape[d] and (y.is_row or d not in self.axes)
            )
            for y in self.results
        )

    @functools.cached_property
    def summed_rows(self) -> tuple[int, ...]:
        """Which results are summed rows, such as the gradient of a weight."""
        return tuple(i for i, y in enumerate(self.results) if y.is_row and self.summed[i])

    @functools.cached_property
    def looped(self) -> tuple[int, ...]:
        """The batch axes that all summed rows share, along which a worker adds up."""
        shared = (d for d in self.batch_axes if all(d in self.summed[i] for i in self.summed_rows))
        return tuple(shared) if self.summed_rows else ()

    @property
    def in_place(self) -> dict[int, int]:
        """Maps at most one operand to the result that overwrites it.

        Every kernel has used an element for the last time when it writes the same position.
        """
        pairs = (
            (i, j)
            for i, x in enumerate(self.operands)
            for j, y in enumerate(self.results)
            if x.is_donated and x.is_row and y.is_row and x.dtype == y.dtype
            if x.shape == y.shape == self.shape and not (x.part or y.part)
        )
        return dict(itertools.islice(pairs, 1))

    @property
    def reread_bytes(self) -> int:
        """Of one row, in the operands that more than one sweep reads."""
        reread = (x for x in self.operands if x.node in self.graph.reread)
        return self.length * sum(dtypes.bits(x.dtype) for x in reread) // 8

    @property
    def largest_array(self) -> int:
        """The number of values in the largest operand or result."""
        return max(x.size for x in (*self.operands, *self.results))

    def collapsed(self) -> Problem:
        """The same problem with no dimension of size 1, and with like neighbours merged."""
        arrays = (*self.operands, *self.results)

        def kind(d: int) -> tuple[bool, ...]:
            return d in self.axes, *(x.shape[d] > 1 for x in arrays)

        real = (d for d, size in enumerate(self.shape) if size > 1)
        groups = [list(group) for _, group in itertools.groupby(real, kind)] or [[]]

        def merged(shape: Shape) -> Shape:
            return tuple(math.prod(shape[d] for d in group) for group in groups)

        return Problem(
            self.graph,
            merged(self.shape),
            tuple(i for i, group in enumerate(groups) if group and group[0] in self.axes),
            tuple(dataclasses.replace(x, shape=merged(x.shape)) for x in self.operands),
            tuple(dataclasses.replace(y, shape=merged(y.shape)) for y in self.results),
        )
