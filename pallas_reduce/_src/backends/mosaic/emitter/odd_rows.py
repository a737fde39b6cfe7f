"""Aligned vector accesses for rows that start and end anywhere.

Memory is touched in aligned vectors. Lanes then pass words to their neighbours, so that a thread's
vector `k` holds the row's elements from `k * width` on, wherever the row lies. A warp has one row,
so it branches as one to the code for its row's alignment. Only the ends of a warp's stretch, and of
the row, move in smaller pieces.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

from pallas_reduce._src.backends.mosaic.emitter import instructions, values, words
from pallas_reduce._src.backends.mosaic.emitter.geometry import Thread, Tile, VectorPlace
from pallas_reduce._src.backends.mosaic.emitter.instructions import Address
from pallas_reduce._src.backends.mosaic.emitter.values import TRUE, Value, apply, select, when
from pallas_reduce._src.backends.mosaic.emitter.words import Words
from pallas_reduce._src.backends.mosaic.planner.kernel import WARP
from pallas_reduce._src.ir.dtypes import UINT32


class Memory(Protocol):
    """What this file needs of an array in global memory."""

    thread: Thread
    bits: int  # Of one element.
    width: int  # The elements of one vector.
    size: int  # Its bytes.

    @property
    def end(self) -> Value: ...

    def at(self, offset: Value, known: int = 0) -> Address: ...


def _for_each_shift(
    array: Memory, by: Value, body: Callable[[int, Value], list[Value]], results: int = 0
) -> list[Value]:
    """Calls `body` with the whole words in `by` elements, and with the bits that are left.

    Those are a constant too, but for single bytes, which would need too many copies of the code.
    """
    by = values.convert(by, UINT32)
    if array.bits == 8:
        cases = range(max(array.size // 4, 1))
        return values.switch(by // 4, cases, lambda whole: body(whole, by % 4 * 8), results)

    def case(elements: int) -> list[Value]:
        whole, bits = divmod(elements * array.bits, 32)
        found = body(whole, values.constant(bits, UINT32))
        instructions.keep_apart(elements)
        return found

    return values.switch(by, range(array.width), case, results)


def _window(both: Words, whole: int, bits: Value, count: int) -> Words:
    """So many words, from `whole` words and `bits` on."""
    if bits.equals(0):
        return both[whole : whole + count]
    return [instructions.funnel(both[i], both[i + 1], bits) for i in range(whole, whole + count)]


def _shifted(
    array: Memory, vectors: Sequence[Words], after: Words, whole: int, bits: Value
) -> list[Words]:
    """Moves a warp's stretch down by `whole` words and `bits`. Lane 0 has what is `after`."""
    lane = array.thread.lane
    wraps = apply("eq", lane, 0)
    neighbour = (lane + 1) % WARP
    has_parts = not bits.equals(0)
    moved = []
    for own, following in zip(vectors, [*vectors[1:], after], strict=True):
        offered = (select(wraps, following[i], own[i]) for i in range(whole + has_parts))
        both = [*own, *(instructions.shuffle(word, "idx", neighbour) for word in offered)]
        if array.size < 4:  # The word holds less than a word of the row.
            both = [both[0] | both[1] << 8 * array.size] * 2
        moved.append(_window(both, whole, bits, len(own)))
    return moved


def _address(array: Memory, start: Value, place: VectorPlace) -> Address:
    return array.at(start + place.base * array.width, place.offset * array.width)


def _load_elements(array: Memory, first: Address, guards: Sequence[Value]) -> Words:
    size = array.bits // 8
    parts = [instructions.load(first + i * size, size, on) for i, on in enumerate(guards)]
    return words.join(parts, array.bits)


def _store_elements(array: Memory, first: Address, vector: Words, guards: Sequence[Value]) -> None:
    size = array.bits // 8
    for i, guard in enumerate(guards):
        instructions.store(first + i * size, size, words.part(vector, i, array.bits), guard)


@dataclasses.dataclass(frozen=True)
class Source:
    """An aligned vector of memory. Where it may be cut short, `left` elements may be read."""

    address: Address
    is_needed: Value
    left: Value | None = None


def sources(array: Memory, start: Value, end: Value, exists: Value, tile: Tile) -> list[Source]:
    """The vectors that hold a tile, and last the one that lane 0 reads after them.

    Nothing is read from element `end` on, which is the row's end or later.
    """
    thread = array.thread
    width = array.width
    length = thread.kernel.problem.length
    skew = start % width
    last = tile.places[-1]
    beyond = VectorPlace(last.base, last.offset + WARP, TRUE if tile.is_plain else values.FALSE)
    reads_beyond = apply("eq", thread.lane, 0) & apply("ne", skew, 0)
    found = []
    for u, place in enumerate([*tile.places, beyond]):
        is_needed = exists & tile.is_used & (reads_beyond if place is beyond else TRUE)
        if not place.inside.equals(True):
            is_needed &= place.number * width < skew + length
        # A row's end lies in the aligned vector of its last place, or in the one after that.
        may_end = place.is_partial or (u and tile.places[u - 1].near_end)
        left = end - start + skew - place.number * width if may_end else None
        found.append(Source(_address(array, start - skew, place), is_needed, left))
    return found


def _realigned(array: Memory, start: Value, vectors: list[Words]) -> list[Words]:
    """The row's own vectors, from those at its `sources`."""
    *own, after = vectors
    skew = start % array.width
    if skew.equals(0):
        return own
    count = len(after)

    def shifted(whole: int, bits: Value) -> list[Value]:
        return [word for vector in _shifted(array, own, after, whole, bits) for word in vector]

    flat = _for_each_shift(array, skew, shifted, count * len(own))
    return [flat[at : at + count] for at in range(0, len(flat), count)]


