"""Keeping main memory busy while a row is swept in the cache."""

from __future__ import annotations

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends.llvm.emitter.item import Coordinates, Item
from pallas_reduce._src.backends.llvm.emitter.vectors import INDEX

_LINE = 64
import os
_LEAD_BYTES = int(os.environ.get("LEAD", 2048))
MODE = os.environ.get("PF", "or")


def ahead_of(item: Item, sweep: int, at: Coordinates, width: int) -> None:
    """Asks for this vector's share of the lines that are needed next.

    The requests for a bundle's bytes are spread evenly over all its sweeps. Those for operands end
    with the first sweep, which reads them, and those for results with the last.
    """
    if len(item.extents) > 1:
        return
    b = item.b
    sweeps = len(item.graph.sweeps)
    rows_before = b.plus(0, item.place, item.size)
    swept = b.plus(b.add(rows_before, at[item.last]), sweep, item.bundle * item.size)
    # From this row's first element.
    progress = b.sub(b.udiv(swept, INDEX(sweeps)), rows_before)
    early = item.bundle * item.size * (sweeps - 1) // sweeps
    leads = [(x, early) for x in item.operands.values()] * ("o" in MODE) + [(y, 0) for y in item.results] * ("r" in MODE)
    for view, lead in leads:
        if not view.is_streamed or dtypes.bits(view.dtype) < 8:
            continue
        size = view.dtype.itemsize
        # The parts of an array lie between its rows.
        later = (view.part.count - 1) * (item.bundle * item.size + _LEAD_BYTES // size)
        address = b.at(view.base, b.add(b.plus(view.start, lead, 1), b.plus(progress, later)), size)
        for line in range(0, -(-width * size // sweeps), _LINE):
            b.prefetch(b.at(address, _LEAD_BYTES + line))
