"""JAX's many ways to move values along a 1-D array, in terms of a few.

What is left is `slice`, `split`, `concatenate` and `pad` of flat arrays, and masked sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_reduce._src import compat
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.program import picks, selection
from pallas_reduce._src.program.fold import is_row
from pallas_reduce._src.program.forms import MOST_STACKED, is_stackable

PRIMITIVES = frozenset("dynamic_slice gather stack tile top_k unstack".split())
_ON_FLAT_ARRAYS = frozenset("dynamic_slice gather pad slice split tile top_k".split())


def _picks_single_values(eqn: compat.Equation) -> bool:
    numbers = eqn.params["dimension_numbers"]
    return tuple(eqn.params["slice_sizes"]) == (1,) and tuple(numbers.start_index_map) == (0,)


def why_refused(eqn: compat.Equation) -> str | None:
    name = eqn.primitive.name
    if name not in _ON_FLAT_ARRAYS and name != "unstack":
        return None
    x = eqn.invars[0].aval
    y = eqn.outvars[0].aval
    if name in _ON_FLAT_ARRAYS and x.ndim != 1:
        return f"needs a 1-D array, but has shape {x.shape}"
    match name:
        case "slice" if set(eqn.params["strides"] or [1]) != {1} and is_row(y):
            return "has a step"
        case "pad" if eqn.params["padding_config"][0][2]:
            return "pads between the values"
        case "dynamic_slice" if is_row(y) and y.shape != x.shape:
            return "takes several values from a position that is not known while tracing"
        case "gather" if not (_picks_single_values(eqn) and is_stackable(y.size)):
            return f"takes a slice, or more than {MOST_STACKED} values, at computed positions"
        case "top_k" if not is_stackable(y.size):
            return f"needs a k from 1 to {MOST_STACKED} in a row program"
        case "unstack" if len(eqn.outvars) > MOST_STACKED:
            return f"makes more than {MOST_STACKED} scalars"
    return None


def _flat_results(eqn: compat.Equation, x: Array, others: Sequence[Any]) -> Sequence[Array]:
    params = eqn.params
    match eqn.primitive.name:
        case "stack" | "concatenate":
            pieces = [jnp.asarray(y).reshape(-1) for y in (x, *others) if jnp.size(y) != 0]
            return [lax.concatenate(pieces or [x], 0)]
        case "tile":
            return [lax.concatenate([x] * (eqn.outvars[0].aval.size // x.size), 0)]
        case "unstack":
            return picks.unstacked(x) if len(eqn.outvars) > 1 else [x]
        case "top_k":
            return selection.top_k(x, params["k"])
        case "dynamic_slice" if is_row(eqn.outvars[0].aval):
            return [x]
        case "dynamic_slice":
            return [picks.gathered(x, jnp.asarray(others[0]), lax.GatherScatterMode.CLIP, None)]
    indices = picks.unstacked(jnp.asarray(others[0]))
    values = [picks.gathered(x, i, params["mode"], params["fill_value"]) for i in indices]
    return [picks.stacked(values)]


def simplified(eqn: compat.Equation, args: Sequence[Any]) -> list[Array] | None:
    """The equation's results, or None if it stays as it is."""
    name = eqn.primitive.name
    if name not in PRIMITIVES and name != "concatenate":
        return None
    if name in ("dynamic_slice", "gather") and dtypes.is_key(eqn.invars[0].aval.dtype):
        return None  # It comes again, for the keys' words.
    results = _flat_results(eqn, jnp.asarray(args[0]), args[1:])
    return [y.reshape(v.aval.shape) for y, v in zip(results, eqn.outvars, strict=True)]
