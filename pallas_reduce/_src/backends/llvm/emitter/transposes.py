"""From short rows as they lie in memory to a vector for each position, and back.

All vectors have the same number of lanes, a power of two. There are as many as a row has values.
"""

from __future__ import annotations

from collections.abc import Sequence

from pallas_reduce._src.backends.llvm.emitter.vectors import Builder, Value


def _blended(b: Builder, vectors: Sequence[Value], sources: Sequence[int]) -> Value:
    """Lane i of `vectors[sources[i]]`, for each i."""
    lanes = len(sources)
    first, *others = sorted(set(sources))
    result = vectors[first]
    for other in others:
        chosen = [i + lanes * (source == other) for i, source in enumerate(sources)]
        result = b.shuffle(result, chosen, vectors[other])
    return result


def by_position(b: Builder, stored: Sequence[Value]) -> list[Value]:
    length = len(stored)
    lanes = stored[0].type.count
    if length % 2 == 0:  # The even positions are rows of half the length, and so are the odd ones.
        pairs = list(zip(stored[::2], stored[1::2], strict=True))
        even, odd = (
            by_position(b, [b.shuffle(x, range(half, 2 * lanes, 2), y) for x, y in pairs])
            for half in (0, 1)
        )
        return [x for pair in zip(even, odd, strict=True) for x in pair]
    # With an odd length, no two rows have the same position in the same lane.
    positions = []
    for position in range(length):
        places = range(position, lanes * length, length)
        sources = {place % lanes: place // lanes for place in places}
        mixed = _blended(b, stored, [sources[i] for i in range(lanes)])
        positions.append(b.shuffle(mixed, [place % lanes for place in places]))
    return positions


def as_stored(b: Builder, positions: Sequence[Value]) -> list[Value]:
    """The inverse of `by_position`."""
    length = len(positions)
    lanes = positions[0].type.count
    if length % 2 == 0:
        pairs = zip(as_stored(b, positions[::2]), as_stored(b, positions[1::2]), strict=True)
        zipped = [i // 2 + lanes * (i % 2) for i in range(2 * lanes)]
        return [
            b.shuffle(x, half, y) for x, y in pairs for half in (zipped[:lanes], zipped[lanes:])
        ]
    mixed = []
    for position, x in enumerate(positions):
        rows = {(position + row * length) % lanes: row for row in range(lanes)}
        mixed.append(b.shuffle(x, [rows[i] for i in range(lanes)]))
    starts = range(0, lanes * length, lanes)
    return [_blended(b, mixed, [(start + i) % length for i in range(lanes)]) for start in starts]