def cut_out(
    array: Memory, start: Value, pairs: Sequence[Words], replace: Callable[[list[Words]], None]
) -> None:
    """Unless the row is aligned, hands on its own vectors, each from the two that it lies in."""

    def cut(whole: int, bits: Value) -> list[Value]:
        if whole or not bits.equals(0):
            replace([_window(both, whole, bits, len(both) // 2) for both in pairs])
        return []

    _for_each_shift(array, start % array.width, cut)


def _load_whole(array: Memory, source: Source) -> Words:
    is_whole = TRUE if source.left is None else source.left >= array.width
    return instructions.load(source.address, array.size, source.is_needed & is_whole)


def _or_cut_short(array: Memory, source: Source, whole: Words) -> Words:
    left = source.left
    if left is None:
        return whole

    def elements() -> Words:
        guards = [apply("gt", left, i) for i in range(array.width - 1)]
        return _load_elements(array, source.address, [*guards, values.FALSE])

    return values.update_if(source.is_needed & (left < array.width), elements, whole)


def start_load(array: Memory, start: Value, exists: Value, tile: Tile) -> Callable[[], list[Words]]:
    """Issues a tile's loads. The function that it returns waits for them, and gives the vectors.

    Past a row's end they hold the next row's values, which nothing uses.
    """
    if tile.is_stub:
        (place,) = tile.places
        guards = [exists & inside for inside in array.thread.in_row([place])]
        size = array.bits // 8
        first = _address(array, start, place)
        parts = [instructions.load(first + i * size, size, on) for i, on in enumerate(guards)]
        return lambda: [words.join(parts, array.bits)]
    found = [(s, _load_whole(array, s)) for s in sources(array, start, array.end, exists, tile)]

    def vectors() -> list[Words]:
        return _realigned(array, start, [_or_cut_short(array, *each) for each in found])

    return vectors


def _store_seam(
    array: Memory, address: Address, stretch: int, vector: Words, whole: int, bits: Value
) -> None:
    """Stores the end of a warp's stretch at `address`, and its start `stretch` bytes before that.

    The start is the vector's last `whole` words and `bits` bits.
    """
    size = array.bits // 8
    has_parts = not bits.equals(0)
    split = len(vector) - whole  # In words, but for the bits.

    def store_words(address: Address, first: int, stop: int) -> None:
        while first < stop:
            count = next(n for n in (4, 2, 1) if first % n == 0 and first + n <= stop)
            instructions.store(address + 4 * first, 4 * count, vector[first : first + count])
            first += count

    store_words(address, 0, split - has_parts)
    store_words(address + -stretch, split, len(vector))
    per_word = min(array.size, 4) // size if has_parts else 0
    for k in range(per_word):
        i = (split - 1) * per_word + k
        part = words.part(vector, i, array.bits)
        is_end = bits < (per_word - k) * array.bits if k else TRUE
        instructions.store(address + i * size, size, part, is_end)
        instructions.store(address + (i * size - stretch), size, part, is_end ^ TRUE)


def store(array: Memory, start: Value, exists: Value, tile: Tile, vectors: list[Words]) -> None:
    thread = array.thread
    width = array.width
    length = thread.kernel.problem.length
    if tile.is_stub:
        (place,) = tile.places
        guards = [exists & inside for inside in thread.in_row([place])]
        _store_elements(array, _address(array, start, place), vectors[0], guards)
        return
    # The elements before the first aligned address.
    head = (thread.index(width) - start % width) % width
    last = tile.places[-1]
    stretch = WARP * len(vectors) * width
    is_inside = all(place.inside.equals(True) and not place.is_partial for place in tile.places)

    def store_moved(whole: int, bits: Value) -> list[Value]:
        moved = _shifted(array, vectors, vectors[0], whole, bits)
        is_moved = whole or not bits.equals(0)
        # The last lane's last vector is completed by the stretch's head, which lane 0 gives it.
        at_seam = apply("eq", thread.lane, WARP - 1) if is_moved else values.FALSE
        for place, vector in zip(tile.places, moved, strict=True):
            guard = exists & (at_seam ^ TRUE) if place is last else exists
            if not is_inside:
                guard &= (place.number + 1) * width + head < length + 1
            instructions.store(_address(array, start + head, place), array.size, vector, guard)
        if is_moved:
            is_whole = TRUE if is_inside else last.number < length // width
            with when(exists & at_seam & is_whole):
                address = _address(array, start + head, last)
                _store_seam(array, address, stretch * array.bits // 8, moved[-1], whole, bits)
        return []

    _for_each_shift(array, head, store_moved)
    if not is_inside:
        _store_ragged(array, start, exists, tile, vectors, head)


def _store_ragged(
    array: Memory, start: Value, exists: Value, tile: Tile, vectors: list[Words], head: Value
) -> None:
    """In the warp where a row ends: the elements before and after its aligned vectors."""
    thread = array.thread
    width = array.width
    length = thread.kernel.problem.length
    first = tile.places[0].number - thread.index(thread.lane)
    is_ragged = exists & (first + WARP * len(vectors) >= length // width + 1)
    # The row's first element after the last aligned vector that was stored.
    tail = (thread.index(length) - head) // width * width + head
    for u, place in enumerate(tile.places):
        position = place.number * width
        holds_head = apply("eq", thread.lane, 0) if u == 0 else values.FALSE
        holds_tail = position + width >= tail + 1 if place.near_end else values.FALSE
        if u and not place.near_end:
            continue
        with when(is_ragged & place.inside & (holds_head | holds_tail)):
            guards = [
                inside & ((holds_head & apply("gt", head, i)) | (position + i >= tail))
                for i, inside in enumerate(thread.in_row([place]))
            ]
            _store_elements(array, _address(array, start, place), vectors[u], guards)
