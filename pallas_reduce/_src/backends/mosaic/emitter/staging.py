"""Where a row waits between sweeps: in registers, in shared memory, or in global memory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from pallas_reduce._src.backends.mosaic.emitter import instructions, odd_rows, values
from pallas_reduce._src.backends.mosaic.emitter.access import GlobalArray, Mode, Packets
from pallas_reduce._src.backends.mosaic.emitter.geometry import Rows, Span, Thread, Tile
from pallas_reduce._src.backends.mosaic.emitter.instructions import WIDEST, Address
from pallas_reduce._src.backends.mosaic.emitter.odd_rows import Source
from pallas_reduce._src.backends.mosaic.emitter.values import TRUE, Value, constant
from pallas_reduce._src.backends.mosaic.emitter.words import Words
from pallas_reduce._src.backends.mosaic.planner.kernel import WARP, Staging
from pallas_reduce._src.ir.dtypes import UINT32
from pallas_reduce._src.ir.nodes import Node

# The address and the size of each part of a vector in shared memory.
Slot = list[tuple[Address, int]]
Reader = Callable[[Sequence[Node], Rows, Tile], dict[Node, Packets]]
# The tiles that wait in registers, by operand and by the tile's slot.
Held = dict[tuple[Node, int], Packets]
Visit = Callable[[Tile, list[Value]], list[Value]]


def sweep(thread: Thread, span: Span, visit: Visit, carried: list[Value]) -> list[Value]:
    """Visits the span's tiles in order: in a loop, unless they are few or tied to registers."""
    kernel = thread.kernel
    # Two tiles of a row that is only read would take the registers of blocks that could load too.
    few = 2 if any(y.is_row for y in kernel.problem.results) else 1
    if kernel.staging is Staging.REGISTERS or kernel.accumulated or span.plain <= few:
        rest = thread.tiles(span)
    else:
        carried = values.loop(
            span.plain, lambda i, c: visit(thread.plain_tile(span, i), c), carried
        )
        rest = thread.final_tiles(span)
    for tile in rest:
        carried = visit(tile, carried)
    return carried


def unless_unused(visit: Visit) -> Visit:
    """The same visit, but not by the warps that hold nothing of a tile."""
    return lambda tile, old: values.update_if(tile.is_used, lambda: visit(tile, old), old)


