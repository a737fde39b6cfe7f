"""From a traced row program and its operands to results."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jax import Array, lax

from pallas_reduce._src import compat
from pallas_reduce._src.compat import probes
from pallas_reduce._src.primitive.call import (
    Call,
    common_space,
    conform,
    one_axis_error,
    with_varying,
)
from pallas_reduce._src.primitive.row_map import row_map
from pallas_reduce._src.program.forms import Form, form_of
from pallas_reduce._src.program.program import Program


def _check_axes(program: Program, axes: tuple[int, ...]) -> None:
    for seen in (*program.closed.in_avals, *program.closed.out_avals):
        has_a_place = bool(axes) if form_of(seen) is Form.STACK else len(axes) == 1
        if program.is_packed(seen) and not has_a_place:
            raise one_axis_error(program, axes)


def bind(
    program: Program,
    operands: Sequence[Array],
    axes: tuple[int, ...],
    *,
    backend: str,
    across: tuple[Hashable, ...] = (),
    summed: Sequence[tuple[int, ...]] | None = None,
    has_tables: bool = False,
) -> list[Array]:
    """Maps a program over rows, as one call. Results have the rank of the largest operand.

    Args:
      operands: one for each of the program's. They broadcast together as in NumPy.
      axes: the dimensions that make up a row, in ascending order.
      across: the axes of an enclosing `shard_map` along which the row continues.
      summed: for each result, the dimensions that it is summed over. The default is none.
      has_tables: whether the first dimension counts the entries of operands that the program looks
        up. The results then have size 1 along it.
    """
    probes.withdraw_failing_rules()
    rank = max(x.ndim for x in operands)
    operands = [lax.expand_dims(x, range(rank - x.ndim)) for x in operands]
    closed = program.closed
    _check_axes(program, axes)
    ignored = [axes if program.is_packed(seen) else () for seen in closed.in_avals]
    if has_tables:
        ignored = [(0, *dims) for dims in ignored]
    space = common_space(program.name, operands, ignored)
    rows_vary = compat.varying_axes(space).union(across)
    summed = [()] * len(closed.out_avals) if summed is None else summed
    typed = compat.with_varying_axes(space, rows_vary)
    call = Call(program, axes, typed, tuple(summed), backend, across)

    def conformed(x: Array, seen: compat.Aval) -> Array:
        varying = rows_vary.difference(across) if form_of(seen).is_per_row else rows_vary
        return conform(with_varying(x, varying, program.name, across), call.type_of(seen, x.shape))

    return row_map(call, [conformed(*pair) for pair in zip(operands, closed.in_avals, strict=True)])
