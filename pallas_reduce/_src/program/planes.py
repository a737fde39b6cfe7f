"""Draws of two random values for each position of a row, as JAX's finer Gumbel noise makes them.

Such a draw has shape `(2, n)`, which no row program can hold. Its two planes are rows, though, and
only elementwise operations come before it is taken apart. So those run on each plane by itself.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

from pallas_reduce._src import compat
from pallas_reduce._src.ir import vocabulary
from pallas_reduce._src.jaxprs import evaluation
from pallas_reduce._src.program import tracing

COUNT = 2

# One plane of what `random_bits` draws for the shape `(COUNT, *shape)`.
random_plane_p = Primitive("random_plane")
random_plane_p.def_abstract_eval(
    lambda _, *, plane, shape, dtype: jax.core.ShapedArray(shape, dtype)
)


@dataclasses.dataclass(frozen=True)
class _Planes:
    rows: Sequence[Array]


def _has_planes(aval: compat.Aval) -> bool:
    return aval.ndim == 2 and aval.shape[0] == COUNT


def _draws_planes(eqn: compat.Equation) -> bool:
    inside = tracing.equations_in(eqn)
    return any(x.primitive.name == "random_bits" and _has_planes(x.outvars[0].aval) for x in inside)


def _whole(x: Any) -> Any:
    return jnp.stack(x.rows) if isinstance(x, _Planes) else x


def _plane_of(x: Any, plane: int) -> Any:
    if isinstance(x, _Planes):
        return x.rows[plane]
    return x[min(plane, len(x) - 1)] if jnp.ndim(x) else x


def _apply(eqn: compat.Equation, args: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if name == "jit" and _draws_planes(eqn):
        return evaluation.call(eqn.params["jaxpr"], args, _apply)
    result = eqn.outvars[0].aval
    if name == "random_bits" and _has_planes(result):
        each = dict(shape=result.shape[1:], dtype=result.dtype)
        return [_Planes([random_plane_p.bind(*args, plane=i, **each) for i in range(COUNT)])]
    if name == "broadcast_in_dim" and _has_planes(result) and eqn.invars[0].aval.size == 1:
        return [_Planes([lax.broadcast(jnp.reshape(args[0], ()), result.shape[1:])] * COUNT)]
    if not any(isinstance(x, _Planes) for x in args):
        return compat.rebind(eqn, args)
    if name == "jit":
        return evaluation.call(eqn.params["jaxpr"], args, _apply)
    if vocabulary.is_elementwise(name):
        rows = [compat.rebind(eqn, [_plane_of(x, i) for x in args])[0] for i in range(COUNT)]
        return [_Planes(rows)]
    if name == "unstack" and eqn.params["axis"] == 0:
        return args[0].rows
    if name == "slice" and result.shape == (1, eqn.invars[0].aval.shape[1]):
        return [args[0].rows[eqn.params["start_indices"][0]][None]]
    return compat.rebind(eqn, list(map(_whole, args)))  # This is refused later, with its line.


def as_rows(nested: compat.Jaxpr) -> compat.Jaxpr:
    """The same function, in which each draw of two planes is two draws of a row."""
    if not any(map(_draws_planes, nested.jaxpr.eqns)):
        return nested

    def run(*args: Array) -> list[Any]:
        return list(map(_whole, evaluation.call(nested, args, evaluation.at_its_source(_apply))))

    return tracing.trace(run, nested.in_avals)
