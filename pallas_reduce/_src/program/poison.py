"""Making a result NaN without spoiling the gradients of a program that discards it."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# A product with NaN in which zero stays zero. Like any product, it is its own transpose.
nan_unless_zero_p = Primitive("nan_unless_zero")


def _nan_unless_zero(x: Array) -> Array:
    return jnp.where(x == 0, x, np.nan)


nan_unless_zero_p.def_impl(jax.jit(_nan_unless_zero))
nan_unless_zero_p.def_abstract_eval(lambda aval: aval)
ad.deflinear2(nan_unless_zero_p, lambda cotangent, _: [nan_unless_zero_p.bind(cotangent)])
batching.defvectorized(nan_unless_zero_p)
mlir.register_lowering(nan_unless_zero_p, mlir.lower_fun(_nan_unless_zero, multiple_results=False))

# A slope times a tangent, where a zero tangent gives zero even if the slope is NaN or infinite.
times_unless_zero_p = Primitive("times_unless_zero")
times_unless_zero_p.def_abstract_eval(lambda _, tangent: tangent.update(weak_type=False))
ad.defbilinear(
    times_unless_zero_p,
    lambda cotangent, _, tangent: times_unless_zero_p.bind(cotangent, tangent),
    lambda cotangent, slope, _: times_unless_zero_p.bind(slope, cotangent),
)


@jax.custom_jvp
def nan_unless(is_valid: Array, x: Array) -> Array:
    """NaN where `x` is not valid. So is the gradient there, unless the cotangent is zero."""
    return x * jnp.where(is_valid, jnp.ones_like(x), jnp.asarray(np.nan, x.dtype))


@nan_unless.defjvp
def _nan_unless_jvp(
    primals: tuple[Array, Array], tangents: tuple[object, Array]
) -> tuple[Array, Array]:
    is_valid = primals[0]
    dx = tangents[1]
    # The inner select keeps NaN out of every step of a sound row, where `debug_nans` would see it.
    spoiled = nan_unless_zero_p.bind(jnp.where(is_valid, 0, dx))
    return nan_unless(*primals), jnp.where(is_valid, dx, spoiled)
