"""Tracing any step that a user can call, to find the equations that `explain` reports."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from pallas_reduce._src import compat, modules
from pallas_reduce._src.compat import equations

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
_NUMBERS = (np.generic, bool, int, float, complex)


@dataclasses.dataclass(frozen=True)
class Step:
    """A jaxpr with no dead code, and how many devices it runs on."""

    jaxpr: compat.Jaxpr
    devices: int


def walk(
    jaxpr: compat.Jaxpr, around: tuple[compat.Equation, ...] = ()
) -> Iterator[tuple[compat.Equation, ...]]:
    """Each equation, after those that it lies in."""
    for eqn in jaxpr.eqns:
        yield (*around, eqn)
        for inner in jaxprs_in_params(eqn.params):
            yield from walk(inner, (*around, eqn))


def _devices_named_by(value: object) -> int:
    if isinstance(value, tuple):
        return max(map(_devices_named_by, value), default=1)
    if isinstance(value, jax.sharding.Sharding):
        return value.num_devices
    return value.size if isinstance(value, jax.sharding.Mesh | jax.sharding.AbstractMesh) else 1


def _make_jaxpr(leaves: Sequence[Any], tree: Any, is_traced: Sequence[bool]) -> compat.Jaxpr:
    def step(*traced: Any) -> list[Any]:
        given = iter(traced)
        pairs = zip(leaves, is_traced, strict=True)
        call = fn, args, kwargs = tree.unflatten(next(given) if flag else x for x, flag in pairs)
        # What a module keeps of the call is a result too.
        found = jax.tree.leaves((fn(*args, **kwargs), call))
        return [y for y in found if isinstance(y, jax.Array)]

    return jax.make_jaxpr(step)(*(x for x, flag in zip(leaves, is_traced, strict=True) if flag))


def trace(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Step:
    """Modules are copied, so the caller's do not change."""
    fn = modules.as_pytree(fn)
    leaves, tree = jax.tree.flatten((fn, args, kwargs))
    is_array = [isinstance(x, _ARRAYS) or hasattr(x, "__jax_array__") for x in leaves]
    # As `jit` would, first take the numbers among the arguments for arrays.
    first = len(jax.tree.leaves(fn))
    is_number = [i >= first and isinstance(x, _NUMBERS) for i, x in enumerate(leaves)]
    closed = None
    if any(is_number):
        try:
            closed = _make_jaxpr(
                leaves, tree, [a or n for a, n in zip(is_array, is_number, strict=True)]
            )
        except Exception:  # One of them is static. Any other fault comes up again below.
            closed = None
    if closed is None:
        closed = _make_jaxpr(leaves, tree, is_array)

    arrays = [*leaves, *equations.constants(closed).values()]
    named = [getattr(x, "sharding", None) for x in arrays if not isinstance(x, jax.core.Tracer)]
    named += [value for *_, eqn in walk(closed.jaxpr) for value in eqn.params.values()]
    return Step(compat.without_dead_code(closed), _devices_named_by(tuple(named)))
