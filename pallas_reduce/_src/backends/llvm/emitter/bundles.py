"""Short rows, several at a time, with one row's scalars in each lane.

Alone, a short row spends most of its time on the sum across its lanes, and on its scalars'
divisions and logarithms. A bundle sweeps its rows one after another, and then does those steps for
all of them in one vector. Each row gets the bits that it would get alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
from llvmlite import ir

from pallas_reduce._src.backends.llvm.emitter.item import Item
from pallas_reduce._src.backends.llvm.emitter.rows import Row
from pallas_reduce._src.backends.llvm.emitter.vectors import BYTE, Builder, Value, element_type
from pallas_reduce._src.backends.llvm.kernel import CpuKernel
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.ir.nodes import Node

# Opens a loop over the bundle's rows. Its argument says whether the rows' results are written.
EachRow = Callable[[bool], AbstractContextManager[Item]]


class _Shelf:
    """`width` values for each row of a bundle, on the stack. Rows that do not exist have zeros."""

    def __init__(self, b: Builder, dtype: np.dtype, rows: int, width: int = 1) -> None:
        self.b = b
        self.is_bool = dtype == dtypes.BOOL
        self.element = BYTE if self.is_bool else element_type(dtype)
        self.row_bytes = width * dtype.itemsize
        self.width = width
        self.memory = b.zeroed(rows * self.row_bytes)

    def _address(self, row: Value | int) -> Value:
        return self.b.at(self.memory, self.b.plus(0, row, self.row_bytes))

    def put(self, row: Value | int, x: Value) -> None:
        stored = self.b.zext(x, ir.VectorType(BYTE, x.type.count)) if self.is_bool else x
        self.b.store(stored, self._address(row), align=1)

    def take(self, row: Value | int, rows: int = 1) -> Value:
        count = rows * self.width
        x = self.b.load(self._address(row), typ=ir.VectorType(self.element, count), align=1)
        return self.b.trunc(x, ir.VectorType(ir.IntType(1), count)) if self.is_bool else x


class Bundle:
    """The code for one bundle. `first` is its first row."""

    def __init__(self, kernel: CpuKernel, first: Item, each_row: EachRow) -> None:
        self.b = first.b
        self.kernel = kernel
        self.first = first
        self.each_row = each_row
        self.row = Row(first.b)
        self.scalars: dict[Node, Value] = {}  # With a lane for each row.

    def _load_scalars(self) -> None:
        inputs = [x for x in self.first.graph.inputs if not x.is_row]
        if not inputs:
            return
        shelves = {x: _Shelf(self.b, x.dtype, self.kernel.bundle) for x in inputs}
        with self.each_row(False) as item:
            for x, value in zip(inputs, item.evaluate(inputs, {}, {}, 1), strict=True):
                shelves[x].put(item.place, value)
        self.scalars |= {x: shelf.take(0, self.kernel.bundle) for x, shelf in shelves.items()}

    def _shelve(self, scalars: Sequence[Node]) -> dict[Node, _Shelf]:
        """Computes them for all rows."""
        rows = self.kernel.bundle
        shelves = {x: _Shelf(self.b, x.dtype, rows) for x in scalars}
        for x, value in zip(
            scalars, self.first.evaluate(scalars, self.scalars, {}, rows), strict=True
        ):
            shelves[x].put(0, value)
        return shelves

    def _enter(self, item: Item, shelves: dict[Node, _Shelf]) -> None:
        self.row.item = item
        self.row.scalars = {x: shelf.take(item.place) for x, shelf in shelves.items()}

    def _across_lanes(self, fold: Node, shelf: _Shelf) -> Value:
        """Each step halves the lanes of every row, and packs two vectors into one."""
        b = self.b
        rows = self.kernel.bundle
        each = shelf.width
        together = min(self.kernel.host.vector_bytes // shelf.row_bytes, rows)
        vectors = [shelf.take(row, together) for row in range(0, rows, together)]
        while len(vectors) > 1 or each > 1:
            pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
            lanes = range(sum(x.type.count for x in pairs[0]))
            if each == 1:
                vectors = [b.shuffle(x, lanes, y) for x, y in pairs]
                continue
            halves = [[i for i in lanes if i % each // (each // 2) == half] for half in (0, 1)]
            split = ([b.shuffle(pair[0], half, pair[-1]) for half in halves] for pair in pairs)
            vectors = [self.first.combine(fold.param, fold.dtype, *both) for both in split]
            each //= 2
        return vectors[0]

    def _fold(self, stage: Sequence[Node]) -> None:
        kernel = self.kernel
        self.row.item = self.first
        shelves = self._shelve(self.row.scalars_for(stage))
        totals = {}
        with self.each_row(False) as item:
            self._enter(item, shelves)
            for x, lanes in self.row.fold(stage).items():
                register = kernel.host.vector_bytes // x.dtype.itemsize
                lanes = item.across_lanes(x.param, lanes, x.dtype, register)
                totals[x] = _Shelf(self.b, x.dtype, kernel.bundle, lanes.type.count)
                totals[x].put(item.place, lanes)
        self.scalars |= {x: self._across_lanes(x, shelf) for x, shelf in totals.items()}

    def emit(self) -> None:
        first = self.first
        self._load_scalars()
        for stage in first.graph.stages:
            self._fold(stage)
        rows, scalars = (first.outputs(rows=are_rows)[0] for are_rows in (True, False))
        shelves = self._shelve(first.scalars_of([*rows, *scalars], self.row.waiting))
        with self.each_row(True) as item:
            self._enter(item, shelves)
            self.row.write()
