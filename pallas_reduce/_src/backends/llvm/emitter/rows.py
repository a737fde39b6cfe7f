"""A row whose last dimension is reduced: one vector loop per stage, and one for the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends.llvm.emitter.item import Coordinates, Item, View
from pallas_reduce._src.backends.llvm.emitter.vectors import INDEX, Value, index
from pallas_reduce._src.ir import monoids, nodes
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.plan.problem import strides

# A lane adds this many terms before they join its total, which bounds the rounding error.
_BLOCK = 64
# The bytes of a cache line, and the elements that a lone sweep prefetches ahead.
_LINE = 64
_LEAD = 1024


class _Row:
    def __init__(self, item: Item) -> None:
        self.item = item
        self.b = item.b
        self.scalars: dict[Node, Value] = {}
        in_scratch = dict(zip(item.extents, strides(list(item.extents.values())), strict=True))
        self.slots = {
            x: View(
                self.b.at(item.scratch, 8 * i * item.size),
                index(0),
                in_scratch | {item.last: 1},
                x.dtype,
                is_private=True,
            )
            for i, x in enumerate(item.cached_rows)
        }
        self.waiting: list[Node] = []
        self.sweeps_done = 0

    def sweep(self, roots: Sequence[Node], use: Callable[[Coordinates, list[Value]], None]) -> None:
        item = self.item
        scalars = item.scalars_of(roots, self.waiting)
        item.evaluate(scalars, self.scalars, {}, 1)
        needed = nodes.walk(roots, {*scalars, *self.waiting})
        fresh = [x for x in needed if x in self.slots and x not in self.waiting]

        def visit(at: Coordinates, width: int) -> None:
            env = {x: self.b.broadcast(self.scalars[x], width) for x in scalars}
            env |= {x: item.load(self.slots[x], at, width) for x in self.waiting if x in needed}
            self._prefetch(at, width)
            use(at, item.evaluate(roots, env, at, width))
            for x in fresh:
                item.store(self.slots[x], at, env[x])

        with item.nested(list(item.extents)[:-1]) as at:
            item.along_last(at, visit)
        self.waiting += fresh
        self.sweeps_done += 1

    def _prefetch(self, at: Coordinates, width: int) -> None:
        """The second sweep works from the cache, so it is the time to fetch the next row."""
        item = self.item
        sweeps = len(self.item.graph.sweeps)
        if self.sweeps_done != min(1, sweeps - 1) or len(item.extents) > 1:
            return
        lead = item.size if sweeps > 1 else _LEAD
        ahead = [(view, lead) for view in item.operands.values() if view.is_streamed]
        # Where a later sweep writes the results, there is still time to ask for this row's.
        result_lead = lead if sweeps <= 2 else 0
        ahead += [(view, result_lead) for view in item.results if view.is_streamed]
        for view, distance in ahead:
            size = view.dtype.itemsize
            if dtypes.bits(view.dtype) < 8:
                continue
            first = item.offset(view.start, view.strides, at)
            for line in range(0, width * size, _LINE):
                self.b.prefetch(
                    self.b.at(self.b.at(view.base, first, size), distance * size + line)
                )

    def _variable(self, start: Value) -> Value:
        slot = self.b.reserve(start.type)
        self.b.store(start, slot)
        return slot

    def fold(self, stage: Sequence[Node]) -> None:
        item = self.item
        b = self.b
        starts = {x: item.identity(x.param, x.dtype, item.lanes) for x in stage}
        partials = {x: self._variable(start) for x, start in starts.items()}
        is_long = item.size > 2 * _BLOCK * min(item.lanes, item.extents[item.last])
        blocked = [x for x in stage if is_long and x.param is monoids.SUM and x.dtype.kind == "f"]
        totals = {x: self._variable(starts[x]) for x in blocked}
        steps = self._variable(INDEX(0))

        def add(slot: Value, x: Node, term: Value) -> Value:
            total = item.combine(x.param, x.dtype, b.load(slot, typ=term.type), term)
            b.store(total, slot)
            return total

        def accumulate(_: Coordinates, terms: list[Value]) -> None:
            for x, term in zip(stage, terms, strict=True):
                add(partials[x], x, item.padded(x.param, term, x.dtype, item.lanes))
            if blocked:
                count = b.add(b.load(steps, typ=INDEX), INDEX(1))
                b.store(count, steps)
                is_full = b.icmp_unsigned("==", b.urem(count, INDEX(_BLOCK)), INDEX(0))
                with b.if_then(is_full, likely=False):
                    for x in blocked:
                        add(totals[x], x, b.load(partials[x], typ=starts[x].type))
                        b.store(starts[x], partials[x])

        self.sweep([x.args[0] for x in stage], accumulate)
        for x in stage:
            lanes = b.load(partials[x], typ=starts[x].type)
            lanes = add(totals[x], x, lanes) if x in blocked else lanes
            self.scalars[x] = item.across_lanes(x.param, lanes, x.dtype)


def emit(item: Item) -> None:
    row = _Row(item)
    for stage in item.graph.stages:
        row.fold(stage)

    def store(views: Sequence[View], at: Coordinates, values: list[Value]) -> None:
        for view, value in zip(views, values, strict=True):
            item.store(view, at, value)

    roots, views = item.outputs(rows=True)
    if roots:
        row.sweep(roots, lambda at, values: store(views, at, values))
    scalars, scalar_views = item.outputs(rows=False)
    with item.b.if_then(item.writes_scalars):
        store(scalar_views, {}, item.evaluate(scalars, row.scalars, {}, 1))
