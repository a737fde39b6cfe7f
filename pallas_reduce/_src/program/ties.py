"""The extremes that a backward pass must find again, since a saved one might match nothing.

No order of folding changes an extreme. So the gradient of `max` cannot vanish, even if XLA, whose
rewrites we do not control, rounds the row anew.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from jax.extend.core import Literal, Var

from pallas_reduce._src import compat
from pallas_reduce._src.ir import monoids, vocabulary
from pallas_reduce._src.program import jaxprs, tracing
from pallas_reduce._src.program.fold import is_row


def _only_moves_bits(eqn: compat.Equation) -> bool:
    name = eqn.primitive.name
    return name in tracing.RELABELS or vocabulary.only_moves_bits(name)


def _is_zero(atom: compat.Atom) -> bool:
    return isinstance(atom, Literal) and bool(np.all(atom.val == 0))


def _comparisons_with(closed: compat.Jaxpr, extreme: Var) -> Iterator[Var]:
    """The rows such as `x == extreme`, `x >= 0.1 * extreme` and `x - extreme == 0`."""
    levels = {extreme}
    gaps: set[Var] = set()
    for eqn in closed.jaxpr.eqns:
        name = eqn.primitive.name
        operands = jaxprs.variables(eqn.invars)
        has_level = not levels.isdisjoint(operands)
        if not is_row(eqn.outvars[0].aval) or name in tracing.RELABELS:
            levels.update(eqn.outvars if has_level else ())
        elif name == "sub":
            gaps.update(eqn.outvars if has_level else ())
        elif name in vocabulary.COMPARISONS:
            is_gap_to_zero = gaps.intersection(operands) and any(map(_is_zero, eqn.invars))
            if has_level or is_gap_to_zero:
                yield eqn.outvars[0]


def found_again(
    jvp: compat.Jaxpr, tangents: Sequence[Var], saved: Sequence[Var], unsteady: Sequence[Var]
) -> set[Var]:
    """What comes from comparing a computed row with its own extreme.

    Args:
      tangents: the results of the linear part.
      saved: the scalars that it could be given.
      unsteady: the operands that are themselves computed again. They are outside the promise of
        `ir/strictness.py`, so the comparisons that a user writes count too.
    """
    eqns = jvp.jaxpr.eqns
    rounded = (v for eqn in eqns if not _only_moves_bits(eqn) for v in eqn.outvars)
    inexact = jaxprs.downstream(jvp, [*rounded, *unsteady])
    from_unsteady = jaxprs.downstream(jvp, unsteady)
    extremes = []
    for eqn in eqns:
        operands = jaxprs.variables(eqn.invars)
        is_extreme = eqn.primitive.name == "cutoff" or (
            eqn.primitive.name == "fold"
            and eqn.params["monoid"] in (monoids.MAX, monoids.MIN, monoids.PEAK)
        )
        if eqn.params.get("for_ties") and inexact.intersection(operands):
            extremes.append(eqn.outvars[0])
        elif is_extreme and from_unsteady.intersection(operands):
            compared = list(_comparisons_with(jvp, eqn.outvars[0]))
            if set(compared).intersection(jaxprs.frontier(jvp, tangents, [*saved, *compared])):
                extremes.append(eqn.outvars[0])
    return jaxprs.downstream(jvp, extremes)
