"""mean, var and std."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from pallas_reduce._src.frontend import arguments
from pallas_reduce._src.frontend.arguments import Axis
from pallas_reduce._src.frontend.operation import operation
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.ir.monoids import SHIFTED_MOMENTS
from pallas_reduce._src.ops.reducers import as_requested, refuse_out, user_dtype
from pallas_reduce._src.ops.rows import Row, cast, count, fill_masked, reduce_rows
from pallas_reduce._src.program.fold import fold


def _inexact_dtype(dtype: np.dtype) -> np.dtype:
    return arguments.as_inexact(jnp.zeros((), dtype)).dtype


@operation
def _mean(
    name: str, a: Array, where: Array | None, *, axis: Axis, dtype: np.dtype | None, keepdims: bool
) -> Array:
    a = arguments.masked(name, a, where)
    result = _inexact_dtype(a.dtype) if dtype is None else dtype
    if result == dtypes.BOOL:
        raise TypeError(f"{name}: dtype must be a number type, but is bool.")

    def row(x: Row, mask: Row | None) -> Array:
        x = as_requested(x, result)
        total = fill_masked(mask, x).sum(dtype=x.dtype)
        counted = count(x, mask)
        return (
            total / counted
            if dtypes.is_inexact(result)
            else jnp.sign(total) * (abs(total) // counted)
        ).astype(result)

    return reduce_rows(
        name, row, [a, where], arguments.row_axes(name, axis, a.ndim), keepdims=keepdims
    )


def mean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """Like `jnp.mean`.

    >>> pr.mean(jnp.array([1.0, jnp.nan, 3.0]), where=jnp.array([True, False, True]))
    Array(2., dtype=float32)
    """
    refuse_out("mean", out)
    return _mean("mean", a, where, axis=axis, dtype=user_dtype(dtype), keepdims=bool(keepdims))


def _squared_deviations(x: Row, mean: Row | None, mask: Row | None) -> Array:
    if dtypes.is_complex(x.dtype):
        means = (None, None) if mean is None else (mean.real, mean.imag)
        return _squared_deviations(x.real, means[0], mask) + _squared_deviations(
            x.imag, means[1], mask
        )
    if mean is None:
        squares = fold(SHIFTED_MOMENTS, x, mask)[3]
        # Finite values can lie so far apart that their distance overflows, and inf - inf follows.
        is_finite = (fill_masked(mask, lax.stop_gradient(x)) * 0).sum() == 0
        return jnp.where(is_finite & jnp.isnan(squares), np.inf, squares)
    return jnp.square(fill_masked(mask, x - mean)).sum()


@operation
def _variance(
    name: str,
    a: Array,
    mean: Array | None,
    where: Array | None,
    *,
    axis: Axis,
    dtype: np.dtype | None,
    correction: ArrayLike,
    keepdims: bool,
    takes_root: bool = False,
) -> Array:
    a = arguments.masked(name, a, where)
    arguments.check_broadcasts(name, "mean", mean, a.shape)
    if dtype is not None and dtypes.is_complex(a.dtype) and not dtypes.is_complex(dtype):
        raise ValueError(f"{name}: a is complex, so dtype must be too, but is {dtype}.")
    if dtype is not None and takes_root and not dtypes.is_inexact(dtype):
        raise ValueError(f"{name}: dtype must be a float or complex type, but is {dtype}.")
    source = _inexact_dtype(a.dtype if dtype is None else dtype)
    if dtype is not None and dtype != source:
        source = jax.dtypes.canonicalize_dtype(dtypes.FLOAT64)
    result = dtypes.real(source) if dtype is None else source
    # With an integer dtype, jax.numpy truncates every step and still returns floats.
    whole = jnp.trunc if dtype is not None and dtype != source else lambda x: x

    def row(x: Row, mean: Row | None, mask: Row | None) -> Array:
        x = whole(x.astype(dtypes.widen_float(source)))
        if mean is None and whole is jnp.trunc:
            mean = fill_masked(mask, x).sum() / count(x, mask)
        squares = _squared_deviations(x, None if mean is None else whole(cast(mean, x.dtype)), mask)
        freedom = count(x.real, mask) - whole(jnp.asarray(correction, squares.dtype))
        variance = whole(squares / jnp.where(freedom > 0, freedom, 1))
        if takes_root:  # The inner select gives a constant row a zero gradient.
            variance = jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))
        return jnp.where(freedom > 0, variance, np.nan).astype(result)

    axes = arguments.row_axes(name, axis, a.ndim)
    return reduce_rows(name, row, [a, mean, where], axes, keepdims=keepdims)


def _correction(name: str, ddof: int, correction: float | None) -> float:
    if correction is None:
        return ddof
    if not isinstance(ddof, int) or ddof != 0:
        raise ValueError(f"{name}: ddof and correction mean the same. Pass only one of them.")
    return correction


def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: int | float | None = None,
) -> Array:
    """Like `jnp.var`, in one pass that stays accurate however large the mean is.

    >>> pr.var(jnp.array([1e6, 1e6 + 2]))
    Array(1., dtype=float32)
    """
    options = dict(dtype=user_dtype(dtype), correction=_correction("var", ddof, correction))
    refuse_out("var", out)
    return _variance("var", a, mean, where, axis=axis, keepdims=bool(keepdims), **options)


def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: int | float | None = None,
) -> Array:
    """Like `jnp.std`. A constant row gives exactly 0, with a zero gradient.

    >>> jax.grad(pr.std)(jnp.full(3, 0.1)).tolist()
    [0.0, 0.0, 0.0]
    """
    options = dict(dtype=user_dtype(dtype), correction=_correction("std", ddof, correction))
    refuse_out("std", out)
    return _variance(
        "std", a, mean, where, takes_root=True, axis=axis, keepdims=bool(keepdims), **options
    )
