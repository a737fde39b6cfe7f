"""The accumulators of results that are summed, and how they are stored after the last row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from pallas_reduce._src.backends.mosaic.emitter import exchange, values
from pallas_reduce._src.backends.mosaic.emitter.access import Cell, GlobalArray
from pallas_reduce._src.backends.mosaic.emitter.geometry import (
    Rows,
    Span,
    Thread,
    Tile,
    VectorPlace,
)
from pallas_reduce._src.backends.mosaic.emitter.instructions import Address
from pallas_reduce._src.backends.mosaic.emitter.values import Value
from pallas_reduce._src.backends.mosaic.planner.row_sums import GroupSum, PeriodicSum
from pallas_reduce._src.ir import dtypes

# A result, a tile's slot or a turn of a periodic sum's cycle, and a cell.
Key = tuple[int, int, Cell]
Sums = dict[Key, Value]


class Accumulators:
    """Those of one thread, for one span. `results` are the kernel's buffers."""

    def __init__(self, thread: Thread, span: Span, results: Sequence[GlobalArray]) -> None:
        self.thread = thread
        self.kernel = thread.kernel
        self.span = span
        self.results = results

    def _keys(self, i: int) -> Iterable[Key]:
        how = self.kernel.row_sums.get(i)
        if isinstance(how, PeriodicSum):
            lanes = range(self.kernel.vector)
            return ((i, turn, (0, 0, lane)) for turn in range(how.cycle) for lane in lanes)
        return (
            (i, int(tile.slot.constant), cell)
            for tile in self.thread.tiles(self.span)
            for row in range(len(self.kernel.bundled_rows))
            for cell in self.results[i].cells(row, tile)
        )

    def zeros(self) -> Sums:
        return {
            key: values.constant(0, dtypes.widen_float(self.results[i].dtype))
            for i in self.kernel.accumulated
            for key in self._keys(i)
        }

    def add(self, sums: Sums, i: int, tile: Tile, found: Mapping[Cell, list[Value]]) -> None:
        """Adds a tile's terms of result `i`."""
        how = self.kernel.row_sums.get(i)
        slot = int(tile.slot.constant)
        for cell, terms in found.items():
            key = i, slot, cell
            if isinstance(how, PeriodicSum):
                # Places past the row's end share these accumulators, so they must add nothing.
                _, place, lane = cell
                zero = values.constant(0, dtypes.widen_float(self.results[i].dtype))
                terms = [values.select(tile.places[place].inside, x, zero) for x in terms]
                key = i, (slot + place) % how.cycle, (0, 0, lane)
            sums[key] = sum(terms, sums[key])

    def store(self, sums: Sums, scratch: Address) -> None:
        """Every thread of the block must get here, since they exchange their sums."""
        thread = self.thread
        writes = thread.has_work
        if self.kernel.thread_groups_per_partial > 1:
            totals = exchange.add_across_thread_groups(thread, scratch, list(sums.values()))
            sums = dict(zip(sums, totals, strict=True))
            writes &= values.apply("eq", thread.outer | thread.inner, 0)
        rows = Rows(thread.rows(0).coordinates, writes)
        for i in self.kernel.accumulated:
            how = self.kernel.row_sums.get(i)
            if isinstance(how, PeriodicSum):
                self._store_periodic(sums, i, how, rows, scratch)
                continue
            for tile in thread.tiles(self.span):
                cells = _cells_of(sums, i, int(tile.slot.constant))
                if isinstance(how, GroupSum):
                    self._store_groups(cells, i, how, rows, tile)
                else:
                    self.results[i].store(rows, tile, cells)

    def _store_groups(
        self, cells: dict[Cell, Value], i: int, how: GroupSum, rows: Rows, tile: Tile
    ) -> None:
        thread = self.thread
        is_first = values.apply("eq", thread.in_block % how.lanes, 0)
        for u, place in enumerate(tile.places):
            total = exchange.add_neighbours(thread, cells[0, u, 0], how.lanes)
            partial = place.number // how.lanes % how.partial_sums
            mine = VectorPlace(place.base, place.offset, place.inside & is_first)
            self.results[i].in_partial(partial).store(
                rows, Tile([mine], tile.slot), {(0, 0, 0): total}
            )

    def _store_periodic(
        self, sums: Sums, i: int, how: PeriodicSum, rows: Rows, scratch: Address
    ) -> None:
        thread = self.thread
        kernel = self.kernel
        block = thread.piece * kernel.cluster + thread.index(thread.rank)
        first = self.span.start + thread.index(thread.position)
        for turn in range(how.cycle):
            cells = _cells_of(sums, i, turn)
            totals = exchange.add_periodically(thread, scratch, list(cells.values()), how.period)
            offset = turn * kernel.threads * kernel.cluster
            mine = VectorPlace(first, offset, thread.in_block < how.period)
            array = self.results[i].in_partial(block * how.cycle + turn)
            tile = Tile([mine], thread.origin.slot)
            array.store(rows, tile, dict(zip(cells, totals, strict=True)))


def _cells_of(sums: Sums, result: int, slot: int) -> dict[Cell, Value]:
    return {key[2]: x for key, x in sums.items() if key[:2] == (result, slot)}
