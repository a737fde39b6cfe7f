"""Keeping main memory busy while a row is swept in the cache."""

from __future__ import annotations

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends.llvm.emitter.item import Coordinates, Item
from pallas_reduce._src.backends.llvm.emitter.vectors import INDEX
from pallas_reduce._src.plan.problem import cdiv, strides

_LEAD_BYTES = 8192
# A busy processor drops requests, so each line is asked for more than once. Narrow values keep the
# arithmetic units busier, and leave less room for that.
_BYTES_A_REQUEST = 16
_NARROW_BYTES_A_REQUEST = 32


def ahead_of(item: Item, sweep: int, at: Coordinates, width: int) -> None:
    """Asks for this vector's share of the lines that are needed next.

    The requests for a bundle's bytes are spread evenly over all its sweeps. Those for operands end
    with the first sweep, which reads them, and those for results with the last.
    """
    b = item.b
    dense = dict(zip(item.extents, strides(list(item.extents.values())), strict=True))
    sweeps = len(item.graph.sweeps)
    values = item.bundle * item.size
    # From this row's first value. Each term is simple enough to become a running address.
    progress = b.plus(sweep * values // sweeps, item.place, cdiv(item.size, sweeps) - item.size)
    progress = b.add(progress, b.udiv(item.offset(INDEX(0), dense, at), INDEX(sweeps)))
    leads = [(x, values * (sweeps - 1) // sweeps) for x in item.operands.values()]
    for view, lead in [*leads, *((y, 0) for y in item.results)]:
        is_dense = all(view.strides[d] == dense[d] for d in dense if item.extents[d] > 1)
        if not (view.is_streamed and is_dense) or dtypes.bits(view.dtype) < 8:
            continue
        size = view.dtype.itemsize
        lead += _LEAD_BYTES // size
        if view.part.count > 1:  # The other parts lie in between, so it goes by whole rows.
            lead += cdiv(lead, item.size) * item.size * (view.part.count - 1)
        address = b.at(view.base, b.plus(b.add(view.start, progress), lead), size)
        step = _BYTES_A_REQUEST if size >= 4 else _NARROW_BYTES_A_REQUEST
        for offset in range(0, cdiv(width * size, sweeps), step):
            b.prefetch(b.at(address, offset))
