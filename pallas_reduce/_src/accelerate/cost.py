"""Whether a cluster is worth a kernel. It counts the bytes that cross memory.

Going forward, XLA reads most rows once, as a kernel does, and it also folds slices, transposes and
arithmetic into that read. So a kernel may force no array into memory unless it saves as much. The
gain is mostly in the backward pass. docs/accelerate.md has the measurements behind these rules.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

from pallas_reduce._src.accelerate import kinds, recipes
from pallas_reduce._src.accelerate.flow import Site
from pallas_reduce._src.accelerate.spaces import Space, View, spanned
from pallas_reduce._src.accelerate.storage import Storage
from pallas_reduce._src.accelerate.translation import Translation, Viewed
from pallas_reduce._src.ir import dtypes

_SHORTEST_ROW = 8
# From here on, XLA reads a row again for each round of reductions.
_LONG_ROW = 32768
# Moving this much takes far less time than launching a kernel does.
_NEGLIGIBLE_BYTES = 256 * 1024
# Of a cluster's own bytes. It leaves room for a mask that several heads share.
_SLACK = 1 / 16
# The elements that the threads of a warp hold at once.
_WARP_ELEMENTS = 256


class Use(enum.Enum):
    """When a cluster runs as a kernel."""

    ALWAYS = enum.auto()
    WHEN_DIFFERENTIATED = enum.auto()


class NoGainError(Exception):
    """The message says why a cluster is left to XLA."""


def check_rows(space: Space) -> None:
    if space.length < _SHORTEST_ROW:
        raise NoGainError(f"its rows have fewer than {_SHORTEST_ROW} values")
    if space.length == space.size and len(space.shape) > 1:
        raise NoGainError("it reduces a whole array, which has to be read again afterwards")


def check_rounds(rounds: dict[Site, int], waiting_rows: bool) -> None:
    """`waiting_rows` says whether a result of full size follows a reduction."""
    if max(rounds.values(), default=0) < 2 and not waiting_rows:
        raise NoGainError("XLA reads its operands once, too")


def order_of(found: Translation) -> tuple[int, ...]:
    """The space's dimensions as the largest operand has them in memory, if that keeps the row's."""
    space = found.space
    largest = max(found.operands, key=lambda x: kinds.size_in_bytes(x.atom))
    dims = spanned(largest.view)
    keeps_rows = tuple(d for d in dims if space.is_reduced[d]) == space.axes
    draws = any(step.action is recipes.draw for step in found.recipe.steps)
    return (
        dims
        if keeps_rows and space.is_full(largest.view) and not draws
        else tuple(range(len(space.shape)))
    )


def _is_in_order(view: View, order: Sequence[int]) -> bool:
    dims = spanned(view)
    return dims == tuple(d for d in order if d in dims)


def _is_needed_as_it_lies(storage: Storage, found: Translation, y: Viewed) -> bool:
    """Whether something reads a result from memory, in the layout that the kernel gives it."""
    order = order_of(found)
    if _is_in_order(y.view, order):
        arrays = [x.atom for x in (*found.operands, *found.results)]
        return storage.is_read(y.atom) or storage.is_join(y.atom, stored=arrays)
    readers = storage.flow.readers(y.atom)
    return y.atom not in storage.flow.returned and all(
        site.name == "transpose"
        and _is_in_order(tuple(y.view[d] for d in site.eqn.params["permutation"]), order)
        and storage.is_read(site.eqn.outvars[0])
        for site in readers
    )


def _forced(storage: Storage, found: Translation) -> list[Viewed]:
    """The arrays that would be in memory only for the kernel's sake."""
    order = order_of(found)
    operands = [
        x for x in found.operands if not (_is_in_order(x.view, order) and storage.is_stored(x.atom))
    ]
    # Equal results are written once.
    by_step: dict[int, list[Viewed]] = {}
    for y, (step, is_row) in zip(found.results, found.recipe.results, strict=True):
        if is_row:
            by_step.setdefault(step, []).append(y)
    return operands + [
        equal[0]
        for equal in by_step.values()
        if not any(_is_needed_as_it_lies(storage, found, y) for y in equal)
    ]


def _weights(found: Translation) -> list[Viewed]:
    """The operands whose gradients are rows that are summed."""
    space = found.space
    floats = (x for x in found.operands if dtypes.is_float(x.atom.aval.dtype))
    return [x for x in floats if space.is_row(x.view) and not space.is_full(x.view)]


def _full_bytes(arrays: Sequence[Viewed], space: Space) -> int:
    return sum(kinds.size_in_bytes(x.atom) for x in arrays if space.is_full(x.view))


