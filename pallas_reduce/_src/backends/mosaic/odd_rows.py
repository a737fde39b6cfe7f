"""Aligned vector accesses for rows that start and end anywhere.

Memory is touched in aligned vectors. Lanes then pass words to their neighbours, so that a thread's
vector `k` holds the row's elements from `k * width` on, wherever the row lies. Only the ends of a
warp's stretch, and of the row, move element by element.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from pallas_reduce._src.backends.mosaic import instructions, words
from pallas_reduce._src.backends.mosaic.geometry import Spot, Tile
from pallas_reduce._src.backends.mosaic.values import TRUE, Value, apply, select, update_if, when
from pallas_reduce._src.backends.mosaic.words import Words
from pallas_reduce._src.plan.schedules import WARP

if TYPE_CHECKING:
    from pallas_reduce._src.backends.mosaic.access import Array


def _shifted(array: Array, vectors: list[Words], after: Words, by: Value) -> list[Words]:
    """Moves a warp's stretch `by` elements down. Lane 0 holds what comes `after` it."""
    lane, moved = array.thread.lane, []
    wraps, neighbour = apply("eq", lane, 0), (lane + 1) % WARP
    for own, following in zip(vectors, [*vectors[1:], after], strict=True):
        offered = (select(wraps, b, a) for a, b in zip(own, following, strict=True))
        next_vector = [instructions.shuffle(word, "idx", neighbour) for word in offered]
        moved.append(words.window(own, next_vector, by, array.bits))
    return moved


def _elements(array: Array, start: Value, spot: Spot) -> list[instructions.Address]:
    first = array.at(start + spot.base * array.width, spot.offset * array.width)
    return [first + i * array.bits // 8 for i in range(array.width)]


def _load_elements(array: Array, start: Value, spot: Spot) -> Words:
    places = zip(_elements(array, start, spot), array.thread.in_row([spot]), strict=True)
    return words.join([instructions.load(p, array.bits // 8, on) for p, on in places], array.bits)


def load(array: Array, start: Value, exists: Value, tile: Tile) -> list[Words]:
    thread, width = array.thread, array.width
    length, skew = thread.kernel.problem.length, start % width

    def aligned(spot: Spot, guard: Value) -> Words:
        if not tile.is_plain:
            guard &= (spot.number + 1) * width < skew + (length + 1)
        return instructions.load(_elements(array, start - skew, spot)[0], array.size, guard)

    vectors = [aligned(spot, exists) for spot in tile.spots]
    first_loose = length // width
    if not skew.equals(0):
        beyond = Spot(tile.spots[-1].base, tile.spots[-1].offset + WARP)
        after = aligned(beyond, exists & apply("eq", thread.lane, 0))
        vectors, first_loose = _shifted(array, vectors, after, skew), first_loose - 1

    for u, spot in enumerate(tile.spots):
        if spot.is_partial or (spot.near_end and not skew.equals(0)):
            loose = exists & (spot.number >= first_loose) & spot.inside
            reload = functools.partial(_load_elements, array, start, spot)
            vectors[u] = update_if(loose, reload, vectors[u])
    return vectors


def store(array: Array, start: Value, exists: Value, tile: Tile, vectors: list[Words]) -> None:
    thread, width = array.thread, array.width
    length, last = thread.kernel.problem.length, len(vectors) - 1
    # The elements before the first aligned address.
    head = (thread.index(width) - start % width) % width
    is_skewed = not head.equals(0)
    moved = _shifted(array, vectors, vectors[-1], head) if is_skewed else vectors

    for u, spot in enumerate(tile.spots):
        # Whether the aligned vectors that start in this one, and in the one before, are stored.
        own = thread.lane < WARP - 1 if is_skewed and u == last else TRUE
        previous = thread.lane >= 1 if is_skewed and u == 0 else TRUE
        if not tile.is_plain:
            own &= (spot.number + 1) * width + head < length + 1
            previous &= spot.number * width + head < length + 1
        place = _elements(array, start + head, spot)[0]
        instructions.store(place, array.size, moved[u], exists & own)

        if spot.is_partial or (is_skewed and (spot.near_end or u in (0, last))):
            low = select(previous, head, thread.index(0))
            high = select(own, head, thread.index(width))
            with when(exists & (low < high) & spot.inside):
                places = zip(_elements(array, start, spot), thread.in_row([spot]), strict=True)
                for i, (place, inside) in enumerate(places):
                    loose = (thread.index(i) - low < high - low) & inside
                    part = words.part(vectors[u], i, array.bits)
                    instructions.store(place, array.bits // 8, part, loose)
