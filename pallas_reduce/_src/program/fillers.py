"""Keeping the infinities that fill masked positions out of sight of `debug_nans` and checkify.

A fully masked row has sound results, but its residuals may be infinite or NaN, and JAX's
tools look at those too. So such a residual is saved as a finite number and a code.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from pallas_reduce._src import compat
from pallas_reduce._src.ir import dtypes

CODE = np.dtype(np.int8)
# A finite number has code 0. The others have their sign less this, with a sign of 0 for NaN.
_OFFSET = 2


def _is_filler(value: ArrayLike, aval: compat.Aval) -> bool:
    if isinstance(value, jax.core.Tracer) or not dtypes.is_float(aval.dtype):
        return False
    return not np.isfinite(np.asarray(value, np.float64)).all()


def reached(closed: compat.Jaxpr) -> set[Var]:
    """The float variables that a constant infinity or NaN can flow into."""
    constants = zip(closed.jaxpr.constvars, closed.consts, strict=True)
    found = {v for v, value in constants if _is_filler(value, v.aval)}
    for eqn in closed.jaxpr.eqns:
        if any(
            _is_filler(atom.val, atom.aval) if isinstance(atom, Literal) else atom in found
            for atom in eqn.invars
        ):
            found.update(v for v in eqn.outvars if dtypes.is_float(v.aval.dtype))
    return found


def finite_part(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def code_of(x: Array) -> Array:
    sign = (x > 0).astype(np.int32) - (x < 0).astype(np.int32)
    return jnp.where(jnp.isfinite(x), 0, sign - _OFFSET).astype(CODE)


def restored(finite: Array, code: Array) -> Array:
    code = code.astype(np.int32)
    return jnp.where(code >= 0, finite, (code + _OFFSET).astype(finite.dtype) * np.inf)
