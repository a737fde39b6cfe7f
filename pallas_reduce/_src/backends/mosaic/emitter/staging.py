"""Where a row waits between sweeps: in registers, in shared memory, or in global memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from pallas_reduce._src.backends.mosaic.emitter import instructions, values
from pallas_reduce._src.backends.mosaic.emitter.access import GlobalArray, Mode, Packets
from pallas_reduce._src.backends.mosaic.emitter.geometry import Rows, Span, Thread, Tile
from pallas_reduce._src.backends.mosaic.emitter.instructions import WIDEST, Address
from pallas_reduce._src.backends.mosaic.emitter.values import Value, constant
from pallas_reduce._src.backends.mosaic.planner.kernel import Staging
from pallas_reduce._src.dtypes import UINT32
from pallas_reduce._src.ir.nodes import Node

Reader = Callable[[Node, Rows, Tile], Packets]
# The tiles that wait in registers, by operand and by the tile's slot.
Held = dict[tuple[Node, int], Packets]
Visit = Callable[[Tile, list[Value]], list[Value]]


def sweep(thread: Thread, span: Span, visit: Visit, carried: list[Value]) -> list[Value]:
    """Visits the span's tiles in order: in a loop, unless they are few or tied to registers."""
    kernel = thread.kernel
    if kernel.staging is Staging.REGISTERS or kernel.accumulated or span.plain <= 2:
        rest = thread.tiles(span)
    else:
        carried = values.loop(
            span.plain, lambda i, c: visit(thread.plain_tile(span, i), c), carried
        )
        rest = thread.final_tiles(span)
    for tile in rest:
        carried = visit(tile, carried)
    return carried


class Stager:
    """Brings each step's rows on chip.

    In shared memory every thread has slots of its own, side by side with its neighbours'. So they
    need no barrier and have no bank conflicts.
    """

    def __init__(
        self, thread: Thread, span: Span, arrays: Mapping[Node, GlobalArray], memory: Address
    ) -> None:
        self.thread = thread
        self.kernel = thread.kernel
        self.span = span
        self.arrays = arrays
        self.memory = memory
        self.staged = [x.node for x in self.kernel.staged]
        self.slot_bytes = {x.node: self.kernel.slot_bytes(x) for x in self.kernel.staged}
        self.copied = [
            x
            for x in self.staged
            if self.kernel.staging is Staging.SHARED
            and arrays[x].mode is Mode.VECTOR
            and arrays[x].size >= 4
        ]

    def _slots(self, x: Node, ring: Value, tile: Tile, u: int) -> list[tuple[Address, int]]:
        """The address and size of each part of a vector."""
        kernel = self.kernel
        earlier = self.staged[: self.staged.index(x)]
        before = sum(self.slot_bytes[other] for other in earlier) * kernel.vectors
        size = self.slot_bytes[x]
        part = min(size, WIDEST)
        first = self.memory + ring * kernel.staging_bytes + self.thread.number * part
        first += tile.slot * (size * kernel.block_threads)
        starts = range(before + u * size, before + (u + 1) * size, part)
        return [(first + start * kernel.block_threads, part) for start in starts]

    def _each_tile(self, act: Callable[[Tile], None]) -> None:
        def visit(tile: Tile, carried: list[Value]) -> list[Value]:
            act(tile)
            return carried

        sweep(self.thread, self.span, visit, [])

    def _start_copies(self, rows: Rows, ring: Value) -> None:
        def copy(tile: Tile) -> None:
            for x in self.copied:
                for u, place in enumerate(tile.places):
                    source = self.arrays[x].locate(rows, 0, place)
                    guard = rows.exist & place.inside
                    for i, (target, size) in enumerate(self._slots(x, ring, tile, u)):
                        instructions.copy_async(target, source + i * size, size, guard)

        if self.copied:
            self._each_tile(copy)
            instructions.commit_copies()

    def _prefetch(self, operands: list[Node], rows: Rows) -> None:
        for x in operands:
            self._each_tile(functools.partial(self.arrays[x].prefetch, rows))

    def begin(self) -> None:
        for ahead in range(self.kernel.prefetch):
            self._start_copies(self.thread.rows(0, ahead), constant(ahead, UINT32))

    def end(self) -> None:
        if self.copied and self.kernel.prefetch:
            instructions.wait_for_copies(0)

    def _load_tile(
        self, operands: list[Node], rows: Rows, ring: Value, held: Held, tile: Tile
    ) -> None:
        """Brings a tile on chip through registers. All loads are issued before the first store."""
        for x, packets in [(x, self.arrays[x].load(rows, tile)) for x in operands]:
            if self.kernel.staging is Staging.REGISTERS:
                held[x, int(tile.slot.constant)] = packets
                continue
            for u, packet in enumerate(packets[0]):
                for i, (target, size) in enumerate(self._slots(x, ring, tile, u)):
                    instructions.store(target, size, packet[4 * i : 4 * i + 4])

    def _read(self, ring: Value, held: Held, x: Node, rows: Rows, tile: Tile) -> Packets:
        if x not in self.staged:
            return self.arrays[x].load(rows, tile)
        if self.kernel.staging is Staging.REGISTERS:
            return held[x, int(tile.slot.constant)]
        slots = [self._slots(x, ring, tile, u) for u in range(len(tile.places))]
        return {0: [[w for part in slot for w in instructions.load(*part)] for slot in slots]}

    def fetch(self, step: Value, rows: Rows) -> Reader:
        """Starts the step's reads, and returns the way to its tiles."""
        kernel = self.kernel
        thread = self.thread
        depth = kernel.prefetch + 1
        ring = step % depth
        self._start_copies(thread.rows(step, kernel.prefetch), (step + kernel.prefetch) % depth)
        loaded = [x for x in self.staged if x not in self.copied]
        held: Held = {}
        if kernel.staging is Staging.SHARED and self.span.plain > 1 and kernel.steps == 1:
            self._prefetch(loaded, rows)  # The loop below has only one tile in flight.
        if loaded:
            self._each_tile(functools.partial(self._load_tile, loaded, rows, ring, held))
        if kernel.steps > 1:
            others = [x.node for x in kernel.streamed if x.node not in self.copied]
            self._prefetch(others, thread.rows(step, 1))
        if self.copied:
            instructions.wait_for_copies(kernel.prefetch)
        return functools.partial(self._read, ring, held)
