"""The function that runs one chunk of items.

The number of rows, and the strides between them, reach it at run time in a table. So one piece of
machine code serves every batch size.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends.llvm import columns, rows
from pallas_reduce._src.backends.llvm.item import Coordinates, Item, View
from pallas_reduce._src.backends.llvm.vectors import INDEX, POINTER, Builder, Value
from pallas_reduce._src.plan.cpu import CpuPlan
from pallas_reduce._src.plan.problem import Problem, Shape, cdiv, squashed, strides
from pallas_reduce._src.program import machine
from pallas_reduce._src.program.graph import Graph, with_elementary_folds


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Its buffers are the table, the operands, the results and the scratch memory.

    With `per_piece`, scalar results have one value for each piece, along the plan's axis.
    """

    problem: Problem
    plan: CpuPlan
    per_piece: bool = False

    @functools.cached_property
    def layers(self) -> list[Shape]:
        """The shape of each operand and result. A summed result has several such layers."""
        axis, results = self.plan.axis, self.problem.results
        if self.per_piece:
            results = tuple((*s[:axis], self.plan.pieces, *s[axis + 1 :]) for s in results)
        return [*self.problem.operands, *results]

    @functools.cached_property
    def compensated(self) -> list[bool]:
        """For each result, whether each layer is followed by a layer of its rounding errors."""
        outputs = zip(self.problem.graph.outputs, self.problem.summed, strict=True)
        return [
            dtypes.is_float(y.dtype) and self.plan.boxes.is_too_long(summed, self.plan.lanes)
            for y, summed in outputs
        ]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        problem, types = self.problem, []
        for j, shape in enumerate(self.layers[len(problem.operands) :]):
            dtype = problem.graph.outputs[j].dtype
            if problem.summed[j]:
                layers = self.plan.boxes.layers(shape) * (2 if self.compensated[j] else 1)
                shape, dtype = (layers, *shape), dtypes.widen(dtype)
            types.append(jax.ShapeDtypeStruct(shape, dtype))
        return types

    @property
    def cuts(self) -> dict[int, int]:
        """The dimensions that are cut into tiles or pieces, and the extent of those."""
        extents = (len(self.problem.shape) - 1, self.plan.tile), (self.plan.axis, self.plan.piece)
        return {d: extent for d, extent in extents if extent}

    @property
    def counted(self) -> list[int]:
        """The dimensions along which items are counted, fastest first."""
        return [*self.cuts, *self.outer]

    @property
    def inner(self) -> list[int]:
        """The dimensions within an item. Their sizes and strides are part of the code."""
        return sorted({*self.problem.axes, len(self.problem.shape) - 1})

    @property
    def outer(self) -> list[int]:
        """The others, fastest first. Those that share the largest operand find it in the cache."""
        largest = max(self.layers, key=math.prod)
        dims = (d for d in self.problem.kept if d not in self.inner)
        return sorted(dims, key=lambda d: (largest[d] > 1, -d))

    def graph(self, length: int) -> Graph:
        return machine.for_registers(with_elementary_folds(self.problem.graph, length))

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """For one thread, in whole cache lines."""
        problem, plan = self.problem, self.plan
        length = problem.length // problem.shape[plan.axis] * plan.piece or problem.length
        kept = (
            0 if plan.tile or not plan.keeps else len(rows.kept_between_sweeps(self.graph(length)))
        )
        return cdiv(8 * kept * length, 64) * 64

    def table(self, workers: int) -> dict[Any, int]:
        """The handler reads the first two entries."""
        table: dict[Any, int] = {"chunks": self.plan.chunks, "workers": workers}
        table |= {("count", d): self.plan.boxes.counts[d] for d in self.counted}
        table |= {("runs", d): self.plan.boxes.runs[d] for d in self.counted}
        for i, shape in enumerate(self.layers):
            table |= {("stride", i, d): strides(shape)[d] for d in self.outer}
            table["layer", i] = math.prod(shape)
        return table

    @property
    def key(self) -> Any:
        """Equal for kernels with the same code."""
        problem, plan = self.problem, self.plan
        sizes = [(d, d in problem.axes, problem.shape[d]) for d in self.inner]
        steps = [[strides(shape)[d] for d in self.inner] for shape in self.layers]
        streamed = [shape == problem.shape for shape in self.layers]
        cuts = streamed, plan.keeps, plan.lanes, plan.tile, plan.axis, plan.piece, self.per_piece
        program = problem.graph.fingerprint, problem.graph.strictness
        sums = problem.summed, self.compensated
        return repr((program, sizes, steps, self.outer, cuts, sums))


def _variants(b: Builder, number: Value, size: int, step: int) -> list[tuple[Value, int]]:
    """(condition, extent) for the whole parts of a dimension, and for its ragged last one."""
    whole, rest = divmod(size, step)
    tests = (("<", step, whole), (">=", rest, rest))
    return [
        (b.icmp_signed(test, number, INDEX(whole)), extent)
        for test, extent, exists in tests
        if exists
    ]


def _unravel(b: Builder, number: Value, sizes: Coordinates) -> Coordinates:
    """The first of `sizes` counts fastest."""
    digits = {}
    for d in list(sizes)[:-1]:
        digits[d] = b.urem(number, sizes[d])
        number = b.udiv(number, sizes[d])
    return digits | {d: number for d in list(sizes)[-1:]}


def _all(b: Builder, tests: Iterable[Value]) -> Value:
    return functools.reduce(b.and_, tests, ir.IntType(1)(1))


