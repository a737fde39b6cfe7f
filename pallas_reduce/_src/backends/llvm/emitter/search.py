"""A cutoff on a CPU: the rounds run over a list of only those values that can matter.

One sweep finds two lower limits. The cutoff among the maxima of blocks is never above the row's
own, and is close to it if few values reach it. Where many do, a sample tells how much weight lies
below each value, and gives a guess. A second sweep lists the values from the better limit up. If a
guess turns out too high, that sweep runs again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from pallas_reduce._src.backends.llvm.emitter.item import Coordinates, Item
from pallas_reduce._src.backends.llvm.emitter.totals import Blocks, Totals
from pallas_reduce._src.backends.llvm.emitter.vectors import INDEX, WORD, Value, splat
from pallas_reduce._src.ir import dtypes, monoids, nodes, selection
from pallas_reduce._src.ir.nodes import Node

Sweep = Callable[[Sequence[Node], Callable[[Coordinates, list[Value]], None]], None]
# Of so many vectors, each lane gives one maximum and one value of the sample.
_BLOCK = 32
# A guess leaves out this share of the weight that may lie below the cutoff.
_CAUTION = 0.75


class _List:
    """Values in scratch memory, each with its weight unless all weights are the same."""

    def __init__(self, item: Item, cutoff: Node, scalars: dict[Node, Value], at: int = 0) -> None:
        self.item = item
        self.cutoff = cutoff
        self.scalars = scalars
        x, weight, _ = cutoff.args
        self.listed = [x, weight] if weight.is_row else [x]
        starts = (at + i * item.list_bytes for i in range(len(self.listed)))
        self.bases = [item.b.at(item.scratch, start) for start in starts]
        self.length = item.b.variable(INDEX(0))

    def filled(self, value: float, width: int) -> list[Value]:
        """Vectors of that value, with no weight."""
        return [splat(n, x.dtype, width) for x, n in zip(self.listed, (value, 0), strict=False)]

    def padded(self, vectors: Sequence[Value]) -> list[Value]:
        """NaN is below every limit, so it adds no weight."""
        width = vectors[0].type.count
        if width == self.item.lanes:
            return list(vectors)
        order = [min(i, width) for i in range(self.item.lanes)]
        fills = self.filled(np.nan, width)
        return [self.item.b.shuffle(x, order, fill) for x, fill in zip(vectors, fills, strict=True)]

    def append(self, vectors: Sequence[Value], count: int | None = None) -> None:
        """`count` of each vector's values count, by default all."""
        b = self.item.b
        length = b.load(self.length, typ=INDEX)
        for x, base, vector in zip(self.listed, self.bases, vectors, strict=True):
            b.store(vector, b.at(base, length, x.dtype.itemsize), align=1)
        added = vectors[0].type.count if count is None else count
        b.store(b.add(length, INDEX(added)), self.length)

    def append_where(self, mask: Value, vectors: Sequence[Value]) -> None:
        b = self.item.b
        word = ir.IntType(mask.type.count)
        with b.if_then(b.any(mask)):
            slots = list(map(b.variable, vectors))
            left = b.variable(b.bitcast(mask, word))
            again = b.append_basic_block()
            b.branch(again)
            b.position_at_end(again)
            bits = b.load(left, typ=word)
            lane = b.zext(b.cttz(bits, ir.IntType(1)(1)), INDEX)
            pairs = zip(self.listed, slots, strict=True)
            self.append([b.read(slot, lane, x.dtype, 1) for x, slot in pairs])
            rest = b.and_(bits, b.sub(bits, word(1)))
            b.store(rest, left)
            with b.if_then(b.icmp_unsigned("!=", rest, word(0))):
                b.branch(again)

    def _round(self, search: selection.Search, known: dict[Node, Value]) -> Value:
        item = self.item
        b = item.b
        terms = [fold.args[0] for fold in search.folds]
        scalars = item.scalars_of(terms)
        item.evaluate(scalars, known, {}, 1)
        totals = Totals(item, search.folds)
        with b.loop(0, b.load(self.length, typ=INDEX), item.lanes) as i:
            env = {x: b.broadcast(known[x], item.lanes) for x in scalars}
            for x, base in zip(search.cutoff.args, self.bases, strict=False):
                env[x] = b.read(base, i, x.dtype, item.lanes)
            totals.add(item.evaluate(terms, env, {}, item.lanes))
        folded = {x: item.across_lanes(x.param, v, x.dtype) for x, v in totals.lanes().items()}
        return item.evaluate([search.next_place], known | folded, {}, 1)[0]

    def search(self, total: Value) -> Value:
        """The cutoff of the listed values."""
        item = self.item
        b = item.b
        self.append(self.filled(np.nan, item.lanes), count=0)  # The last vector may not be full.
        x, weight, _ = self.cutoff.args
        row = nodes.placeholder("listed", x.dtype, is_row=True)
        if weight.is_row:
            weight = nodes.placeholder("listed weights", weight.dtype, is_row=True)
        wanted = nodes.placeholder("wanted", weight.dtype, is_row=False)
        search = selection.Search(
            selection.cutoff(row, weight, wanted, self.cutoff.param), digits=1
        )
        start = splat(0, search.place.dtype, 1)
        place = b.variable(start)
        with b.loop(0, search.rounds) as i:
            number = b.bitcast(b.trunc(i, WORD), ir.VectorType(WORD, 1))
            known = {
                wanted: total,
                search.place: b.load(place, typ=start.type),
                search.round: number,
            }
            b.store(self._round(search, self.scalars | known), place)
        found = {search.place: b.load(place, typ=start.type)}
        return item.evaluate([search.result], found, {}, 1)[0]


