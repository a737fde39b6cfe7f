"""The running totals of a stage's folds, in vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from pallas_reduce._src.backends.llvm.emitter.item import Item
from pallas_reduce._src.backends.llvm.emitter.vectors import INDEX, Builder, Value
from pallas_reduce._src.ir import monoids
from pallas_reduce._src.ir.nodes import Node

# A lane adds this many terms before they join its total, which bounds the rounding error.
_BLOCK = 64


def spans_blocks(item: Item, size: int) -> bool:
    """Whether a sweep of the item takes more than two blocks of `size` steps."""
    return item.size > 2 * size * min(item.lanes, item.extents[item.last])


class Blocks:
    """Cuts a loop into blocks of `size` steps. After each, a running result starts anew."""

    def __init__(self, b: Builder, size: int) -> None:
        self.b = b
        self.size = size
        self.steps = b.variable(INDEX(0))

    @contextlib.contextmanager
    def if_full(self) -> Iterator[None]:
        """Counts one step. The code written inside runs if that step ends a block."""
        b = self.b
        count = b.add(b.load(self.steps, typ=INDEX), INDEX(1))
        b.store(count, self.steps)
        is_full = b.icmp_unsigned("==", b.urem(count, INDEX(self.size)), INDEX(0))
        with b.if_then(is_full, likely=False):
            yield


class Totals:
    def __init__(self, item: Item, stage: Sequence[Node]) -> None:
        self.item = item
        self.stage = stage
        b = item.b
        self.starts = {x: item.identity(x.param, x.dtype, item.lanes) for x in stage}
        self.partials = {x: b.variable(start) for x, start in self.starts.items()}
        is_long = spans_blocks(item, _BLOCK)
        blocked = [x for x in stage if is_long and x.param is monoids.SUM and x.dtype.kind == "f"]
        self.totals = {x: b.variable(self.starts[x]) for x in blocked}
        self.blocks = Blocks(b, _BLOCK)

    def _add(self, slot: Value, x: Node, term: Value) -> Value:
        b = self.item.b
        total = self.item.combine(x.param, x.dtype, b.load(slot, typ=term.type), term)
        b.store(total, slot)
        return total

    def add(self, terms: Sequence[Value]) -> None:
        """One vector for each fold."""
        item = self.item
        b = item.b
        for x, term in zip(self.stage, terms, strict=True):
            self._add(self.partials[x], x, item.padded(x.param, term, x.dtype, item.lanes))
        if not self.totals:
            return
        with self.blocks.if_full():
            for x, slot in self.totals.items():
                self._add(slot, x, b.load(self.partials[x], typ=self.starts[x].type))
                b.store(self.starts[x], self.partials[x])

    def lanes(self) -> dict[Node, Value]:
        """Each fold's result in each lane."""
        results = {}
        for x in self.stage:
            lanes = self.item.b.load(self.partials[x], typ=self.starts[x].type)
            results[x] = self._add(self.totals[x], x, lanes) if x in self.totals else lanes
        return results
