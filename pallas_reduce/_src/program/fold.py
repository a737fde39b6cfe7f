"""`fold`: a monoid as a JAX operation inside row programs, and each monoid's derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from pallas_reduce._src import compat
from pallas_reduce._src.ir import dtypes, monoids, nodes
from pallas_reduce._src.ir.monoids import Monoid

Tangents = Sequence[Array | None]

# It lives only inside row programs, so it needs no lowering and no batching rule.
fold_p = Primitive("fold")
fold_p.multiple_results = True


def fold(monoid: Monoid, *rows: Array | None, for_ties: bool = False) -> list[Array]:
    """The monoid's state over the row. Operands that are None are left out.

    `for_ties` marks an extreme that is compared with the row to find where it came from.
    """
    given = jnp.broadcast_arrays(*(row for row in rows if row is not None))
    if not _is_one_value(given[0]):
        return fold_p.bind(*given, monoid=monoid, for_ties=for_ties)
    return fold_p.bind(*(x.reshape(()) for x in given), monoid=monoid, for_ties=for_ties)


def _is_one_value(x: compat.Aval) -> bool:
    return all(isinstance(size, int) and size == 1 for size in x.shape)


def is_row(aval: compat.Aval) -> bool:
    """Tests the size, not the rank: `keepdims` and JAX's own rules make scalars of shape (1,)."""
    return not _is_one_value(aval)


def shift(peak: Array) -> Array:
    """What `SUMEXP` and `SHIFTED_MOMENTS` subtract from the row."""
    largest = np.finfo(peak.dtype).max
    return lax.min(lax.max(peak, -largest), largest)


def fits_int32(row: compat.Aval) -> bool:
    return not isinstance(row.size, int) or row.size < 2**31


def positions(row: Array) -> Array:
    if not fits_int32(row) and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(f"positions among {row.size} values need 64 bits. Set jax_enable_x64.")
    return lax.iota(np.int32 if fits_int32(row) else np.int64, row.size).reshape(row.shape)


def zero_tangent(x: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


@fold_p.def_abstract_eval
def _fold_types(*avals: compat.Aval, monoid: Monoid, for_ties: bool) -> list[compat.Aval]:
    rows = [nodes.placeholder(i, aval.dtype, is_row=True) for i, aval in enumerate(avals)]
    return [jax.core.ShapedArray((), field.dtype) for field in monoids.fold(monoid, rows)]


def _extreme_jvp(
    monoid: Monoid, rows: Sequence[Array], _: object, dots: Sequence[Array]
) -> Tangents:
    (x,) = rows
    (dx,) = dots
    tied = x == fold(monoid, lax.stop_gradient(x), for_ties=True)[0]
    return [jnp.where(tied, dx, 0).sum() / tied.astype(x.dtype).sum()]


# Derivatives of a product are exact at zeros up to this order, and beyond it for every row with no
# more zeros than this.
_PRODUCT_ORDERS = 6


@jax.custom_jvp
def _product_of_others(x: Array) -> Array:
    # Leaving out the smallest factor gives the largest result with no division, and keeps a
    # product that underflows from taking the results with it.
    smallest = positions(x) == fold(monoids.ARGMIN, jnp.abs(x), positions(x))[1]
    (rest,) = fold(monoids.PROD, jnp.where(smallest, 1, x))
    others = rest / jnp.where(x == 0, 1, x) * jnp.where(smallest, x, 0).sum()
    return jnp.where(smallest, rest, others)


def _product_of_others_near(x: Array) -> Array:
    """The same values, as a formula that also has the right derivatives at zeros."""
    zero = x == 0
    count = zero.astype(np.int32).sum()
    nonzero = jnp.where(zero, 1, x)
    vanishing = jnp.where(zero, x, 0)
    # Newton's identities give the product of the other zeros from their power sums.
    sums = [(vanishing**k).sum() - vanishing**k for k in range(1, _PRODUCT_ORDERS)]
    symmetric = [jnp.ones_like(x)]
    for k in range(1, _PRODUCT_ORDERS):
        terms = [(-1) ** i * symmetric[k - 1 - i] * sums[i] for i in range(k)]
        symmetric.append(functools.reduce(jnp.add, terms) / k)
    of_zeros = jnp.zeros_like(x)
    for k, term in enumerate(symmetric):
        of_zeros = jnp.where(count - zero.astype(np.int32) == k, term, of_zeros)
    return fold(monoids.PROD, nonzero)[0] / nonzero * of_zeros


_product_of_others.defjvp(functools.partial(jax.jvp, _product_of_others_near))


def _prod_jvp(rows: Sequence[Array], _: object, dots: Sequence[Array]) -> Tangents:
    return [(_product_of_others(rows[0]) * dots[0]).sum()]


def _sumexp_jvp(rows: Sequence[Array], state: Sequence[Array], dots: Tangents) -> Tangents:
    """The peak is a constant shift: results that use the pair do not depend on it."""
    x = rows[0]
    terms = []
    offset = shift(state[0]).astype(x.dtype)
    if len(rows) == 1:
        return [None, (jnp.exp(x - offset) * dots[0]).sum()]  # type: ignore[operator]
    weight = rows[1]
    (dx, dweight) = dots
    if dx is not None:
        terms.append(jnp.exp(jnp.where(weight != 0, x, -np.inf) - offset) * weight * dx)
    if dweight is not None:
        terms.append(jnp.where(state[0] > -np.inf, jnp.exp(x - offset), 0) * dweight)
    return [None, functools.reduce(jnp.add, terms).sum()]


def _moments_jvp(rows: Sequence[Array], state: Sequence[Array], dots: Sequence[Array]) -> Tangents:
    count, mean, _ = state
    deviation = rows[0] - mean
    dx = dots[0]
    if len(rows) == 1:
        return [None, dx.mean(), 2 * (deviation * dx).sum()]
    deviation = jnp.where(rows[1], deviation, 0)
    dx = jnp.where(rows[1], dx, 0)
    return [None, dx.sum() / jnp.maximum(count, 1), 2 * (deviation * dx).sum()]


def _shifted_moments_jvp(
    rows: Sequence[Array], state: Sequence[Array], dots: Sequence[Array]
) -> Tangents:
    return [None, *_moments_jvp([rows[0] - shift(state[0]), *rows[1:]], state[1:], dots)]


def _index_jvp(*_: object) -> Tangents:
    return [None, None]  # Only the index is ever used.


_JVPS: dict[Monoid, Callable[..., Tangents]] = {
    monoids.MAX: functools.partial(_extreme_jvp, monoids.MAX),
    monoids.MIN: functools.partial(_extreme_jvp, monoids.MIN),
    monoids.PROD: _prod_jvp,
    monoids.SUMEXP: _sumexp_jvp,
    monoids.MOMENTS: _moments_jvp,
    monoids.SHIFTED_MOMENTS: _shifted_moments_jvp,
    monoids.ARGMAX: _index_jvp,
    monoids.ARGMIN: _index_jvp,
}


def _fold_jvp(rows: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    state = fold_p.bind(*rows, **params)
    if not dtypes.is_inexact(rows[0].dtype):
        return state, [zero_tangent(field) for field in state]
    dots = [None if isinstance(dot, ad.Zero) else dot for dot in tangents]
    moved = _JVPS[params["monoid"]](rows, state, dots)
    return state, [zero_tangent(s) if d is None else d for s, d in zip(state, moved, strict=True)]


ad.primitive_jvps[fold_p] = _fold_jvp