class _Guess:
    """The weight below a limit is a sum of small terms, which a sample estimates well."""

    def __init__(self, item: Item, cutoff: Node, scalars: dict[Node, Value]) -> None:
        self.item = item
        self.dtype = cutoff.args[1].dtype
        self.sample = _List(item, cutoff, scalars, at=item.list_bytes // 2)
        self.zeros = splat(0, self.dtype, item.lanes)
        self.all_weights = item.b.variable(self.zeros)
        self.sampled_weights = item.b.variable(self.zeros)

    def _add(self, slot: Value, weights: Value) -> None:
        b = self.item.b
        b.store(b.fadd(b.load(slot, typ=self.zeros.type), weights), slot)

    def see(self, vectors: Sequence[Value]) -> None:
        self._add(self.all_weights, vectors[1])

    def take(self, vectors: Sequence[Value]) -> None:
        self.sample.append(vectors)
        self._add(self.sampled_weights, vectors[1])

    def limit(self, total: Value) -> Value:
        """It may be NaN."""
        b = self.item.b
        whole, sampled = (
            self.item.across_lanes(monoids.SUM, b.load(slot, typ=self.zeros.type), self.dtype)
            for slot in (self.all_weights, self.sampled_weights)
        )
        below = b.fmul(b.fsub(whole, total), splat(_CAUTION / _BLOCK, self.dtype, 1))
        return self.sample.search(b.fsub(sampled, below))


def _limits(item: Item, cutoff: Node, scalars: dict[Node, Value], sweep: Sweep) -> list[Value]:
    """One that is sure to be no more than the cutoff, and one that is at least as high."""
    b = item.b
    _, weight, total = cutoff.args
    maxima = _List(item, cutoff, scalars)
    guess = (
        _Guess(item, cutoff, scalars) if weight.is_row and dtypes.is_float(weight.dtype) else None
    )
    starts = maxima.filled(-np.inf, item.lanes)
    best = list(map(b.variable, starts))
    blocks = Blocks(b, _BLOCK)

    def current() -> list[Value]:
        return [b.load(slot, typ=start.type) for slot, start in zip(best, starts, strict=True)]

    def visit(_: Coordinates, vectors: list[Value]) -> None:
        new = maxima.padded(vectors)
        old = current()
        is_better = b.operate("gt", cutoff.dtype, new[0], old[0])
        for slot, *choices in zip(best, new, old, strict=True):
            b.store(b.select(is_better, *choices), slot)
        if guess:
            guess.see(new)
        with blocks.if_full():
            maxima.append(current())
            for slot, start in zip(best, starts, strict=True):
                b.store(start, slot)
            if guess:
                guess.take(new)

    sweep(maxima.listed, visit)
    maxima.append(current())
    sure = maxima.search(scalars[total])
    return [sure, _higher(item, cutoff, guess.limit(scalars[total]), sure) if guess else sure]


def _higher(item: Item, cutoff: Node, x: Value, limit: Value) -> Value:
    """The limit, if `x` is NaN."""
    return item.combine(monoids.PEAK, cutoff.dtype, x, limit)


def _search_from(
    limit: Value, item: Item, cutoff: Node, scalars: dict[Node, Value], sweep: Sweep
) -> Value:
    """The cutoff among the values from the limit up, or -inf if they weigh too little."""
    b = item.b
    candidates = _List(item, cutoff, scalars)
    dtype = cutoff.args[1].dtype

    def visit(_: Coordinates, vectors: list[Value]) -> None:
        x, *weights = vectors = candidates.padded(vectors)
        matters = b.operate("ge", cutoff.dtype, x, b.broadcast(limit, item.lanes))
        for weight in weights:
            matters = b.and_(matters, b.operate("gt", dtype, weight, splat(0, dtype, item.lanes)))
        if _is_long(item):
            candidates.append_where(matters, vectors)
        else:
            candidates.append(vectors)

    sweep(candidates.listed, visit)
    return candidates.search(scalars[cutoff.args[2]])


def _is_long(item: Item) -> bool:
    return item.size >= 4 * _BLOCK * item.lanes


def emit(item: Item, cutoff: Node, scalars: dict[Node, Value], sweep: Sweep) -> Value:
    """`scalars` are the row's so far, and `sweep` walks along it."""
    b = item.b
    item.evaluate([x for x in cutoff.args if not x.is_row], scalars, {}, 1)
    if not _is_long(item):
        return _search_from(splat(-np.inf, cutoff.dtype, 1), item, cutoff, scalars, sweep)
    sure, guessed = _limits(item, cutoff, scalars, sweep)
    slot = b.variable(guessed)
    again = b.append_basic_block()
    b.branch(again)
    b.position_at_end(again)
    limit = b.load(slot, typ=sure.type)
    found = _search_from(limit, item, cutoff, scalars, sweep)
    was_too_high = b.and_(*(b.operate("gt", cutoff.dtype, limit, x) for x in (found, sure)))
    with b.if_then(b.any(was_too_high), likely=False):
        b.store(sure, slot)
        b.branch(again)
    # Summed in another order, the weights from the sure limit up may fall just short of the total.
    return _higher(item, cutoff, found, sure)
