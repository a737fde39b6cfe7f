"""The extremes that a backward pass must find again, since a saved one might match nothing.

No order of folding changes an extreme. So the gradient of `max` cannot vanish, even if XLA, whose
rewrites we do not control, rounds the row anew.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set

import numpy as np
from jax.extend.core import Literal, Var

from pallas_reduce._src import compat
from pallas_reduce._src.ir import monoids, vocabulary
from pallas_reduce._src.jaxprs import evaluation
from pallas_reduce._src.program import forms, tracing
from pallas_reduce._src.program.fold import is_row

_EXTREMES = (monoids.MAX, monoids.MIN, monoids.PEAK)


def _only_moves_bits(eqn: compat.Equation) -> bool:
    name = eqn.primitive.name
    return name in tracing.RELABELS or vocabulary.only_moves_bits(name)


def _is_zero(atom: compat.Atom) -> bool:
    return isinstance(atom, Literal) and bool(np.all(atom.val == 0))


def _is_pick(eqn: compat.Equation, producers: Mapping[Var, compat.Equation]) -> bool:
    """Whether this is a sum that takes one value of a row, as in `x[i]`."""
    if eqn.primitive.name != "reduce_sum":
        return False
    selecting = next((producers.get(v) for v in evaluation.variables(eqn.invars)), None)
    if selecting is None or selecting.primitive.name != "select_n":
        return False
    comparing = next((producers.get(v) for v in evaluation.variables(selecting.invars[:1])), None)
    return comparing is not None and comparing.primitive.name == "eq"


def _members(eqn: compat.Equation, producers: Mapping[Var, compat.Equation]) -> list[Var]:
    """The scalar results that are values of the operand, and so tie with one of those."""
    name = eqn.primitive.name
    if name == "largest":
        return eqn.outvars[: eqn.params["k"]]
    if name in ("slice", "split"):
        return [v for v in eqn.outvars if not is_row(v.aval)]
    is_extreme = name == "fold" and eqn.params["monoid"] in _EXTREMES
    return eqn.outvars[:1] if is_extreme or name == "cutoff" or _is_pick(eqn, producers) else []


def _comparisons_with(
    closed: compat.Jaxpr, extremes: Sequence[Var], rows: Set[Var]
) -> Iterator[Var]:
    """The rows such as `x == extreme`, `x >= 0.1 * extreme` and `x - extreme == 0`.

    `rows` are the variables that differ along the row. A stack of scalars is not one of them.
    """
    levels = set(extremes)
    gaps: set[Var] = set()
    for eqn in closed.jaxpr.eqns:
        name = eqn.primitive.name
        operands = evaluation.variables(eqn.invars)
        has_level = not levels.isdisjoint(operands)
        if rows.isdisjoint(eqn.outvars):
            levels.update(eqn.outvars if has_level else ())
        elif name == "sub":
            gaps.update(eqn.outvars if has_level else ())
        elif name in vocabulary.COMPARISONS:
            is_gap_to_zero = gaps.intersection(operands) and any(map(_is_zero, eqn.invars))
            if has_level or is_gap_to_zero:
                yield eqn.outvars[0]


def must_recompute(
    jvp: compat.Jaxpr, tangents: Sequence[Var], saved: Sequence[Var], recomputed: Sequence[Var]
) -> set[Var]:
    """Returns the values that the backward pass must compute again, and not take as residuals.

    The gradient of max tests `row == max`. If the backward pass rounds the row differently, a saved
    max may equal no element. The same holds for any value of a row that is compared with that row.

    Args:
      tangents: the results of the linear part.
      saved: the scalars that it could be given.
      recomputed: the operands that are themselves computed again. They are outside the promise of
        `ir/strictness.py`, so the comparisons that a user writes count too.
    """
    eqns = jvp.jaxpr.eqns
    rounded = (v for eqn in eqns if not _only_moves_bits(eqn) for v in eqn.outvars)
    inexact = evaluation.downstream(jvp, [*rounded, *recomputed])
    from_recomputed = evaluation.downstream(jvp, recomputed)
    rows = forms.rows_from(jvp, jvp.jaxpr.invars)
    producers = {v: eqn for eqn in eqns for v in eqn.outvars}
    extremes = []
    for eqn in eqns:
        operands = evaluation.variables(eqn.invars)
        if eqn.params.get("for_ties") and inexact.intersection(operands):
            extremes.append(eqn.outvars[0])
        elif from_recomputed.intersection(operands) and (members := _members(eqn, producers)):
            compared = list(_comparisons_with(jvp, members, rows))
            if set(compared).intersection(evaluation.frontier(jvp, tangents, [*saved, *compared])):
                extremes += members
    return evaluation.downstream(jvp, extremes)
