"""Which arrays of a GPU kernel are sure to start on a 256-byte boundary.

XLA hands a kernel a slice of a buffer without copying it, and lets it write into one, whatever the
slice's offset. Mosaic refuses the launch unless that is a multiple of 256 bytes. A barrier makes
XLA copy the slice, and costs nothing on an array that is none. So in doubt, an array counts as
unaligned.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from jax.extend.core import Literal

from pallas_reduce._src import compat, dtypes
from pallas_reduce._src.primitive.call import mesh_axes
from pallas_reduce._src.primitive.dataflow import Body, Buffer, Use

_BOUNDARY_BITS = 8 * 256
# These write a buffer of their own.
_FRESH = ("row_map", "dot_general")
# XLA may turn a slice of their result into a slice of an operand, at another offset.
_SHIFTING = ("concatenate", "pad", "stack")


def _local_shape(aval: compat.Aval) -> tuple[int, ...]:
    cuts = mesh_axes(compat.mesh_axes_of(aval.sharding.spec), aval.ndim)
    devices = (math.prod(aval.sharding.mesh.shape[name] for name in names) for names in cuts)
    return tuple(size // count for size, count in zip(aval.shape, devices, strict=True))


def _bits(aval: compat.Aval) -> int:
    """The size of one device's share, or 0 for what is not an array of numbers."""
    if not compat.is_numeric_array(aval):
        return 0
    return math.prod(_local_shape(aval)) * dtypes.bits(aval.dtype)


def _on_boundary(aval: compat.Aval, starts: Iterable[tuple[int, int]]) -> bool:
    """Whether each (dimension, index) lies at a boundary. An index of 1 stands for any index."""
    if not compat.is_numeric_array(aval):
        return False
    shape = _local_shape(aval)
    width = dtypes.bits(aval.dtype)
    return all(i * math.prod(shape[d + 1 :]) * width % _BOUNDARY_BITS == 0 for d, i in starts)


def _window_on_boundary(whole: compat.Aval, window: compat.Aval, starts: Sequence[object]) -> bool:
    moving = []
    for d, (size, start) in enumerate(zip(window.shape, starts, strict=False)):
        room = whole.shape[d] - size
        moving.append((d, min(int(start.val) if isinstance(start, Literal) else 1, room)))
    return _on_boundary(whole, moving)


def _reads_on_boundary(eqn: compat.Equation) -> bool:
    """False for a slice that may start off a boundary of its operand."""
    params = eqn.params
    whole = eqn.invars[0].aval
    match eqn.primitive.name:
        case "slice":
            return _on_boundary(whole, enumerate(params["start_indices"]))
        case "dynamic_slice":
            return _window_on_boundary(whole, eqn.outvars[0].aval, eqn.invars[1:])
        case "gather":
            return _on_boundary(
                whole, [(d, 1) for d in params["dimension_numbers"].start_index_map]
            )
        case "split":
            starts = itertools.accumulate(params["sizes"][:-1])
            return _on_boundary(whole, [(params["axis"], start) for start in starts])
        case "unstack":
            return _on_boundary(whole, [(params["axis"], 1)])
    return True


def _writes_on_boundary(eqn: compat.Equation) -> bool:
    """False for an update that may start off a boundary of its target."""
    if eqn.primitive.name == "dynamic_update_slice":
        return _window_on_boundary(eqn.invars[0].aval, eqn.invars[1].aval, eqn.invars[2:])
    if eqn.primitive.name == "scatter":
        dims = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
        return _on_boundary(eqn.invars[0].aval, [(d, 1) for d in dims])
    # Arrays that are updated through references are not followed here.
    return eqn.primitive.name != "swap"


def _stays_a_loop(use: Use) -> bool:
    """XLA passes whole buffers to a loop, but it inlines one of a single step."""
    params = use.eqn.params
    return use.name == "scan" and params["length"] > 1 and int(params["unroll"]) == 1


def _is_odd_step(outer: Buffer, inner: Buffer) -> bool:
    """Whether a scan's steps are slices of `outer` that do not all start at a boundary."""
    return _bits(outer.aval) > _bits(inner.aval) and _bits(inner.aval) % _BOUNDARY_BITS != 0


def unaligned_sources(body: Body, found: set[Buffer]) -> None:
    """Adds the buffers that may be slices off a boundary. `found` has the arguments that are."""
    for use in body.uses:
        # XLA removes `x * 1` and its like, so any result may be an operand of its size or larger.
        largest = max((_bits(x.aval) for x in use.operands if x in found), default=-1)
        for inner in use.bodies:
            for outer, argument in zip(use.operands[::-1], inner.arguments[::-1], strict=False):
                is_inlined = not _stays_a_loop(use) and largest >= _bits(argument.aval)
                if is_inlined or _is_odd_step(outer, argument):
                    found.add(argument)
            unaligned_sources(inner, found)
        if use.name in _FRESH or _stays_a_loop(use) or not use.operands:
            continue
        is_opaque = use.name in _SHIFTING or use.name == "get" or bool(use.bodies)
        if is_opaque or not _reads_on_boundary(use.eqn):
            found.update(use.results)
        found.update(y for y in use.results if largest >= _bits(y.aval))


def unaligned_targets(body: Body, found: set[Buffer]) -> None:
    """Adds the buffers that may be written into a slice off a boundary."""
    for use in reversed(body.uses):
        sizes = {_bits(y.aval) for y in use.results if y in found}
        for inner in use.bodies:
            for outer, result in zip(use.results, inner.results, strict=False):
                if _is_odd_step(outer, result) or (outer in found and not _stays_a_loop(use)):
                    found.add(result)
            unaligned_targets(inner, found)
            if not _stays_a_loop(use):
                sizes.update(_bits(x.aval) for x in inner.arguments if x in found)
        if not _writes_on_boundary(use.eqn):
            found.update(use.operands[1:])
        if use.name not in _FRESH:
            found.update(x for x in use.operands if _bits(x.aval) in sizes)
