"""Sums of products, for a tile of rows at once: some rows of a matrix by some vectors.

Each row of the tile gets the same code, and LLVM shares the loads and the decoding among them. So
a row's bits do not depend on the tile.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from llvmlite import ir

from pallas_reduce._src.backends.llvm.emitter.item import Coordinates, Item, View
from pallas_reduce._src.backends.llvm.emitter.nibbles import NibbleItem
from pallas_reduce._src.backends.llvm.emitter.totals import Blocks, spans_blocks
from pallas_reduce._src.backends.llvm.emitter.vectors import (
    INDEX,
    Builder,
    Value,
    element_type,
    index,
    splat,
)
from pallas_reduce._src.backends.llvm.kernel import CpuKernel
from pallas_reduce._src.backends.llvm.schedules import (
    Tiles,
)
from pallas_reduce._src.ir import dtypes, monoids
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.plan import dots
from pallas_reduce._src.plan.dots import Factors
from pallas_reduce._src.plan.problem import Access, Shape, strides

# The lanes of one running sum. A tile has many sums, so each takes one register, or two of NEON's.
_FEWEST_SUM_LANES = 8
# A lane adds this many terms before they join its total, which bounds the rounding error.
_BLOCK = 128
# How far ahead the matrix is prefetched, at least.
_LEAD_BYTES = 1024
_SCALE_LEAD_BYTES = 256
_MOST_WIDENED_SCALES = 1024  # They wait on the stack.
_LINE = 64
_FLAG = ir.IntType(1)


class TileEmitter:
    """The code for one chunk's tiles."""

    def __init__(self, kernel: CpuKernel, tile: Tiles, b: Builder) -> None:
        self.kernel = kernel
        self.tile = tile
        self.b = b
        self.lanes = min(max(kernel.host.vector_bytes // 4, _FEWEST_SUM_LANES), kernel.lanes)
        problem = kernel.problem
        self.folds = {x: dots.factors_of(problem, x, kernel.lanes) for x in problem.graph.dots}
        self.matrix = dots.matrix_of(problem).node
        self.is_cold = b.variable(_FLAG(True))
        # For each widened vector in scratch memory, where in its array it came from.
        self.sources = [b.variable(INDEX(-1)) for _ in range(kernel.widened_count)]

    def _widened(self, item: Item, x: Node, slot: int) -> View:
        """A vector that many rows read is widened, and put in the lanes' order, only once."""
        b = self.b
        source = item.operands[x]
        distances = dict(zip(item.extents, strides(list(item.extents.values())), strict=True))
        base = b.at(item.scratch, slot * self.kernel.widened_bytes)
        view = View(base, index(0), distances, x.dtype, is_private=True)
        with b.if_then(b.icmp_signed("!=", b.load(self.sources[slot], typ=INDEX), source.start)):
            b.store(source.start, self.sources[slot])
            with item.nested(list(item.extents)[:-1]) as at:
                item.along_last(at, lambda at, n: item.store(view, at, item.load(source, at, n)))
        return view

    def _widened_scales(self, item: Item, x: Node) -> View:
        """A row's scales are widened side by side, which costs less than one by one."""
        b = self.b
        source = item.operands[x]
        groups, _ = item.extents.values()
        base = b.reserve(element_type(x.dtype), groups)
        whole, tail = divmod(groups, self.lanes)

        def widen(at: Value, width: int) -> None:
            scales = b.read(source.base, b.add(source.start, at), source.dtype, width)
            b.write(scales, base, at, x.dtype)

        if whole:
            with b.loop(0, whole * self.lanes, self.lanes) as at:
                widen(at, self.lanes)
        if tail:
            widen(index(whole * self.lanes), tail)
        return View(base, index(0), source.strides, x.dtype, is_private=True)

    def _is_scales(self, x: Access, item: Item) -> bool:
        """Whether it has a value for each group, in a narrower dtype than its registers'."""
        is_narrow = 8 <= dtypes.bits(x.dtype) < dtypes.bits(x.node.dtype)
        distances = [item.operands[x.node].strides[d] for d in item.extents]
        is_short = next(iter(item.extents.values())) <= _MOST_WIDENED_SCALES
        return x.is_row and is_narrow and distances == [1, 0] and is_short

    def _with_widened(self, items: Sequence[Item]) -> list[Item]:
        """Rows of the tile that read the same values share them."""
        kernel = self.kernel
        scales = [x for x in kernel.problem.operands if self._is_scales(x, items[0])]
        slots = itertools.count()
        views: dict[tuple[Node, tuple[int, ...]], View] = {}
        changed = []
        for item, row in zip(items, self.tile.offsets, strict=True):
            operands = dict(item.operands)
            for x in (*kernel.widened, *scales):
                key = x.node, tuple(i if n > 1 else 0 for i, n in zip(row, x.shape, strict=True))
                if key not in views and x in scales:
                    views[key] = self._widened_scales(item, x.node)
                elif key not in views:
                    views[key] = self._widened(item, x.node, next(slots))
                operands[x.node] = views[key]
            changed.append(dataclasses.replace(item, operands=operands))
        return changed

    def _pieces(self, x: Value, factor: Node) -> list[Value]:
        """A vector in pieces of a sum's width, with zeros after its end."""
        width = x.type.count
        starts = range(0, width, self.lanes)
        zeros = splat(0, factor.dtype, width)
        return [
            self.b.shuffle(x, [min(at + i, width) for i in range(self.lanes)], zeros)
            for at in starts
        ]

    def _added(
        self,
        total: Value,
        item: Item,
        factors: Factors,
        scalars: dict[Node, Value],
        at: Coordinates,
        width: int,
    ) -> Value:
        b = self.b
        dtype = factors.left.dtype
        roots = [factors.left, factors.right]
        env = {x: b.broadcast(scalars[x], width) for x in item.scalars_of(roots)}
        left, right = map(self._pieces, item.evaluate(roots, env, at, width), roots)
        first, *rest = (
            b.operate("mul", dtype, *pair, fuses=True) for pair in zip(left, right, strict=True)
        )
        partial = functools.reduce(functools.partial(b.operate, "add", dtype), rest, first)
        if factors.scale is not None:
            (scale,) = item.evaluate([factors.scale], dict(scalars), at, 1)
            # Past the row's end, an infinite scale would make NaN of the zeros.
            scale = self._pieces(b.broadcast(scale, min(width, self.lanes)), factors.scale)[0]
            partial = b.operate("mul", dtype, partial, scale, fuses=True)
        return b.operate("add", dtype, total, partial)

    def _address(self, view: View, offset: Value) -> Value:
        b = self.b
        return b.at(view.base, b.udiv(b.mul(offset, INDEX(dtypes.bits(view.dtype))), INDEX(8)))

    def _rebased(self, item: Item) -> Item:
        """A row starts at a whole byte, which LLVM cannot know of 4-bit values."""
        view = item.operands[self.matrix]
        moved = dataclasses.replace(view, base=self._address(view, view.start), start=index(0))
        return dataclasses.replace(item, operands=item.operands | {self.matrix: moved})

    def _prefetch_starts(self, first: Item) -> None:
        """A chunk's first bytes have nothing before them to ask for them. Nor have the scales."""
        b = self.b
        with b.if_then(b.load(self.is_cold, typ=_FLAG)), b.loop(0, _LEAD_BYTES, _LINE) as at:
            b.store(_FLAG(False), self.is_cold)
            b.prefetch(b.at(first.operands[self.matrix].base, at))
        for x in self.kernel.problem.operands:
            if x.is_row and x.node != self.matrix and self._matrix_rows(x.shape) > 1:
                view = first.operands[x.node]
                b.prefetch(b.at(self._address(view, view.start), _SCALE_LEAD_BYTES))

    def _matrix_rows(self, shape: Shape) -> int:
        return math.prod(shape[d] for d in dots.matrix_dims(self.kernel.problem))

    def _prefetch(self, first: Item, at: Coordinates, width: int) -> None:
        """The tile's rows of the matrix are adjacent, so it asks for them as one stream."""
        view = first.operands[self.matrix]
        rows = self._matrix_rows(self.tile.shape)
        row_bytes = first.size * dtypes.bits(view.dtype) // 8
        offset = first.offset(view.start, view.strides, at)
        start = self._address(view, self.b.mul(offset, INDEX(rows)))
        lead = _LEAD_BYTES + (rows - 1) * row_bytes
        for line in range(0, max(rows * width * dtypes.bits(view.dtype) // 8, 1), _LINE):
            self.b.prefetch(self.b.at(start, lead + line))

    def _sums(self, items: Sequence[Item], scalars: Sequence[dict[Node, Value]]) -> None:
        """Adds each fold's result to each row's scalars."""
        b = self.b
        first = items[0]
        zeros = {
            (i, x): splat(0, x.dtype, self.lanes) for i in range(len(items)) for x in self.folds
        }
        partials = {key: b.variable(zero) for key, zero in zeros.items()}
        is_long = spans_blocks(first, _BLOCK)
        totals = {key: b.variable(zero) for key, zero in zeros.items() if is_long}
        blocks = Blocks(b, _BLOCK)

        def joined(key: tuple[int, Node]) -> Value:
            slots = (slots[key] for slots in (partials, totals) if key in slots)
            return functools.reduce(b.fadd, (b.load(slot, typ=zeros[key].type) for slot in slots))

        def visit(at: Coordinates, width: int) -> None:
            self._prefetch(first, at, width)
            for (i, x), slot in partials.items():
                factors = self.folds[x]
                assert factors
                before = b.load(slot, typ=zeros[i, x].type)
                b.store(self._added(before, items[i], factors, scalars[i], at, width), slot)
            if not is_long:
                return
            with blocks.if_full():
                for key, slot in totals.items():
                    b.store(joined(key), slot)
                    b.store(zeros[key], partials[key])

        with first.nested(list(first.extents)[:-1]) as at:
            first.along_last(at, visit)
        for i, x in partials:
            scalars[i][x] = first.across_lanes(monoids.SUM, joined((i, x)), x.dtype)

    def emit(self, items: Sequence[Item]) -> None:
        """`items` are the tile's rows, in the order of `Tiles.offsets`."""
        if self.kernel.takes_nibbles:
            items = [NibbleItem(**vars(item)) for item in items]
        items = list(map(self._rebased, items))
        self._prefetch_starts(items[0])
        items = self._with_widened(items)
        scalars: list[dict[Node, Value]] = [{} for _ in items]
        for item, env in zip(items, scalars, strict=True):
            item.evaluate(item.scalars_of([x.args[0] for x in self.folds]), env, {}, 1)
        self._sums(items, scalars)
        for item, env in zip(items, scalars, strict=True):
            roots, views = item.outputs(rows=False)
            for view, value in zip(views, item.evaluate(roots, env, {}, 1), strict=True):
                item.store(view, {}, value)
