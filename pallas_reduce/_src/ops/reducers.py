"""The reducers of jax.numpy."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from pallas_reduce._src import arguments, dtypes
from pallas_reduce._src.arguments import Axis, operation
from pallas_reduce._src.ops.rows import Row, cast, keep, per_row, reduce_rows
from pallas_reduce._src.program import monoids
from pallas_reduce._src.program.fold import fold, positions
from pallas_reduce._src.program.monoids import Monoid

# For numbers, and for bools.
_MONOIDS = {
    "sum": (monoids.SUM, monoids.ANY),
    "prod": (monoids.PROD, monoids.ALL),
    "max": (monoids.MAX, monoids.ANY),
    "min": (monoids.MIN, monoids.ALL),
    "all": (monoids.ALL, monoids.ALL),
    "any": (monoids.ANY, monoids.ANY),
}
_COMBINE: dict[Monoid, Callable[[Array, Array], Array]] = {
    monoids.SUM: jnp.add,
    monoids.PROD: jnp.multiply,
    monoids.MAX: jnp.maximum,
    monoids.MIN: jnp.minimum,
    monoids.ALL: jnp.logical_and,
    monoids.ANY: jnp.logical_or,
}


def refuse_out(name: str, out: Any) -> None:
    if out is not None:
        raise NotImplementedError(f"{name}: out is not supported. Use the returned array.")


def user_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    return None if dtype is None else jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))


def as_requested(x: Row, dtype: np.dtype) -> Row:
    """Values as `dtype` holds them, in the type that they are accumulated in."""
    return cast(x, dtype).astype(dtypes.widen(dtype))


def _result_dtype(name: str, dtype: np.dtype, promote_integers: bool) -> np.dtype:
    if name in ("all", "any"):
        return dtypes.BOOL
    if name in ("max", "min") or dtypes.is_inexact(dtype):
        return dtype
    if promote_integers:
        wanted = "uint64" if jnp.issubdtype(dtype, jnp.unsignedinteger) else "int64"
        return jax.dtypes.canonicalize_dtype(wanted)
    return dtypes.INT32 if dtype == dtypes.BOOL else dtype


@operation
def _reduce(
    name: str,
    a: Array,
    initial: Array | None,
    where: Array | None,
    *,
    axis: Axis,
    keepdims: bool,
    dtype: np.dtype | None = None,
    promote_integers: bool = True,
) -> Array:
    a = arguments.masked(name, a, where)
    axes = arguments.row_axes(name, axis, a.ndim)
    if name in ("max", "min") and initial is None:
        if where is not None:
            raise ValueError(f"{name}: where may leave a row empty, so it needs initial too.")
        if 0 in [a.shape[d] for d in axes]:
            raise ValueError(f"{name}: axes {axes} of shape {a.shape} are empty. Pass initial.")
    result = _result_dtype(name, a.dtype, promote_integers) if dtype is None else dtype
    monoid = _MONOIDS[name][result == dtypes.BOOL]

    def row(x: Row, initial: Array | None, mask: Row | None) -> Array:
        x = as_requested(x, result)
        x = keep(mask, x, np.asarray(monoid.identity(x.dtype)[0], x.dtype))
        total = lax.reduce_sum(x, (0,)) if monoid is monoids.SUM else fold(monoid, x)[0]
        if initial is not None:
            start = (
                cast(initial, x.dtype) if dtypes.is_float(result) else as_requested(initial, result)
            )
            total = _COMBINE[monoid](start, total)
        return total.astype(result)

    initial = per_row(name, "initial", initial, a, axes, keepdims)
    return reduce_rows(name, row, [a, initial, where], axes, keepdims=keepdims)


def sum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """Like `jnp.sum`. `initial` may be an array that broadcasts to the result, and enters once.

    >>> pr.sum(jnp.ones((2, 3)), axis=-1, initial=jnp.array([10.0, 20.0]))
    Array([13., 23.], dtype=float32)
    """
    refuse_out("sum", out)
    options = dict(dtype=user_dtype(dtype), promote_integers=bool(promote_integers))
    return _reduce("sum", a, initial, where, axis=axis, keepdims=bool(keepdims), **options)


def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """Like `jnp.prod`, with `initial` as in `sum`. The gradient is right at zeros.

    >>> jax.grad(pr.prod)(jnp.array([2.0, 0.0, 3.0]))
    Array([0., 6., 0.], dtype=float32)
    """
    refuse_out("prod", out)
    options = dict(dtype=user_dtype(dtype), promote_integers=bool(promote_integers))
    return _reduce("prod", a, initial, where, axis=axis, keepdims=bool(keepdims), **options)


def max(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Like `jnp.max`. NaN wins, +0 is above -0, and tied maxima share the gradient.

    >>> jax.grad(pr.max)(jnp.array([2.0, 1.0, 2.0]))
    Array([0.5, 0. , 0.5], dtype=float32)
    """
    refuse_out("max", out)
    return _reduce("max", a, initial, where, axis=axis, keepdims=bool(keepdims))


