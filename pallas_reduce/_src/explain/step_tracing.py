"""Tracing any step that a user can call, for `explain` and `compare`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pallas_reduce._src import compat
from pallas_reduce._src.accelerate import modules
from pallas_reduce._src.compat import equations
from pallas_reduce._src.jaxprs import walks
from pallas_reduce._src.jaxprs.evaluation import interleave, negate, those_where

_ARRAYS = (jax.Array, jax.Ref, np.ndarray, jax.ShapeDtypeStruct)
_NUMBERS = (np.generic, bool, int, float, complex)


@dataclasses.dataclass(frozen=True)
class Step:
    """A call as a function of arrays.

    Attributes:
      whole: maps the `arguments` to the call's results, and to the state that it changes.
      names: for each of those, its place in the result or among the call's arguments.
      devices: how many it runs on.
    """

    whole: compat.Jaxpr
    arguments: list[Any]
    names: list[str]
    devices: int

    @functools.cached_property
    def jaxpr(self) -> compat.Jaxpr:
        """The same with no dead code."""
        return compat.without_dead_code(self.whole)


def _devices_named_by(value: object) -> int:
    if isinstance(value, tuple):
        return max(map(_devices_named_by, value), default=1)
    if isinstance(value, jax.sharding.Sharding):
        return value.num_devices
    return value.size if isinstance(value, jax.sharding.Mesh | jax.sharding.AbstractMesh) else 1


def _is_ref(x: object) -> bool:
    return isinstance(x, jax.Ref)


def _value_of(x: Any) -> Any:
    return x[...] if _is_ref(x) else x


def _named_leaves(name: str, tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {name + jax.tree_util.keystr(path): x for path, x in leaves}


def _state(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return _named_leaves("step", fn) | _named_leaves("args", args) | _named_leaves("kwargs", kwargs)


def _traced(leaves: Sequence[Any], tree: Any, is_traced: Sequence[bool]) -> Step:
    names: list[str] = []
    static = those_where(negate(is_traced), leaves)

    def step(*traced: Any) -> list[Any]:
        pairs = zip(leaves, interleave(is_traced, traced, static), strict=True)
        call = tree.unflatten(jax.new_ref(x) if _is_ref(leaf) else x for leaf, x in pairs)
        fn, args, kwargs = call
        before = _state(*call)
        found = _named_leaves("result", fn(*args, **kwargs))
        # What a module or a ref keeps of the call is a result too.
        for name, x in _state(*call).items():
            if _is_ref(x) or x is not before.get(name):
                found[name] = _value_of(x)
        names.extend(name for name, y in found.items() if isinstance(y, jax.Array))
        return [found[name] for name in names]

    arguments = list(map(_value_of, those_where(is_traced, leaves)))
    closed = jax.make_jaxpr(step)(*arguments)
    arrays = [*leaves, *equations.constants(closed).values()]
    named = [getattr(x, "sharding", None) for x in arrays if not isinstance(x, jax.core.Tracer)]
    named += [value for *_, eqn in walks.paths(closed.jaxpr) for value in eqn.params.values()]
    return Step(closed, arguments, names, _devices_named_by(tuple(named)))


def trace(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Step:
    """Traces a call. Modules and refs are copied, so the caller's do not change."""
    fn = modules.as_pytree(compat.without_compiler_options(fn)[0])
    leaves, tree = jax.tree.flatten((fn, args, kwargs))
    is_array = [isinstance(x, _ARRAYS) or hasattr(x, "__jax_array__") for x in leaves]
    # As `jit` would, first take the numbers among the arguments for arrays.
    first = len(jax.tree.leaves(fn))
    is_number = [i >= first and isinstance(x, _NUMBERS) for i, x in enumerate(leaves)]
    if any(is_number):
        # If one of them is static, this fails. Any other fault comes up again below.
        with contextlib.suppress(Exception):
            return _traced(leaves, tree, [a or n for a, n in zip(is_array, is_number, strict=True)])
    return _traced(leaves, tree, is_array)
