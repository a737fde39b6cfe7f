"""Folds over groups of neighbours, and what `quantize` needs, as operations inside row programs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from pallas_reduce._src import compat
from pallas_reduce._src.ir import dtypes, monoids
from pallas_reduce._src.ir.monoids import Monoid
from pallas_reduce._src.program.fold import zero_tangent

group_p = Primitive("group")
group_p.def_abstract_eval(lambda x, **_: x.update(weak_type=False))


def group(monoid: Monoid, x: Array, size: int) -> Array:
    """Gives each value the `SUM` or `MAX` of the `size` neighbours that it is one of.

    The last group may be short.
    """
    return group_p.bind(x, monoid=monoid, size=size) if size > 1 else x


def _group_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, monoid: Monoid, size: int
) -> tuple[Array, Any]:
    (x,) = primals
    (dx,) = tangents
    y = group(monoid, x, size)
    if not dtypes.is_inexact(x.dtype):
        return y, zero_tangent(y)
    if monoid is monoids.SUM:
        return y, group(monoid, dx, size)
    tied = x == lax.stop_gradient(y)
    ties = group(monoids.SUM, tied.astype(x.dtype), size)
    return y, group(monoids.SUM, jnp.where(tied, dx, 0), size) / ties


ad.primitive_jvps[group_p] = _group_jvp
ad.primitive_transposes[group_p] = lambda cotangent, _, **params: [
    group_p.bind(ad.instantiate_zeros(cotangent), **params)
]

per_group_p = Primitive("per_group")
per_group_p.def_abstract_eval(lambda x, *, size: x.update(shape=(-(-x.size // size),)))


def per_group(x: Array, size: int) -> Array:
    """One value for each group of a row that is the same within each. It has no derivative."""
    return per_group_p.bind(x, size=size) if size > 1 else x


# The identity on its first operand. It marks a result of `quantize`, and takes the row that this
# came from too. With `is_tangent`, it stands for a derivative that does not exist. That is an error
# only if it is used, so `quantize` may stand behind `stop_gradient` or among auxiliary results.
quantized_p = Primitive("quantized")
quantized_p.def_abstract_eval(lambda y, *_, is_tangent: y)


def quantized(y: Array, x: Array) -> Array:
    """Marks `y` as a result of quantizing the row `x`."""
    return quantized_p.bind(y, x, is_tangent=False)


def missing_tangent(like: Array, *sources: Array) -> Array:
    """A tangent with the type of `like` that raises where it is used. It depends on `sources`."""
    return quantized_p.bind(like, *sources, is_tangent=True)


def _refuse_derivative() -> NoReturn:
    raise TypeError(
        "quantize has no derivative: a gradient in 8 bits would underflow to zero. Put"
        " jax.custom_vjp around the quantized product, or pass jax.lax.stop_gradient(x)."
    )


def has_missing_tangent(flat: compat.Jaxpr) -> bool:
    return any(eqn.primitive is quantized_p and eqn.params["is_tangent"] for eqn in flat.jaxpr.eqns)


def check_tangents(flat: compat.Jaxpr) -> None:
    """Raises if a program that is about to run computes a missing tangent."""
    if has_missing_tangent(flat):
        _refuse_derivative()


def _quantized_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, is_tangent: bool
) -> tuple[Array, Any]:
    y = quantized_p.bind(*primals, is_tangent=is_tangent)
    if not dtypes.is_inexact(y.dtype):
        return y, zero_tangent(y)
    moving = [t for t in tangents if not isinstance(t, ad.Zero)]
    return y, missing_tangent(jnp.zeros(y.shape, y.dtype), *moving)


def _quantized_transpose(cotangent: Any, *operands: Any, is_tangent: bool) -> list[None]:
    if not isinstance(cotangent, ad.Zero):
        _refuse_derivative()
    return [None] * len(operands)


ad.primitive_jvps[quantized_p] = _quantized_jvp
ad.primitive_transposes[quantized_p] = _quantized_transpose
