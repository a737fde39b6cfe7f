"""Very short rows, transposed: each lane holds a row of its own, and each position is a vector.

No lane is idle, and no sum crosses lanes. Each row gets the bits that it would get alone.
"""

from __future__ import annotations

from collections.abc import Sequence

from pallas_reduce._src.backends.llvm.emitter import prefetch, transposes
from pallas_reduce._src.backends.llvm.emitter.item import Item, View
from pallas_reduce._src.backends.llvm.emitter.vectors import Value, splat
from pallas_reduce._src.backends.llvm.kernel import CpuKernel
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.plan.problem import Access


class _Rows:
    """The code for so many adjacent `rows`. `first` is the first of them."""

    def __init__(self, kernel: CpuKernel, first: Item, rows: int) -> None:
        self.item = first
        self.b = first.b
        self.rows = rows
        self.scalars: dict[Node, Value] = {}
        self.positions = [dict[Node, Value]() for _ in range(first.length)]
        for operand in kernel.problem.operands:
            self._load(operand, first.operands[operand.node])
        for x in first.graph.nodes:
            if x.op == "iota":
                for i, env in enumerate(self.positions):
                    env[x] = splat(i, x.dtype, self.rows)

    def _load(self, x: Access, view: View) -> None:
        b = self.b
        rows, length = x.shape
        width = self.rows if rows > 1 else 1
        offsets = (b.plus(view.start, i * width) for i in range(length))
        stored = [b.read(view.base, offset, view.dtype, width) for offset in offsets]
        if rows > 1:
            prefetch.ahead_of_run(b, view, length * width)
            values = transposes.by_position(b, stored)
        else:
            values = [b.broadcast(value, self.rows) for value in stored]
        if not x.is_row:
            self.scalars[x.node] = values[0]
            return
        for i, env in enumerate(self.positions):
            env[x.node] = values[i % length]

    def _at_each_position(self, x: Node) -> list[Value]:
        item = self.item
        item.evaluate(item.scalars_of([x]), self.scalars, {}, self.rows)
        for env in self.positions:
            env.update(self.scalars)
        return [item.evaluate([x], env, {}, self.rows)[0] for env in self.positions]

    def fold(self, x: Node) -> None:
        """By halves, as a row alone folds the lanes of its one vector."""
        item = self.item
        identity = item.identity(x.param, x.dtype, self.rows)
        terms = self._at_each_position(x.args[0])
        totals = [item.combine(x.param, x.dtype, identity, term) for term in terms]
        totals += [identity] * (item.lanes - len(totals))
        while half := len(totals) // 2:
            pairs = zip(totals[:half], totals[half:], strict=True)
            totals = [item.combine(x.param, x.dtype, *pair) for pair in pairs]
        self.scalars[x] = totals[0]

    def _store(self, view: View, stored: Sequence[Value]) -> None:
        b = self.b
        if not view.non_temporal:
            prefetch.ahead_of_run(b, view, len(stored) * self.rows)
        for i, x in enumerate(stored):
            offset = b.plus(view.start, i * self.rows)
            b.write(x, view.base, offset, view.dtype, non_temporal=view.non_temporal)

    def write(self) -> None:
        item = self.item
        for x, view in zip(*item.outputs(rows=True), strict=True):
            self._store(view, transposes.as_stored(self.b, self._at_each_position(x)))
        for x, view in zip(*item.outputs(rows=False), strict=True):
            self._store(view, item.evaluate([x], self.scalars, {}, self.rows))


def emit(kernel: CpuKernel, first: Item, count: int) -> None:
    rows = _Rows(kernel, first, count)
    for stage in first.graph.stages:
        for x in stage:
            rows.fold(x)
    rows.write()
