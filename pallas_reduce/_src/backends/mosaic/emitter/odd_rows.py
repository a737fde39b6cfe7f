"""Aligned vector accesses for rows that start and end anywhere.

Memory is touched in aligned vectors. Lanes then pass words to their neighbours, so that a thread's
vector `k` holds the row's elements from `k * width` on, wherever the row lies. Only the ends of a
warp's stretch, and of the row, move element by element.
"""

from __future__ import annotations

import functools
from typing import Protocol

from pallas_reduce._src.backends.mosaic.emitter import instructions, words
from pallas_reduce._src.backends.mosaic.emitter.geometry import Thread, Tile, VectorPlace
from pallas_reduce._src.backends.mosaic.emitter.values import (
    TRUE,
    Value,
    apply,
    select,
    update_if,
    when,
)
from pallas_reduce._src.backends.mosaic.emitter.words import Words
from pallas_reduce._src.backends.mosaic.planner.kernel import WARP


class Memory(Protocol):
    """What this file needs of an array in global memory."""

    thread: Thread
    bits: int  # Of one element.
    width: int  # The elements of one vector.
    size: int  # Its bytes.

    def at(self, offset: Value, known: int = 0) -> instructions.Address: ...


def _shifted(array: Memory, vectors: list[Words], after: Words, by: Value) -> list[Words]:
    """Moves a warp's stretch `by` elements down. Lane 0 holds what comes `after` it."""
    lane = array.thread.lane
    moved = []
    wraps = apply("eq", lane, 0)
    neighbour = (lane + 1) % WARP
    for own, following in zip(vectors, [*vectors[1:], after], strict=True):
        offered = (select(wraps, b, a) for a, b in zip(own, following, strict=True))
        next_vector = [instructions.shuffle(word, "idx", neighbour) for word in offered]
        moved.append(words.window(own, next_vector, by, array.bits))
    return moved


def _elements(array: Memory, start: Value, place: VectorPlace) -> list[instructions.Address]:
    first = array.at(start + place.base * array.width, place.offset * array.width)
    return [first + i * array.bits // 8 for i in range(array.width)]


def _load_elements(array: Memory, start: Value, place: VectorPlace) -> Words:
    addresses = zip(_elements(array, start, place), array.thread.in_row([place]), strict=True)
    return words.join(
        [instructions.load(p, array.bits // 8, on) for p, on in addresses], array.bits
    )


def load(array: Memory, start: Value, exists: Value, tile: Tile) -> list[Words]:
    thread = array.thread
    width = array.width
    length = thread.kernel.problem.length
    skew = start % width

    def aligned(place: VectorPlace, guard: Value) -> Words:
        if not tile.is_plain:
            guard &= (place.number + 1) * width < skew + (length + 1)
        return instructions.load(_elements(array, start - skew, place)[0], array.size, guard)

    vectors = [aligned(place, exists) for place in tile.places]
    first_ragged = length // width
    if not skew.equals(0):
        beyond = VectorPlace(tile.places[-1].base, tile.places[-1].offset + WARP)
        after = aligned(beyond, exists & apply("eq", thread.lane, 0))
        vectors = _shifted(array, vectors, after, skew)
        first_ragged = first_ragged - 1

    for u, place in enumerate(tile.places):
        if place.is_partial or (place.near_end and not skew.equals(0)):
            is_ragged = exists & (place.number >= first_ragged) & place.inside
            reload = functools.partial(_load_elements, array, start, place)
            vectors[u] = update_if(is_ragged, reload, vectors[u])
    return vectors


def store(array: Memory, start: Value, exists: Value, tile: Tile, vectors: list[Words]) -> None:
    thread = array.thread
    width = array.width
    length = thread.kernel.problem.length
    last = len(vectors) - 1
    # The elements before the first aligned address.
    head = (thread.index(width) - start % width) % width
    is_skewed = not head.equals(0)
    moved = _shifted(array, vectors, vectors[-1], head) if is_skewed else vectors

    for u, place in enumerate(tile.places):
        # Whether the aligned vectors that start in this one, and in the one before, are stored.
        own = thread.lane < WARP - 1 if is_skewed and u == last else TRUE
        previous = thread.lane >= 1 if is_skewed and u == 0 else TRUE
        if not tile.is_plain:
            own &= (place.number + 1) * width + head < length + 1
            previous &= place.number * width + head < length + 1
        address = _elements(array, start + head, place)[0]
        instructions.store(address, array.size, moved[u], exists & own)

        if place.is_partial or (is_skewed and (place.near_end or u in (0, last))):
            low = select(previous, head, thread.index(0))
            high = select(own, head, thread.index(width))
            with when(exists & (low < high) & place.inside):
                addresses = zip(_elements(array, start, place), thread.in_row([place]), strict=True)
                for i, (address, inside) in enumerate(addresses):
                    is_ragged = (thread.index(i) - low < high - low) & inside
                    part = words.part(vectors[u], i, array.bits)
                    instructions.store(address, array.bits // 8, part, is_ragged)
