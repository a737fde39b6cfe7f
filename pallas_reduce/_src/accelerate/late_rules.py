"""Custom rules that close over a value which the traced function computes.

Such a rule runs when the program is differentiated, and its closure then holds a tracer of a trace
that has ended. So as soon as the real value is computed, it takes that tracer's place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Effect, Primitive, jaxprs_in_params

from pallas_reduce._src.accelerate.references import Reach
from pallas_reduce._src.compat import Equation, Jaxpr, equations, tracers

# The rewriter keeps equations with effects, and keeps their order. JAX never sees this one, since
# it works out the effects again when the equations are bound.
_IN_ORDER = frozenset({Effect()})


class _Handover(Primitive):
    """Calls a Python function with its operand while the jaxpr is evaluated, and stages nothing."""

    multiple_results = True

    def bind(self, *operands: Any, receiver: Callable[[Any], None]) -> list[Any]:  # type: ignore[override, unused-ignore]
        receiver(*operands)
        return []


_handover_p = _Handover("handover")


def _rules_in(eqn: Equation, seen: dict[Jaxpr, list[object]]) -> Iterator[object]:
    """The Python parameters of the equation's custom calls, at any depth."""
    if equations.has_python_rules(eqn):
        yield eqn.params
    for inner in jaxprs_in_params(eqn.params):
        if inner not in seen:
            found = (rules for x in inner.eqns for rules in _rules_in(x, seen))
            seen[inner] = list({id(rules): rules for rules in found}.values())
        yield from seen[inner]


def _replace(rules: Sequence[object], trace: tracers.Trace, atom: Any, value: Any) -> None:
    reach = Reach(rules)
    reach.replace({id(x): value for x in reach.tracers_of(trace) if tracers.atom_of(x) is atom})


def with_handovers(jaxpr: Jaxpr, trace: tracers.Trace) -> Jaxpr:
    """Adds the equations that hand the rules their values. Most jaxprs need none."""
    inner = equations.opened(jaxpr)
    seen: dict[Jaxpr, list[object]] = {}
    rules = [list(_rules_in(eqn, seen)) for eqn in inner.eqns]
    every_rule = [x for some in rules for x in some]
    reach = Reach(every_rule)
    for tracer in reach.of_type(jax.core.Tracer):
        tracers.revive_if_mapped(tracer)
    held = map(tracers.atom_of, reach.tracers_of(trace))
    waiting = {id(atom): atom for atom in held}
    if not waiting:
        return jaxpr

    def handover(atom: Any) -> Equation:
        receiver = functools.partial(_replace, every_rule, trace, atom)
        return inner.eqns[0].replace(
            primitive=_handover_p,
            invars=[atom],
            outvars=[],
            params={"receiver": receiver},
            effects=_IN_ORDER,
        )

    eqns = []
    for eqn, own in zip(inner.eqns, rules, strict=True):
        needs_values = Reach(own).tracers_of(trace)
        eqns.append(eqn.replace(effects=eqn.effects | _IN_ORDER) if needs_values else eqn)
        eqns += [handover(waiting.pop(id(v))) for v in eqn.outvars if id(v) in waiting]
    constants = map(handover, waiting.values())
    return equations.with_equations(jaxpr, [*constants, *eqns], inner.outvars)
