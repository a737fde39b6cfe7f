"""The function that runs one chunk of items.

The number of rows, and the strides between them, reach it at run time in a table. So one piece of
machine code serves every batch size.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
from llvmlite import ir

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends.llvm import columns, rows
from pallas_reduce._src.backends.llvm.item import Item, View
from pallas_reduce._src.backends.llvm.vectors import BYTE, INDEX, POINTER, Builder, Value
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
        """The shape of each operand and result. A summed result has one such layer per chunk."""
        axis, results = self.plan.axis, self.problem.results
        if self.per_piece:
            results = tuple((*s[:axis], self.plan.pieces, *s[axis + 1 :]) for s in results)
        return [*self.problem.operands, *results]

    @property
    def results(self) -> list[jax.ShapeDtypeStruct]:
        problem = self.problem
        shapes = self.layers[len(problem.operands) :]
        return [
            jax.ShapeDtypeStruct((self.plan.chunks, *shape), dtypes.widen(y.dtype))
            if summed
            else jax.ShapeDtypeStruct(shape, y.dtype)
            for y, shape, summed in zip(problem.graph.outputs, shapes, problem.summed, strict=True)
        ]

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
        table: dict[Any, int] = {
            "chunks": self.plan.chunks,
            "workers": workers,
            "items": self.plan.items,
        }
        table |= {("size", d): self.problem.shape[d] for d in self.outer}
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
        return repr((problem.graph.fingerprint, sizes, steps, self.outer, cuts, problem.summed))


def _variants(b: Builder, number: Value, size: int, step: int) -> list[tuple[Value, int]]:
    """(condition, extent) for the whole parts of a dimension, and for its ragged last one."""
    whole, rest = divmod(size, step)
    tests = (("<", step, whole), (">=", rest, rest))
    return [
        (b.icmp_signed(test, number, INDEX(whole)), extent)
        for test, extent, exists in tests
        if exists
    ]


def _emit_item(
    kernel: Kernel, b: Builder, number: Value, bases: list[Value], table: dict[Any, Value]
) -> None:
    problem, plan, last = kernel.problem, kernel.plan, len(kernel.problem.shape) - 1
    cuts = {d: step for d, step in ((last, plan.tile), (plan.axis, plan.piece)) if step}
    counts = {d: INDEX(cdiv(problem.shape[d], step)) for d, step in cuts.items()}
    counts |= {d: table["size", d] for d in kernel.outer}
    at = {}
    for i, (d, count) in enumerate(counts.items(), 1):
        at[d], number = (
            (b.urem(number, count), b.udiv(number, count)) if i < len(counts) else (number, None)
        )

    views = []
    types = [x.dtype for x in problem.graph.inputs] + [t.dtype for t in kernel.results]
    summed = [(), *problem.summed]
    for i, (base, shape, dtype) in enumerate(zip(bases, kernel.layers, types, strict=False)):
        result, steps, start = max(i + 1 - len(problem.operands), 0), strides(shape), INDEX(0)
        for d, coordinate in at.items():
            step = 1 if result and kernel.per_piece and d == plan.axis else cuts.get(d)
            start = b.plus(start, coordinate, steps[d] * step if step else table["stride", i, d])
        inner = {d: steps[d] for d in kernel.inner}
        views.append(View(base, start, inner, dtype, bool(summed[result]), shape == problem.shape))

    row_shape = squashed(problem.shape, problem.kept)
    piece = at[plan.axis] if plan.piece else INDEX(0)
    for parts in itertools.product(
        *(_variants(b, at[d], problem.shape[d], s) for d, s in cuts.items())
    ):
        extents = {d: problem.shape[d] for d in kernel.inner}
        extents |= {d: extent for d, (_, extent) in zip(cuts, parts, strict=True)}
        graph = kernel.graph(math.prod(extents[d] for d in problem.axes))
        item = Item(
            b,
            graph,
            operands=dict(zip(graph.inputs, views, strict=False)),
            results=views[len(graph.inputs) :],
            extents=extents,
            row_shape=row_shape,
            first_position=b.plus(0, piece, plan.piece * strides(row_shape)[plan.axis]),
            lanes=plan.lanes,
            writes_scalars=b.icmp_signed("==", INDEX(0) if kernel.per_piece else piece, INDEX(0)),
            scratch=bases[-1] if plan.keeps else None,
        )
        with b.if_then(functools.reduce(b.and_, (test for test, _ in parts), ir.IntType(1)(1))):
            (columns if plan.tile else rows).emit(item)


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
    results = zip(kernel.results, kernel.problem.summed, strict=True)
    for i, (result, summed) in enumerate(results, len(kernel.problem.operands)):
        if summed:
            size = b.mul(table["layer", i], INDEX(result.dtype.itemsize))
            bases[i] = b.at(bases[i], b.mul(chunk, size))
            b.external(
                "llvm.memset.p0.i64", ir.VoidType(), [bases[i], BYTE(0), size, ir.IntType(1)(0)]
            )
    ends = (b.udiv(b.mul(b.add(chunk, INDEX(i)), table["items"]), table["chunks"]) for i in (0, 1))
    with b.loop(*ends) as number:
        _emit_item(kernel, b, number, bases, table)
    b.ret_void()
    return function