class Stager:
    """Brings each step's rows on chip.

    In shared memory every thread has slots of its own, side by side with its neighbours'. So they
    have no bank conflicts, and need a barrier only where an odd row is realigned. Kept weights come
    first, and then a ring of bundles.
    """

    def __init__(
        self, thread: Thread, span: Span, arrays: Mapping[Node, GlobalArray], memory: Address
    ) -> None:
        self.thread = thread
        self.kernel = kernel = thread.kernel
        self.span = span
        self.arrays = arrays
        self.memory = memory
        self.kept = [x.node for x in kernel.kept]
        self.staged = [x.node for x in kernel.staged]
        self.slot_bytes = {x.node: kernel.slot_bytes(x) for x in (*kernel.kept, *kernel.staged)}
        self.copied = [
            x
            for x in self.staged
            if kernel.staging is Staging.SHARED
            and arrays[x].mode in (Mode.VECTOR, Mode.ODD)
            and arrays[x].size >= 4
        ]
        # Where each row starts, by its operand and its distance from the bundle's first.
        self.starts: dict[tuple[Node, int], int] = {}
        start = 0
        for x, size in self.slot_bytes.items():
            for distance in arrays[x].distances:
                self.starts[x, distance] = start
                start += size * kernel.row_slots

    def _slots(self, x: Node, distance: int, ring: Value, tile: Tile) -> list[Slot]:
        """One for each place of a tile."""
        kernel = self.kernel
        number = self.thread.number
        size = max(self.arrays[x].size, 4)  # A weight may have one value for a whole vector.
        part = min(size, WIDEST)
        row = self.memory + self.starts[x, distance]
        if x not in self.kept:
            row += ring * kernel.staging_bytes
        row += tile.slot * (size * kernel.block_threads)
        places = range(len(tile.places))
        if not kernel.is_odd:
            first = row + number * part
            parts = [(at * kernel.block_threads, part) for at in range(0, size, part)]
            step = size * kernel.block_threads
            return [[(first + (u * step + at), part) for at, part in parts] for u in places]
        # A warp's stretch lies as in global memory, so each vector's successor is right behind it.
        stretch = len(places) * WARP + 1
        row += tile.slot // kernel.unroll * (size * kernel.block_threads // WARP)
        first = row + number // WARP * (stretch * size) + self.thread.lane * part
        return [
            [(first + (at * stretch + u * WARP * part), part) for at in range(0, size, part)]
            for u in places
        ]

    def _each_tile(self, act: Callable[[Tile], None]) -> None:
        def visit(tile: Tile, carried: list[Value]) -> list[Value]:
            act(tile)
            return carried

        sweep(self.thread, self.span, unless_unused(visit), [])

    def _sources(self, x: Node, rows: Rows, distance: int, tile: Tile) -> list[Source]:
        array = self.arrays[x]
        if array.mode is not Mode.ODD:
            places = tile.places
            return [Source(array.locate(rows, distance, s), rows.exist & s.inside) for s in places]
        start = array.row_start(rows, distance)
        return odd_rows.sources(array, start, start + self.kernel.problem.length, rows.exist, tile)

    def _copy_tile(self, rows: Rows, ring: Value, tile: Tile) -> None:
        leads_warp = values.apply("eq", self.thread.lane, 0)
        for x in self.copied:
            array = self.arrays[x]
            for distance in array.distances:
                slots = self._slots(x, distance, ring, tile)
                slots.append(_later(slots[-1], WARP))  # Lane 0 of an odd row copies one more.
                for u, source in enumerate(self._sources(x, rows, distance, tile)):
                    copies = leads_warp if u == len(tile.places) else TRUE
                    _start_copy(array, slots[u], source, copies)

    def _start_copies(self, rows: Rows, ring: Value) -> None:
        if self.copied:
            self._each_tile(functools.partial(self._copy_tile, rows, ring))
            instructions.commit_copies()

    def _realign(self, operands: list[Node], rows: Rows, ring: Value, tile: Tile) -> None:
        """Replaces the aligned vectors that were copied by the row's own."""
        alike: dict[object, list[Node]] = {}  # These share the branch on their alignment.
        for x in self.kernel.staged:
            if x.node in operands:
                alike.setdefault((x.dtype.itemsize, x.part), []).append(x.node)
        for group in alike.values():
            array = self.arrays[group[0]]
            for distance in array.distances:
                slots = [slot for x in group for slot in self._slots(x, distance, ring, tile)]
                instructions.warp_barrier()
                pairs = [_load(slot) + _load(_later(slot, 1)) for slot in slots]
                instructions.warp_barrier()
                start = array.row_start(rows, distance)
                odd_rows.cut_out(array, start, pairs, functools.partial(_store, slots))

    def _prefetch(self, operands: list[Node], rows: Rows) -> None:
        for x in operands:
            self._each_tile(functools.partial(self.arrays[x].prefetch, rows))

    def begin(self) -> None:
        for ahead in range(self.kernel.prefetch):
            self._start_copies(self.thread.rows(0, ahead), constant(ahead, UINT32))
        if self.kept:
            rows = dataclasses.replace(self.thread.rows(0), exist=self.thread.has_work)
            self._each_tile(functools.partial(self._share, self.kept, rows, constant(0, UINT32)))

    def end(self) -> None:
        if self.copied and self.kernel.prefetch:
            instructions.wait_for_copies(0)

    def _share(self, operands: list[Node], rows: Rows, ring: Value, tile: Tile) -> None:
        """Brings a tile to shared memory through registers. All loads come before any store."""
        for x, finish in [(x, self.arrays[x].start_load(rows, tile)) for x in operands]:
            for distance, vectors in finish().items():
                _store(self._slots(x, distance, ring, tile), vectors)

    def _staged(self, ring: Value, held: Held, x: Node, tile: Tile) -> Packets:
        if self.kernel.staging is Staging.REGISTERS and x in self.staged:
            return held[x, int(tile.slot.constant)]
        distances = self.arrays[x].distances
        return {d: list(map(_load, self._slots(x, d, ring, tile))) for d in distances}

    def _read(
        self, ring: Value, held: Held, operands: Sequence[Node], rows: Rows, tile: Tile
    ) -> dict[Node, Packets]:
        others = (x for x in operands if x not in self.slot_bytes)
        started = {x: self.arrays[x].start_load(rows, tile) for x in others}
        return {
            x: started[x]() if x in started else self._staged(ring, held, x, tile) for x in operands
        }

    def after(self, ring: Value) -> Value:
        """The next step's place in the ring. A remainder would take a dozen instructions."""
        return values.select(ring < self.kernel.prefetch, ring + 1, constant(0, UINT32))

    def fetch(self, step: Value, ring: Value, rows: Rows) -> Reader:
        """Starts the step's reads, and returns the way to its tiles, which lie at `ring`."""
        kernel = self.kernel
        thread = self.thread
        last = constant(kernel.prefetch, UINT32)
        ring = ring if kernel.prefetch else last
        free = values.select(values.apply("eq", ring, 0), last, ring - 1)
        self._start_copies(thread.rows(step, kernel.prefetch), free)
        loaded = [x for x in self.staged if x not in self.copied]
        held: Held = {}
        if kernel.staging is Staging.REGISTERS:
            started = {
                (x, int(tile.slot.constant)): self.arrays[x].start_load(rows, tile)
                for tile in thread.tiles(self.span)
                for x in loaded
            }
            held = {key: finish() for key, finish in started.items()}
        elif loaded:
            if self.span.plain > 1 and kernel.steps == 1:
                self._prefetch(loaded, rows)  # The loop below has only one tile in flight.
            self._each_tile(functools.partial(self._share, loaded, rows, ring))
        if kernel.steps > 1:
            others = [x.node for x in kernel.streamed if x.node not in self.copied]
            self._prefetch(others, thread.rows(step, 1))
        if self.copied:
            instructions.wait_for_copies(kernel.prefetch)
        if odd := [x for x in self.copied if self.arrays[x].mode is Mode.ODD]:
            self._each_tile(functools.partial(self._realign, odd, rows, ring))
        return functools.partial(self._read, ring, held)


def _later(slot: Slot, vectors: int) -> Slot:
    return [(address + vectors * size, size) for address, size in slot]


def _load(slot: Slot) -> Words:
    return [word for part in slot for word in instructions.load(*part)]


def _store(slots: Sequence[Slot], vectors: Sequence[Words]) -> None:
    for slot, vector in zip(slots, vectors, strict=True):
        for i, (target, size) in enumerate(slot):
            instructions.store(target, size, vector[4 * i : 4 * i + 4])


def _start_copy(array: GlobalArray, slot: Slot, source: Source, guard: Value) -> None:
    """What is not read becomes zeros."""
    for i, (target, size) in enumerate(slot):
        read = constant(size, UINT32)
        if source.left is not None:
            elements = values.convert(values.apply("min", source.left, array.width), UINT32)
            there = values.apply("max", elements * (array.bits // 8), i * size)
            read = values.apply("min", there - i * size, size)
        read = values.select(source.is_needed, read, constant(0, UINT32))
        instructions.copy_async(target, source.address + i * size, size, read, guard)
