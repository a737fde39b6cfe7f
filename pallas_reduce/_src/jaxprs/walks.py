"""Looking into a jaxpr's equations, and into the jaxprs that they hold."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.core import jaxprs_in_params

from pallas_reduce._src.compat import Equation, Jaxpr, equations
from pallas_reduce._src.jaxprs import names

# An equation, after those that it lies in.
Path = tuple[Equation, ...]


def paths(jaxpr: Jaxpr, around: Path = ()) -> Iterator[Path]:
    """The path to each equation at any depth, in program order."""
    for eqn in jaxpr.eqns:
        yield (*around, eqn)
        for inner in jaxprs_in_params(eqn.params):
            yield from paths(inner, (*around, eqn))


def callee(eqn: Equation) -> Jaxpr | None:
    """The body of a call that XLA inlines, if its arguments are the equation's operands."""
    if eqn.primitive.name not in names.CALLS:
        return None
    body = eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr")
    return body if body and len(equations.opened(body).invars) == len(eqn.invars) else None


def is_view(eqn: Equation) -> bool:
    """Whether the result is the first operand's array, perhaps under another shape."""
    is_transposing = eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    if eqn.primitive.name not in names.VIEWS or is_transposing:
        return False
    return eqn.invars[0].aval.size == eqn.outvars[0].aval.size