def _is_combined(found: Translation) -> bool:
    """Whether it reads several arrays of floats at full size."""
    floats = [x for x in found.operands if dtypes.is_float(x.atom.aval.dtype)]
    return sum(found.space.is_full(x.view) for x in floats) > 1


def _added_going_back(storage: Storage, found: Translation, x: Viewed) -> int:
    """The cotangent of a forced array is usually forced too."""
    there_and_back = 2 * kinds.size_in_bytes(x.atom)
    if storage.is_drawn(x.atom):
        return -there_and_back  # XLA then stores the mask too.
    # XLA writes the cotangents of these slices in any case, before it joins them.
    if storage.is_slice(x.atom) and _is_combined(found):
        return 0
    return there_and_back


def _saved_going_back(found: Translation, rounds: dict[Site, int]) -> int:
    """What XLA's backward pass moves beyond a kernel's.

    It scatters each pick into float32 zeros. It reads two rows again for each weight's gradient,
    and also where it combines several arrays.
    """
    space = found.space
    picks = sum(site.name == "gather" for site in rounds)
    rereads = len(_weights(found)) + (1 if _is_combined(found) else 0)
    return picks * 2 * 4 * space.size + rereads * 2 * _full_bytes(found.operands, space)


def use_of(storage: Storage, found: Translation, rounds: dict[Site, int]) -> Use:
    space = found.space
    if any(site.name == "row_map" for site in rounds):  # There is a kernel here already.
        return Use.ALWAYS
    read = _full_bytes(found.operands, space)
    written = _full_bytes(found.results, space)
    forced = _forced(storage, found)
    extra = 2 * sum(kinds.size_in_bytes(x.atom) for x in forced)
    if any(storage.is_statistic_of(x.atom, space.size) for x in found.operands):
        extra += read  # XLA can take that reduction and these in one read.
    # However small it is, a copy of a slice is a launch of its own.
    is_copied = _full_bytes([x for x in forced if storage.is_slice(x.atom)], space) > 0
    allowed = max(_SLACK * (read + written), 0 if is_copied else _NEGLIGIBLE_BYTES)

    is_last_axis = order_of(found)[-len(space.axes) :] == space.axes
    if not (written and is_last_axis and space.length < _LONG_ROW):
        reads = max(rounds.values()) + (1 if written else 0)
        allowed += (reads - 1) * read
    if extra <= allowed:
        return Use.ALWAYS
    extra += sum(_added_going_back(storage, found, x) for x in forced)
    if extra <= allowed + _saved_going_back(found, rounds):
        return Use.WHEN_DIFFERENTIATED
    largest = max(forced, key=lambda x: kinds.size_in_bytes(x.atom)).atom.aval
    raise NoGainError(
        f"a kernel would put {largest.dtype.name}{list(largest.shape)} in memory, and XLA need not"
    )


def _summed_in_the_row(space: Space, view: View) -> int:
    """About how many terms of a weight's gradient a kernel adds up within one row."""
    dims = spanned(view)
    last = len(space.shape) - 1
    if last not in space.axes:
        return 1
    tail = [last]
    while tail[-1] - 1 in space.axes and (tail[-1] - 1 in dims) == (last in dims):
        tail.append(tail[-1] - 1)
    run = space.count(tail)
    if last not in dims:
        return math.gcd(run, _WARP_ELEMENTS)
    is_periodic = set(dims) & set(space.axes) == set(tail) and run <= 16 * math.gcd(run, 8)
    return max(space.length // run // 8, 1) if is_periodic else 1


def _partial_sum_bytes(space: Space, weights: Sequence[Viewed]) -> int:
    """A kernel adds up gradients only over the rows that all of its weights are shared by."""
    varied = {d for x in weights for d in spanned(x.view)}
    rows = space.count(d for d in space.batch_axes if d not in varied)
    spaces = ((space.of_value(x.atom.aval.shape, x.view), x.view) for x in weights)
    counts = (own.size // rows // _summed_in_the_row(own, view) for own, view in spaces)
    return 2 * 4 * sum(n for n, x in zip(counts, weights, strict=True) if n > kinds.size(x.atom))


def weight_to_exclude(found: Translation) -> Viewed | None:
    """Returns the weight that keeps a kernel from summing its gradients, or None.

    A kernel sums the gradients of weights only over the rows that share every weight. So one weight
    that varies from row to row makes all partial sums nearly as large as the rows themselves.
    """
    weights = _weights(found)
    space = found.space
    if _partial_sum_bytes(space, weights) <= max(space.size, _NEGLIGIBLE_BYTES):
        return None
    return min(weights, key=lambda x: _partial_sum_bytes(space, [y for y in weights if y is not x]))
