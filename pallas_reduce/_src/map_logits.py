"""Mapping a Python function of one row over operands of which some are `Logits`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_reduce._src import compat, config, dtypes
from pallas_reduce._src.arguments import AxisName, Operand
from pallas_reduce._src.head.bind import bind
from pallas_reduce._src.head.logits import Logits
from pallas_reduce._src.map_rows import Rows, trace_row
from pallas_reduce._src.program.fold import is_row


def has_logits(operands: Sequence[Operand | None]) -> bool:
    return any(isinstance(x, Logits) for x in operands)


def _check(name: str, operands: Sequence[Operand], rows: Rows) -> None:
    last = len(rows.shape) - 1
    if rows.axes != (last,):
        raise ValueError(
            f"{name}: Logits can be reduced only over their classes, but axis names the axes"
            f" {rows.axes} of shape {rows.shape}. Pass axis=-1."
        )
    for x in operands:
        if isinstance(x, Logits) and x.shape[-1] != rows.local_length:
            raise ValueError(
                f"{name}: Logits of shape {x.shape} cannot be broadcast to {rows.local_length}"
                " classes. Compute their product, and pass it as an array."
            )


def _inputs(x: Operand | None) -> list[Operand]:
    """A bias is an input of its own."""
    if isinstance(x, Logits) and x.bias is not None:
        return [dataclasses.replace(x, bias=None), x.bias]
    return [] if x is None else [x]


def _as_seen(x: Operand, rows: Rows) -> jax.ShapeDtypeStruct:
    """Floats come in wide, so that no gradient is rounded before it is complete."""
    if isinstance(x, Logits):
        return jax.ShapeDtypeStruct((rows.length,), x.dtype)
    seen = rows.as_seen(x)
    return seen.update(dtype=dtypes.widen_float(seen.dtype))


def _refuse_rows(name: str, results: Sequence[compat.Aval]) -> None:
    for i, aval in enumerate(results):
        if is_row(aval):
            raise ValueError(
                f"{name}: result {i} is a row of {aval.size} values, and the rows of all tokens"
                " would be as large as the logits, which Logits never holds. Reduce it to a"
                " scalar, or pass the array x @ weight in place of Logits."
            )


def map_logits(
    name: str,
    fn: Callable[..., Any],
    operands: Sequence[Operand | None],
    axes: tuple[int, ...],
    *,
    axis_name: AxisName = None,
    drop_axes: bool = False,
    is_total: bool = False,
    is_lean: bool = False,
) -> Any:
    """Like `map_rows`, for a function with scalar results. `Head` describes `is_lean`.

    With `is_total`, the first result is summed over all tokens and the others have no gradient.
    """
    inputs = [part for x in operands for part in _inputs(x)]
    rows = Rows.of(name, inputs, axes, axis_name)
    _check(name, inputs, rows)

    def of_inputs(*values: Array) -> Any:
        given = iter(values)
        args = []
        for x in operands:
            value = None if x is None else next(given)
            if isinstance(x, Logits) and x.bias is not None:
                value = jnp.asarray(value, x.dtype) + next(given).astype(x.dtype)
            args.append(value)
        return fn(*args)

    traced = trace_row(name, of_inputs, [_as_seen(x, rows) for x in inputs], rows.length)
    types = traced.program.closed.out_avals
    _refuse_rows(name, types)
    results = bind(
        traced.program,
        [*inputs, *map(rows.as_operand, traced.captured)],
        rows.shape,
        backend=config.current_backend(),
        across=rows.across,
        is_total=is_total,
        is_lean=is_lean,
    )
    for i, seen in enumerate(types):
        if (seen.shape or not drop_axes) and not (is_total and i == 0):
            results[i] = results[i][..., None]
    return traced.results.unflatten(results)
