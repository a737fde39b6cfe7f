"""One list of equations, without the small jitted functions that jax.numpy is made of."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import jax
from jax.extend.core import Literal, Var

from pallas_reduce._src import compat
from pallas_reduce._src.accelerate import kinds
from pallas_reduce._src.compat import Atom, Equation, equations
from pallas_reduce._src.jaxprs import names
from pallas_reduce._src.jaxprs.evaluation import variables

# A larger function, such as a layer, is rewritten once, however often it is called.
_MOST_INLINED = 128
_PLAIN = names.REDUCTIONS | names.MOVES | {"broadcast_in_dim", "custom_jvp_call", "iota", "row_map"}
_PLAIN |= {"random_unwrap", "random_wrap"}
_sizes: weakref.WeakKeyDictionary[compat.Jaxpr, float] = weakref.WeakKeyDictionary()


def _size(jaxpr: compat.Jaxpr) -> float:
    """Its equations once it is flat, or infinity if it has more than plain arithmetic."""

    def size_of(eqn: Equation) -> float:
        if eqn.primitive.name == "jit":
            return _size(eqn.params["jaxpr"]) if _only_calls(eqn) else float("inf")
        tests = kinds.is_elementwise, kinds.is_view, kinds.is_draw
        return (
            1 if eqn.primitive.name in _PLAIN or any(test(eqn) for test in tests) else float("inf")
        )

    inner = equations.opened(jaxpr)
    if inner not in _sizes:
        is_closed = not inner.constvars and not inner.effects
        _sizes[inner] = sum(map(size_of, inner.eqns)) if is_closed else float("inf")
    return _sizes[inner]


def _only_calls(eqn: Equation) -> bool:
    """Whether a `jit` asks for nothing, such as a sharding, that inlining it would lose."""
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    places = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    options = (*params["in_layouts"], *params["out_layouts"], *params["donated_invars"])
    inner = equations.opened(params["jaxpr"]).eqns
    has_one_context = all(equations.context_of(x) == equations.context_of(eqn) for x in inner)
    return has_one_context and not (places or any(options) or params["compiler_options_kvs"])


def is_small(jaxpr: compat.Jaxpr) -> bool:
    return _size(jaxpr) <= _MOST_INLINED


def _is_inlined(eqn: Equation) -> bool:
    if eqn.primitive.name != "jit" or eqn.effects:
        return False
    return is_small(eqn.params["jaxpr"]) and _only_calls(eqn)


def _append(
    jaxpr: compat.Jaxpr, given: Sequence[Atom], caller: Equation, flat: list[Equation]
) -> list[Atom]:
    """Appends the equations to `flat`, and returns the results. A callee's variables are new."""
    renamed = dict(zip(jaxpr.invars, given, strict=True))

    def read(atoms: Iterable[Atom]) -> list[Atom]:
        return [x if isinstance(x, Literal) else renamed.get(x, x) for x in atoms]

    for eqn in jaxpr.eqns:
        moved = eqn.replace(invars=read(eqn.invars))
        if caller:
            fresh = [Var(v.aval) for v in eqn.outvars]
            moved = moved.replace(outvars=fresh, source_info=equations.as_called_by(eqn, caller))
        results = moved.outvars
        if _is_inlined(eqn):
            results = _append(equations.opened(eqn.params["jaxpr"]), moved.invars, moved, flat)
        else:
            flat.append(moved)
        renamed.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def without_dead_code(eqns: Sequence[Equation], results: Sequence[Atom]) -> list[Equation]:
    live = set(variables(results))
    kept = []
    for eqn in reversed(eqns):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            live.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def flattened(jaxpr: compat.Jaxpr) -> tuple[list[Equation], list[Atom]]:
    """The live equations, and the results."""
    inner = equations.opened(jaxpr)
    flat: list[Equation] = []
    results = _append(inner, inner.invars, None, flat)
    return without_dead_code(flat, results), results
