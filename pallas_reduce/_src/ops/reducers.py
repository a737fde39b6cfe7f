"""The reducers of jax.numpy."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from pallas_reduce._src.frontend import arguments
from pallas_reduce._src.frontend.arguments import Axis, Operand
from pallas_reduce._src.frontend.operation import operation, operation_on_logits
from pallas_reduce._src.head.logits import Logits
from pallas_reduce._src.ir import dtypes, monoids
from pallas_reduce._src.ir.monoids import Monoid
from pallas_reduce._src.ops.rows import Row, cast, fill_masked, per_row, reduce_rows
from pallas_reduce._src.program.fold import fold, positions


@dataclasses.dataclass(frozen=True)
class _Reducer:
    """`for_numbers` is None where the result is always a bool.

    An extreme keeps its operand's dtype, and has no value for an empty row.
    """

    for_numbers: Monoid | None
    for_bools: Monoid
    is_extreme: bool = False


_SUM = _Reducer(monoids.SUM, monoids.ANY)
_PROD = _Reducer(monoids.PROD, monoids.ALL)
_MAX = _Reducer(monoids.MAX, monoids.ANY, is_extreme=True)
_MIN = _Reducer(monoids.MIN, monoids.ALL, is_extreme=True)
_ALL = _Reducer(None, monoids.ALL)
_ANY = _Reducer(None, monoids.ANY)
_COMBINE: dict[Monoid, Callable[[Array, Array], Array]] = {
    monoids.SUM: jnp.add,
    monoids.PROD: jnp.multiply,
    monoids.MAX: jnp.maximum,
    monoids.MIN: jnp.minimum,
    monoids.ALL: jnp.logical_and,
    monoids.ANY: jnp.logical_or,
}


def refuse_out(name: str, out: object) -> None:
    if out is not None:
        raise NotImplementedError(f"{name}: out is not supported. Use the returned array.")


def user_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    return None if dtype is None else jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))


def as_requested(x: Row, dtype: np.dtype) -> Row:
    """Values as `dtype` holds them, in the type that they are accumulated in."""
    return cast(x, dtype).astype(dtypes.widen(dtype))


def _result_dtype(reducer: _Reducer, dtype: np.dtype, promote_integers: bool) -> np.dtype:
    if reducer.for_numbers is None:
        return dtypes.BOOL
    if reducer.is_extreme or dtypes.is_inexact(dtype):
        return dtype
    if promote_integers:
        wanted = "uint64" if jnp.issubdtype(dtype, jnp.unsignedinteger) else "int64"
        return jax.dtypes.canonicalize_dtype(wanted)
    return dtypes.INT32 if dtype == dtypes.BOOL else dtype


def dtype_of_sum(dtype: np.dtype) -> np.dtype:
    """The dtype that `jnp.sum` gives for values of `dtype`."""
    return _result_dtype(_SUM, dtype, promote_integers=True)


@operation
def _reduce(
    name: str,
    a: Array,
    initial: Array | None,
    where: Array | None,
    *,
    reducer: _Reducer,
    axis: Axis,
    keepdims: bool,
    dtype: np.dtype | None = None,
    promote_integers: bool = True,
) -> Array:
    a = arguments.masked(name, a, where)
    axes = arguments.row_axes(name, axis, a.ndim)
    if reducer.is_extreme and initial is None:
        if where is not None:
            raise ValueError(f"{name}: where may leave a row empty, so it needs initial too.")
        if 0 in [a.shape[d] for d in axes]:
            raise ValueError(f"{name}: axes {axes} of shape {a.shape} are empty. Pass initial.")
    result = _result_dtype(reducer, a.dtype, promote_integers) if dtype is None else dtype
    monoid = reducer.for_bools
    if reducer.for_numbers and result != dtypes.BOOL:
        monoid = reducer.for_numbers

    def row(x: Row, initial: Array | None, mask: Row | None) -> Array:
        x = as_requested(x, result)
        x = fill_masked(mask, x, np.asarray(monoid.identity(x.dtype)[0], x.dtype))
        total = lax.reduce_sum(x, (0,)) if monoid is monoids.SUM else fold(monoid, x)[0]
        if initial is not None:
            start = (
                cast(initial, x.dtype) if dtypes.is_float(result) else as_requested(initial, result)
            )
            total = _COMBINE[monoid](start, total)
        return total.astype(result)

    initial = per_row(name, "initial", initial, a.shape, axes, keepdims)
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
    return _reduce(
        "sum", a, initial, where, reducer=_SUM, axis=axis, keepdims=bool(keepdims), **options
    )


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
    return _reduce(
        "prod", a, initial, where, reducer=_PROD, axis=axis, keepdims=bool(keepdims), **options
    )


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
    return _reduce("max", a, initial, where, reducer=_MAX, axis=axis, keepdims=bool(keepdims))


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
    return _reduce("min", a, initial, where, reducer=_MIN, axis=axis, keepdims=bool(keepdims))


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
    return _reduce("all", a, None, where, reducer=_ALL, axis=axis, keepdims=bool(keepdims))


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
    return _reduce("any", a, None, where, reducer=_ANY, axis=axis, keepdims=bool(keepdims))


@operation_on_logits("a")
def _locate(name: str, a: Operand, *, monoid: Monoid, axis: int | None, keepdims: bool) -> Array:
    axes = arguments.row_axes(name, axis, a.ndim)
    length = math.prod(a.shape[d] for d in axes)
    index = jax.dtypes.canonicalize_dtype("int64")
    if length == 0:
        raise ValueError(f"{name}: axes {axes} of shape {a.shape} are empty, so there is no index.")
    if isinstance(length, int) and length > dtypes.highest(index):
        raise ValueError(f"{name}: {length} values need 64-bit indices. Set jax_enable_x64.")
    if dtypes.is_complex(a.dtype):
        raise TypeError(f"{name}: a has dtype {a.dtype}, whose values have no order.")

    def row(x: Row) -> Array:
        x = x.astype(dtypes.INT32 if x.dtype == bool else dtypes.widen(x.dtype))
        return fold(monoid, x, positions(x))[1].astype(index)

    return reduce_rows(name, row, [a], axes, keepdims=keepdims)


def argmax(
    a: ArrayLike | Logits, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """Like `jnp.argmax`: the index of the first maximum, or of the first NaN.

    `a` may be `Logits`, with `axis=-1`.

    >>> pr.argmax(jnp.array([1.0, 3.0, 3.0]))
    Array(1, dtype=int32)
    """
    refuse_out("argmax", out)
    return _locate(
        "argmax", a, monoid=monoids.ARGMAX, axis=_one_axis("argmax", axis), keepdims=bool(keepdims)
    )


def argmin(
    a: ArrayLike | Logits, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """Like `jnp.argmin`: the index of the first minimum, or of the first NaN.

    `a` may be `Logits`, with `axis=-1`.

    >>> pr.argmin(jnp.array([1.0, jnp.nan, 0.0]))
    Array(1, dtype=int32)
    """
    refuse_out("argmin", out)
    return _locate(
        "argmin", a, monoid=monoids.ARGMIN, axis=_one_axis("argmin", axis), keepdims=bool(keepdims)
    )


def _one_axis(name: str, axis: SupportsIndex | None) -> int | None:
    try:
        return None if axis is None else operator.index(axis)
    except TypeError:
        raise TypeError(f"{name}: axis must be None or one integer, but is {axis!r}.") from None