def min(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Like `jnp.min`. NaN wins, -0 is below +0, and tied minima share the gradient.

    >>> pr.min(jnp.array([2, 7]), initial=5, where=jnp.array([False, True]))
    Array(5, dtype=int32)
    """
    refuse_out("min", out)
    return _reduce("min", a, initial, where, axis=axis, keepdims=bool(keepdims))


def all(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """Like `jnp.all`.

    >>> pr.all(jnp.array([[1, 2], [1, 0]]), axis=-1)
    Array([ True, False], dtype=bool)
    """
    refuse_out("all", out)
    return _reduce("all", a, None, where, axis=axis, keepdims=bool(keepdims))


def any(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """Like `jnp.any`.

    >>> pr.any(jnp.array([[0, 0], [1, 0]]), axis=-1)
    Array([False,  True], dtype=bool)
    """
    refuse_out("any", out)
    return _reduce("any", a, None, where, axis=axis, keepdims=bool(keepdims))


@operation
def _locate(name: str, a: Array, *, axis: int | None, keepdims: bool) -> Array:
    axes = arguments.row_axes(name, axis, a.ndim)
    length, index = math.prod(a.shape[d] for d in axes), jax.dtypes.canonicalize_dtype("int64")
    if length == 0:
        raise ValueError(f"{name}: axes {axes} of shape {a.shape} are empty, so there is no index.")
    if isinstance(length, int) and length > dtypes.highest(index):
        raise ValueError(f"{name}: {length} values need 64-bit indices. Set jax_enable_x64.")
    if dtypes.is_complex(a.dtype):
        raise TypeError(f"{name}: a has dtype {a.dtype}, whose values have no order.")
    monoid = monoids.ARGMAX if name == "argmax" else monoids.ARGMIN

    def row(x: Row) -> Array:
        x = x.astype(dtypes.INT32 if x.dtype == bool else dtypes.widen(x.dtype))
        return fold(monoid, x, positions(x))[1].astype(index)

    return reduce_rows(name, row, [a], axes, keepdims=keepdims)


def argmax(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """Like `jnp.argmax`: the index of the first maximum, or of the first NaN.

    >>> pr.argmax(jnp.array([1.0, 3.0, 3.0]))
    Array(1, dtype=int32)
    """
    refuse_out("argmax", out)
    return _locate("argmax", a, axis=_one_axis("argmax", axis), keepdims=bool(keepdims))


def argmin(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """Like `jnp.argmin`: the index of the first minimum, or of the first NaN.

    >>> pr.argmin(jnp.array([1.0, jnp.nan, 0.0]))
    Array(1, dtype=int32)
    """
    refuse_out("argmin", out)
    return _locate("argmin", a, axis=_one_axis("argmin", axis), keepdims=bool(keepdims))


def _one_axis(name: str, axis: Any) -> int | None:
    try:
        return None if axis is None else operator.index(axis)
    except TypeError:
        raise TypeError(f"{name}: axis must be None or one integer, but is {axis!r}.") from None