class _Chunk:
    """The code for one box of items. `bases` are the buffers after the table."""

    def __init__(
        self, kernel: Kernel, b: Builder, table: dict[Any, Value], bases: list[Value], number: Value
    ) -> None:
        self.kernel, self.b, self.table, self.bases = kernel, b, table, bases
        self.run = _unravel(b, number, {d: table["runs", d] for d in kernel.counted})
        self.first = {d: self._start_of(d, run) for d, run in self.run.items()}
        self.sides = {
            d: b.sub(self._start_of(d, b.add(run, INDEX(1))), self.first[d])
            for d, run in self.run.items()
        }

    def _start_of(self, d: int, run: Value) -> Value:
        return self.b.udiv(self.b.mul(run, self.table["count", d]), self.table["runs", d])

    def _view(self, i: int, dtype: np.dtype, at: Coordinates) -> View:
        """Buffer `i`, from the item's first element on."""
        kernel, b, shape = self.kernel, self.b, self.kernel.layers[i]
        steps, start = strides(shape), INDEX(0)
        has_pieces = kernel.per_piece and i >= len(kernel.problem.operands)
        for d, coordinate in at.items():
            if d in kernel.cuts:
                extent = 1 if has_pieces and d == kernel.plan.axis else kernel.cuts[d]
                start = b.plus(start, coordinate, steps[d] * extent)
            else:
                start = b.plus(start, coordinate, self.table["stride", i, d])
        inner = {d: steps[d] for d in kernel.inner}
        return View(self.bases[i], start, inner, dtype, is_streamed=shape == kernel.problem.shape)

    def _layered_dimensions(self, j: int) -> list[int]:
        shape = self.kernel.problem.results[j]
        return [d for d in self.kernel.counted if shape[d] == 1]

    def _result_view(self, j: int, at: Coordinates) -> View:
        kernel, b, i = self.kernel, self.b, len(self.kernel.problem.operands) + j
        view = self._view(i, kernel.results[j].dtype, at)
        if not kernel.problem.summed[j]:
            return view
        layer = INDEX(0)
        for d in self._layered_dimensions(j):
            layer = b.plus(self.run[d], layer, self.table["runs", d])
        size = b.mul(self.table["layer", i], INDEX(view.dtype.itemsize))
        is_compensated = kernel.compensated[j]
        base = b.at(view.base, b.mul(b.mul(layer, size), INDEX(2 if is_compensated else 1)))
        errors = b.at(base, size) if is_compensated else None
        return dataclasses.replace(view, base=base, is_summed=True, errors=errors)

    def _item(self, at: Coordinates, extents: dict[int, int]) -> Item:
        kernel, problem, plan, b = self.kernel, self.kernel.problem, self.kernel.plan, self.b
        graph = kernel.graph(math.prod(extents[d] for d in problem.axes))
        views = [self._view(i, x.dtype, at) for i, x in enumerate(problem.graph.inputs)]
        row_shape = squashed(problem.shape, problem.kept)
        piece = at[plan.axis] if plan.piece else INDEX(0)
        return Item(
            b,
            graph,
            operands=dict(zip(graph.inputs, views, strict=True)),
            results=[self._result_view(j, at) for j in range(len(graph.outputs))],
            extents=extents,
            row_shape=row_shape,
            first_position=b.plus(0, piece, plan.piece * strides(row_shape)[plan.axis]),
            lanes=plan.lanes,
            writes_scalars=b.icmp_signed("==", INDEX(0) if kernel.per_piece else piece, INDEX(0)),
            scratch=self.bases[-1] if plan.keeps else None,
        )

    def _emit_item(self, item: Item, within: Coordinates) -> None:
        b = self.b
        for j, view in enumerate(item.results):
            if view.is_summed:  # The first item to reach a part of a layer clears it.
                dims = self._layered_dimensions(j)
                with b.if_then(_all(b, (b.icmp_signed("==", within[d], INDEX(0)) for d in dims))):
                    item.clear(view)
        (columns if self.kernel.plan.tile else rows).emit(item)

    def emit(self) -> None:
        kernel, b, shape = self.kernel, self.b, self.kernel.problem.shape
        with b.loop(0, functools.reduce(b.mul, self.sides.values(), INDEX(1))) as number:
            within = _unravel(b, number, self.sides)
            at = {d: b.add(self.first[d], within[d]) for d in within}
            variants = (_variants(b, at[d], shape[d], step) for d, step in kernel.cuts.items())
            for parts in itertools.product(*variants):
                extents = {d: shape[d] for d in kernel.inner}
                extents |= {d: extent for d, (_, extent) in zip(kernel.cuts, parts, strict=True)}
                with b.if_then(_all(b, (test for test, _ in parts))):
                    self._emit_item(self._item(at, extents), within)


def define_chunk(module: Any, kernel: Kernel) -> Any:
    """Defines `chunk(buffers, chunk, worker)`."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER, INDEX, INDEX]), "chunk")
    function.linkage = "internal"
    function.attributes.add("noinline")
    b, (buffers, chunk, worker) = Builder(function), function.args
    entries, *bases = (
        b.load(b.at(buffers, i, 8), typ=POINTER) for i in range(len(kernel.layers) + 2)
    )
    table = {
        key: b.load(b.at(entries, i, 8), typ=INDEX, align=4)
        for i, key in enumerate(kernel.table(0))
    }
    bases[-1] = b.at(bases[-1], b.mul(worker, INDEX(kernel.scratch_bytes)))
    _Chunk(kernel, b, table, bases, chunk).emit()
    b.ret_void()
    return function
