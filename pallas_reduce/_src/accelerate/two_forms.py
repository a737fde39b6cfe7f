"""A call with two forms of one function: one to run, and one to differentiate.

`jax.custom_jvp` says the same, but is not safe for it. Under `vmap`, its function and its rule may
each put the mapped axis in a place of their own, and once the call is staged JAX reads the rule's
results as if they had the function's. Here both forms are jaxprs, which are batched together.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir

from pallas_reduce._src import compat
from pallas_reduce._src.compat import Jaxpr, rules
from pallas_reduce._src.compat.rules import Dim, Mask
from pallas_reduce._src.jaxprs.evaluation import interleave, negate, those_where
from pallas_reduce._src.primitive import definition
from pallas_reduce._src.program.fold import zero_tangent

two_forms_p = Primitive("two_forms")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Hidden:
    """Keeps a jaxpr that does not run from whoever walks through a program's inner jaxprs."""

    jaxpr: Jaxpr

    def __repr__(self) -> str:
        return "..."


def call(to_run: Jaxpr, to_differentiate: Jaxpr, operands: Sequence[Array]) -> list[Array]:
    """Applies two jaxprs that differ only in rounding. Neither has constants or effects.

    Under `vmap`, the results have their mapped axes where `to_differentiate` puts them. An operand
    that `to_run` returns as it is stays that operand under differentiation, too: only its tangent
    is taken from `to_differentiate`.
    """
    return two_forms_p.bind(*operands, jaxpr=to_run, differentiated=_Hidden(to_differentiate))


def _run(*operands: Array, jaxpr: Jaxpr, **_: Any) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _jvp_with_zeros(
    fn: Callable[..., list[Array]], primals: Sequence[Array], tangents: Sequence[Any]
) -> tuple[list[Array], list[Any]]:
    """`jax.jvp` gives real zeros, which would have code behind `stop_gradient` differentiated."""
    moves = [not isinstance(t, ad.Zero) for t in tangents]
    fixed = those_where(negate(moves), primals)
    varying: set[int] = set()

    def watch(results: Any, moved: Any) -> tuple[Any, Any]:
        varying.update(i for i, t in enumerate(moved) if not isinstance(t, SymbolicZero))
        return list(results), list(moved)

    watched = jax.custom_jvp(lambda *results: list(results))
    watched.defjvp(watch, symbolic_zeros=True)
    results, moved = jax.jvp(
        lambda *xs: watched(*fn(*interleave(moves, xs, fixed))),
        those_where(moves, primals),
        those_where(moves, tangents),
    )
    return results, [moved[i] if i in varying else zero_tangent(y) for i, y in enumerate(results)]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Jaxpr, differentiated: _Hidden
) -> tuple[list[Array], list[Any]]:
    results, moved = _jvp_with_zeros(jaxpr_as_fun(differentiated.jaxpr), primals, tangents)
    given = dict(zip(map(id, jaxpr.jaxpr.invars), primals, strict=True))
    pairs = zip(jaxpr.jaxpr.outvars, results, strict=True)
    return [given.get(id(v), y) for v, y in pairs], moved


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr, **_: Any) -> list[Any]:
    is_linear = list(map(ad.is_undefined_primal, operands))
    fixed = those_where(negate(is_linear), operands)
    pull = jax.linear_transpose(
        lambda *xs: _run(*interleave(is_linear, xs, fixed), jaxpr=jaxpr),
        *(x.aval for x in those_where(is_linear, operands)),
    )
    gradients = pull(list(map(ad.instantiate_zeros, cotangents)))
    return interleave(is_linear, gradients, [None] * len(operands))


def _batch(
    axis_data: Any,
    operands: Sequence[Array],
    dims: Sequence[Dim],
    *,
    jaxpr: Jaxpr,
    differentiated: _Hidden,
) -> tuple[list[Array], Sequence[Dim]]:
    to_differentiate, result_dims = rules.batched(differentiated.jaxpr, axis_data, dims)
    to_run = rules.batched_to(jaxpr, axis_data, dims, result_dims)
    return call(to_run, to_differentiate, operands), result_dims


def _operands_for(used: Sequence[bool], params: dict[str, Any]) -> Mask:
    forms = params["jaxpr"], params["differentiated"].jaxpr
    needs = [rules.pruned(form, used)[1] for form in forms]
    return tuple(map(any, zip(*needs, strict=True)))


def _dce(used: list[bool], eqn: compat.Equation) -> tuple[list[bool], compat.Equation]:
    if not any(used):
        return [False] * len(eqn.invars), None
    needed = _operands_for(used, eqn.params)
    to_run, _ = rules.pruned(eqn.params["jaxpr"], used, needed)
    to_differentiate, _ = rules.pruned(eqn.params["differentiated"].jaxpr, used, needed)
    hidden = _Hidden(to_differentiate)
    return definition.narrowed(eqn, needed, used, jaxpr=to_run, differentiated=hidden)


def _unknown_results(is_unknown: Mask, params: dict[str, Any]) -> Mask:
    results = range(len(params["jaxpr"].out_avals))
    needs = (_operands_for([i == k for i in results], params) for k in results)
    return tuple(any(those_where(is_unknown, needed)) for needed in needs)


two_forms_p.multiple_results = True
two_forms_p.def_impl(_run)
two_forms_p.def_abstract_eval(lambda *_, jaxpr, differentiated: jaxpr.out_avals)
ad.primitive_jvps[two_forms_p] = _jvp
ad.primitive_transposes[two_forms_p] = _transpose
rules.register_batching(two_forms_p, _batch)
rules.register_dce(two_forms_p, _dce)
rules.register_partial_eval(
    two_forms_p,
    unknown_results=_unknown_results,
    bind_apart=lambda _, operands, params: _run(*operands, **params),
    only_results=_dce,
)
rules.register_checks(two_forms_p, _run)
mlir.register_lowering(two_forms_p, mlir.lower_fun(_run, multiple_results=True))
