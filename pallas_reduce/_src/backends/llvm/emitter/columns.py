"""A tile of adjacent columns, with lanes along the kept last dimension.

A sweep reads the tile line by line, as it lies in memory. Each column's scalars wait on the stack.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pallas_reduce._src.backends.llvm.emitter.item import Coordinates, Item, View
from pallas_reduce._src.backends.llvm.emitter.vectors import BYTE, Value, index
from pallas_reduce._src.ir import nodes, selection
from pallas_reduce._src.ir.nodes import Node

Use = Callable[[Coordinates, list[Value]], None]


class _Columns:
    def __init__(self, item: Item) -> None:
        self.item = item
        self.slots = dict[Node, View]()

    def _slot(self, x: Node) -> View:
        item = self.item
        memory = item.b.reserve(BYTE, item.extents[item.last] * x.dtype.itemsize)
        return View(
            memory,
            index(0),
            dict.fromkeys(item.extents, 0) | {item.last: 1},
            x.dtype,
            is_private=True,
        )

    def line(self, roots: Sequence[Node], at: Coordinates, use: Use) -> None:
        item = self.item
        known = [x for x in nodes.walk(roots, self.slots) if x in self.slots]

        def visit(at: Coordinates, width: int) -> None:
            env = {x: item.load(self.slots[x], at, width) for x in known}
            use(at, item.evaluate(roots, env, at, width))

        item.along_last(at, visit)

    def storing(self, views: Sequence[View]) -> Use:
        def store(at: Coordinates, values: list[Value]) -> None:
            for view, value in zip(views, values, strict=True):
                self.item.store(view, at, value)

        return store

    def sweep(self, roots: Sequence[Node], use: Use) -> None:
        item = self.item
        slots = {x: self._slot(x) for x in item.scalars_of(roots) if x not in self.slots}
        self.line(list(slots), {}, self.storing(list(slots.values())))
        self.slots |= slots
        with item.nested(list(item.extents)[:-1]) as at:
            self.line(roots, at, use)

    def fold(self, stage: Sequence[Node]) -> None:
        item = self.item
        slots = [self._slot(x) for x in stage]
        identities = [nodes.constant(x.param.identity(x.dtype)[0], x.dtype) for x in stage]
        self.line(identities, {}, self.storing(slots))

        def accumulate(at: Coordinates, terms: list[Value]) -> None:
            for x, slot, term in zip(stage, slots, terms, strict=True):
                before = item.load(slot, at, term.type.count)
                item.store(slot, at, item.combine(x.param, x.dtype, before, term))

        self.sweep([x.args[0] for x in stage], accumulate)
        self.slots.update(zip(stage, slots, strict=True))

    def search(self, x: Node) -> None:
        item = self.item
        search = selection.Search(x, digits=1)
        place, number = map(self._slot, (search.place, search.round))
        zeros = [nodes.constant(0, slot.dtype) for slot in (place, number)]
        self.line(zeros, {}, self.storing([place, number]))
        outside = self.slots | {search.place: place, search.round: number}
        with item.b.loop(0, search.rounds):
            self.slots = dict(outside)
            self.fold(search.folds)
            self.line([search.next_place, search.round + 1], {}, self.storing([place, number]))
        self.slots = outside
        found = self._slot(x)
        self.line([search.result], {}, self.storing([found]))
        self.slots[x] = found


def emit(item: Item) -> None:
    columns = _Columns(item)
    for stage in item.graph.stages:
        if stage[0].op == "cutoff":
            columns.search(stage[0])
        else:
            columns.fold(stage)
    roots, views = item.outputs(rows=True)
    if roots:
        columns.sweep(roots, columns.storing(views))
    roots, views = item.outputs(rows=False)
    with item.b.if_then(item.writes_scalars):
        columns.line(roots, {}, columns.storing(views))
