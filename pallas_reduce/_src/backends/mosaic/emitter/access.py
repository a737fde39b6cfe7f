"""Reading and writing a tile of an array in global memory, whatever its strides and alignment."""

from __future__ import annotations

import copy
import enum
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pallas_reduce._src.backends.mosaic.emitter import float8, instructions, odd_rows, words
from pallas_reduce._src.backends.mosaic.emitter.geometry import Rows, Thread, Tile, VectorPlace
from pallas_reduce._src.backends.mosaic.emitter.instructions import Address
from pallas_reduce._src.backends.mosaic.emitter.values import Value, apply, convert
from pallas_reduce._src.backends.mosaic.emitter.words import Words
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.ir.float8 import DTYPES as FLOAT8
from pallas_reduce._src.ir.float8 import E2M1
from pallas_reduce._src.plan.problem import Access, Shape, strides

# A tile's words, by the distance from the bundle's first row, and then by place.
Packets = dict[int, list[Words]]
# One element of those: (distance, place, index in the vector).
Cell = tuple[int, int, int]


class Mode(enum.Enum):
    VECTOR = "an aligned vector"
    SINGLE = "one element that stands for the whole vector"
    ODD = "a vector of a row that may start anywhere"
    SCATTERED = "elements one by one"


class GlobalArray:
    """An array as one thread sees it.

    `shape` has the problem's rank. If `partial` is given, the array holds several partial results
    of that shape, `partial_stride` elements apart, and the thread uses that one. If `packed` is
    given, the thread uses that part of the array.
    """

    def __init__(
        self,
        thread: Thread,
        address: Address,
        shape: Shape,
        dtype: np.dtype,
        *,
        is_row: bool,
        partial: Value | None = None,
        partial_stride: int = 0,
        packed: Access | None = None,
    ) -> None:
        kernel = thread.kernel
        problem = thread.kernel.problem
        self.thread = thread
        self.address = address
        self.dtype = dtype
        self.bits = dtypes.bits(dtype)
        self.strides = problem.strides_of(packed) if packed else strides(shape)
        self.step = packed.part.step if packed and packed.part else 1
        self.partial_stride = partial_stride
        self.start = thread.index(0) if partial is None else partial * partial_stride
        if packed:
            self.start += problem.start_of(packed)
        self.extent = 1 + sum((size - 1) * d for size, d in zip(shape, self.strides, strict=True))
        self.runs: list[tuple[int, int]] = []  # (size, stride) along the row, innermost first.
        for d in reversed(problem.axes if is_row else ()):
            if self.runs and self.strides[d] == operator.mul(*self.runs[-1]):
                self.runs[-1] = self.runs[-1][0] * problem.shape[d], self.runs[-1][1]
            else:
                self.runs.append((problem.shape[d], self.strides[d]))

        size, stride = self.runs[0] if self.runs else (kernel.vector, 0)
        if problem.is_columnar:
            self.mode = Mode.VECTOR if self.strides[-1] else Mode.SINGLE
        elif size % kernel.vector == 0:
            self.mode = Mode.VECTOR if stride else Mode.SINGLE
        else:
            self.mode = Mode.ODD if self.runs == [(problem.length, 1)] else Mode.SCATTERED
        self.width = 1 if self.mode is Mode.SINGLE else kernel.vector
        self.size = self.width * self.bits // 8

    @property
    def end(self) -> Value:
        """The element after the last one that may be read."""
        return self.start + self.extent

    def in_partial(self, later: Value) -> GlobalArray:
        """The same array, so many partial results further on."""
        other = copy.copy(self)
        other.start = self.start + later * self.partial_stride
        return other

    def at_entry(self, number: Value, size: int) -> GlobalArray:
        """One entry of a table, each of which has `size` elements."""
        other = copy.copy(self)
        other.start = self.start + self.thread.index(number) * size
        return other

    def cell(self, row: int, place: int, i: int) -> Cell:
        """Where element `i` of a place lies, for a row of the bundle."""
        kernel = self.thread.kernel
        steps = kernel.bundled_rows[row]
        if kernel.problem.is_columnar:
            return sum(map(operator.mul, steps[:-1], self.strides)), place, steps[-1] % self.width
        return sum(map(operator.mul, steps, self.strides)), place, i % self.width

    def cells(self, row: int, tile: Tile) -> list[Cell]:
        run = range(self.thread.kernel.run)
        return [self.cell(row, place, i) for place in range(len(tile.places)) for i in run]

    @property
    def distances(self) -> list[int]:
        rows = range(len(self.thread.kernel.bundled_rows))
        return list(dict.fromkeys(self.cell(row, 0, 0)[0] for row in rows))

    def row_start(self, rows: Rows, distance: int = 0) -> Value:
        start = self.start + distance
        for d, coordinate in rows.coordinates.items():
            start += coordinate * self.strides[d]
        return start

    def at(self, offset: Value, known: int = 0) -> Address:
        """The address of element `offset + known`."""
        wide = convert(offset, dtypes.UINT64)
        distance = wide * (self.bits // 8) if self.bits >= 8 else wide // (8 // self.bits)
        return self.address + distance + known * self.bits // 8

    def locate(self, rows: Rows, distance: int, place: VectorPlace, i: int = 0) -> Address:
        return self.at(*self._offset(rows, distance, place, i))

    def _offset(
        self, rows: Rows, distance: int, place: VectorPlace, i: int = 0
    ) -> tuple[Value, int]:
        """In elements, as a register and a constant."""
        start = self.row_start(rows)
        run = self.thread.kernel.run
        if len(self.runs) == 1:
            stride = self.runs[0][1]
            known = distance + (place.offset * run + i) * stride
            return start + place.base * (run * stride), known
        position = place.number * run + i
        for size, stride in self.runs:
            start += position % size * stride
            position //= size
        return start, distance

    def start_load(self, rows: Rows, tile: Tile) -> Callable[[], Packets]:
        """Issues the loads. Others can be issued before the function that it returns is called."""
        if self.mode is not Mode.ODD:
            packets = {distance: self._load(rows, distance, tile) for distance in self.distances}
            return lambda: packets
        started = {
            distance: odd_rows.start_load(self, self.row_start(rows, distance), rows.exist, tile)
            for distance in self.distances
        }
        return lambda: {distance: finish() for distance, finish in started.items()}

    def load(self, rows: Rows, tile: Tile) -> Packets:
        return self.start_load(rows, tile)()

    def load_at(self, rows: Rows, row: int, position: Value, guard: Value) -> Value:
        """One element of a row of the bundle. The row must be a single axis."""
        ((_, stride),) = self.runs
        address = self.at(self.row_start(rows) + position * stride, self.cell(row, 0, 0)[0])
        return self._element(instructions.load(address, self.bits // 8, guard), 0)

    def _load_nibble(self, rows: Rows, distance: int, place: VectorPlace) -> Words:
        """A lone 4-bit value, such as a zero point, may be either half of its byte."""
        variable, known = self._offset(rows, distance, place)
        offset = variable + known
        (byte,) = instructions.load(self.at(offset), 1, rows.exist & place.inside)
        return [apply("shift_right_logical", byte, convert(offset % 2, dtypes.UINT32) * 4)]

    def _load(self, rows: Rows, distance: int, tile: Tile) -> list[Words]:
        if self.mode is Mode.SINGLE and self.bits < 8:
            return [self._load_nibble(rows, distance, place) for place in tile.places]
        if self.mode is not Mode.SCATTERED:
            return [
                instructions.load(self.locate(rows, distance, s), self.size, rows.exist & s.inside)
                for s in tile.places
            ]
        inside = iter(self.thread.in_row(tile.places))
        packets = []
        for place in tile.places:
            addresses = [self.locate(rows, distance, place, i) for i in range(self.width)]
            parts = [
                instructions.load(p, self.bits // 8, rows.exist & next(inside)) for p in addresses
            ]
            packets.append(words.join(parts, self.bits))
        return packets

    def _element(self, packet: Words, i: int) -> Value:
        if self.dtype not in (*FLOAT8, E2M1):
            return words.element(packet, i, self.dtype)
        return float8.element(
            packet, i, self.dtype, has_instructions=self.thread.kernel.converts_float8
        )

    def _pack(self, elements: Sequence[Value]) -> Words:
        if self.dtype not in FLOAT8:
            return words.pack(elements, self.dtype)
        return float8.pack(
            elements, self.dtype, has_instructions=self.thread.kernel.converts_float8
        )

    def unpack(self, packets: Packets) -> list[list[Value]]:
        """For each row of the bundle, its elements in the tile."""
        kernel = self.thread.kernel
        found = {
            (distance, place, i): self._element(packet, i)
            for distance, tile in packets.items()
            for place, packet in enumerate(tile)
            for i in range(self.width)
        }
        return [
            [found[self.cell(row, s, i)] for s in range(len(packets[0])) for i in range(kernel.run)]
            for row in range(len(kernel.bundled_rows))
        ]

    def _store_groups(self, rows: Rows, tile: Tile, cells: Mapping[Cell, Value]) -> None:
        """One value of each group, from the first thread that holds some of it."""
        vector = self.thread.kernel.vector
        lanes = max(self.step // vector, 1)
        firsts = range(0, vector, self.step)
        leads = rows.exist & apply("eq", self.thread.in_block % lanes, 0)
        for distance in self.distances:
            for u, place in enumerate(tile.places):
                start = self.row_start(rows) + place.base // lanes * len(firsts)
                address = self.at(start, distance + place.offset // lanes * len(firsts))
                packet = self._pack([cells[distance, u, i] for i in firsts])
                instructions.store(
                    address, len(firsts) * self.bits // 8, packet, leads & place.inside
                )

    def store(self, rows: Rows, tile: Tile, cells: Mapping[Cell, Value]) -> None:
        if self.step > 1:
            self._store_groups(rows, tile, cells)
            return
        for distance in self.distances:
            packets = [
                self._pack([cells[distance, place, i] for i in range(self.width)])
                for place in range(len(tile.places))
            ]
            bundled = enumerate(self.thread.kernel.bundled_rows)
            owns = rows.owns(next(row for i, row in bundled if self.cell(i, 0, 0)[0] == distance))
            if self.mode is Mode.ODD:
                odd_rows.store(self, self.row_start(rows, distance), owns, tile, packets)
                continue
            for place, packet in zip(tile.places, packets, strict=True):
                address = self.locate(rows, distance, place)
                instructions.store(address, self.size, packet, owns & place.inside)

    def prefetch(self, rows: Rows, tile: Tile) -> None:
        """Asks for a tile to be brought into the L2 cache."""
        for distance in self.distances:
            for place in tile.places:
                instructions.prefetch(self.locate(rows, distance, place), rows.exist & place.inside)
