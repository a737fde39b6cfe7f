"""A row whose last dimension is reduced: one vector loop per stage, and one for the results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends.llvm.emitter import search
from pallas_reduce._src.backends.llvm.emitter.item import Coordinates, Item, View
from pallas_reduce._src.backends.llvm.emitter.totals import Totals
from pallas_reduce._src.backends.llvm.emitter.vectors import INDEX, Builder, Value, index
from pallas_reduce._src.backends.llvm.kernel import always_computed
from pallas_reduce._src.ir import monoids, nodes
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.plan.problem import strides

# The bytes of a cache line, and the elements that a lone sweep prefetches ahead.
_LINE = 64
_LEAD = 1024


class Row:
    """The code for a row, one step at a time: each stage, and then the results.

    Between steps, the row's `scalars` are all that is in registers.
    """

    item: Item

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.scalars: dict[Node, Value] = {}
        self.waiting: list[Node] = []
        self.sweeps_done = 0

    @property
    def slots(self) -> dict[Node, View]:
        item = self.item
        distances = dict(zip(item.extents, strides(list(item.extents.values())), strict=True))
        starts = (2 * item.list_bytes + 8 * i * item.size for i in range(len(item.cached_rows)))
        bases = (self.b.at(item.scratch, start) for start in starts)
        return {
            x: View(base, index(0), distances | {item.last: 1}, x.dtype, is_private=True)
            for x, base in zip(item.cached_rows, bases, strict=True)
        }

    def sweep(self, roots: Sequence[Node], use: Callable[[Coordinates, list[Value]], None]) -> None:
        item = self.item
        scalars = item.scalars_of(roots, self.waiting)
        item.evaluate(scalars, self.scalars, {}, 1)
        slots = self.slots
        known = {*scalars, *self.waiting}
        needed = nodes.walk(roots, known)
        fresh = [x for x in always_computed(roots, known) if x in slots and x not in known]
        groups = [x for x in needed if x.op == "group" and x not in known]
        # One visit takes as many vectors as the largest group fills.
        count = max((x.param.size // item.lanes for x in groups), default=1) or 1

        def environment(at: Coordinates, width: int) -> dict[Node, Value]:
            env = {x: self.b.broadcast(self.scalars[x], width) for x in scalars}
            env |= {x: item.load(slots[x], at, width) for x in self.waiting if x in needed}
            self._prefetch(at, width)
            return env

        def visit(first: Coordinates, width: int) -> None:
            later = (self.b.add(first[item.last], INDEX(i * width)) for i in range(1, count))
            places = [first, *(first | {item.last: j} for j in later)]
            envs = [environment(at, width) for at in places]
            for x in groups:
                self._fold_groups(x, places, envs, width)
            for at, env in zip(places, envs, strict=True):
                use(at, item.evaluate(roots, env, at, width))
                for x in fresh:
                    item.store(slots[x], at, env[x])

        with item.nested(list(item.extents)[:-1]) as at:
            item.along_last(at, visit, count)
        self.waiting += fresh
        self.sweeps_done += 1

    def _fold_groups(
        self, x: Node, places: Sequence[Coordinates], envs: Sequence[dict[Node, Value]], width: int
    ) -> None:
        """Adds a fold of groups to the environments of some adjacent vectors."""
        item = self.item
        b = self.b
        combine = functools.partial(b.operate, x.param.combine, x.dtype)
        size = x.param.size
        count = max(size // width, 1)
        order = item.order(width)
        for first in range(0, len(places), count):
            own = list(zip(envs, places, strict=True))[first : first + count]
            total = functools.reduce(
                combine, (item.evaluate(x.args, *each, width)[0] for each in own)
            )
            if size >= width:
                monoid = monoids.SUM if x.param.combine == "add" else monoids.MAX
                total = b.broadcast(item.across_lanes(monoid, total, x.dtype), width)
            else:
                for bit in range(size.bit_length() - 1):
                    partners = [order.index(element ^ (1 << bit)) for element in order]
                    total = combine(total, b.shuffle(total, partners))
            for env, _ in own:
                env[x] = total

    def _prefetch(self, at: Coordinates, width: int) -> None:
        """The second sweep works from the cache, so it is the time to fetch the next row."""
        item = self.item
        sweeps = len(self.item.graph.sweeps)
        if self.sweeps_done != min(1, sweeps - 1) or len(item.extents) > 1:
            return
        lead = item.size * item.bundle if sweeps > 1 else _LEAD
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
                    self.b.at(
                        self.b.at(view.base, first, size), distance * view.part.count * size + line
                    )
                )

    def _fold(self, stage: Sequence[Node]) -> None:
        if stage[0].op == "cutoff":
            self.scalars[stage[0]] = search.emit(self.item, stage[0], self.scalars, self.sweep)
            return
        totals = Totals(self.item, stage)
        self.sweep([x.args[0] for x in stage], lambda _, terms: totals.add(terms))
        self.scalars |= totals.finish()

    def _write(self) -> None:
        item = self.item

        def store(views: Sequence[View], at: Coordinates, values: list[Value]) -> None:
            for view, value in zip(views, values, strict=True):
                item.store(view, at, value)

        roots, views = item.outputs(rows=True)
        if roots:
            self.sweep(roots, lambda at, values: store(views, at, values))
        scalars, scalar_views = item.outputs(rows=False)
        with item.b.if_then(item.writes_scalars):
            store(scalar_views, {}, item.evaluate(scalars, self.scalars, {}, 1))

    def run(self, item: Item, step: int) -> None:
        self.item = item
        stages = item.graph.stages
        if step == len(stages):
            self._write()
            return
        self._fold(stages[step])
        for following in item.graph.sweeps[step + 1 : step + 2]:
            item.evaluate(item.scalars_of(following.values, self.waiting), self.scalars, {}, 1)


def emit(item: Item) -> None:
    row = Row(item.b)
    for step in range(len(item.graph.stages) + 1):
        row.run(item, step)
