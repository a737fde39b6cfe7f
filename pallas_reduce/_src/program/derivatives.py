"""Derivatives of row programs, which are row programs again."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import Literal, Var

from pallas_reduce._src import compat, dtypes
from pallas_reduce._src.ir import vocabulary
from pallas_reduce._src.program import fillers, jaxprs, tracing
from pallas_reduce._src.program.fold import is_row
from pallas_reduce._src.program.jaxprs import interleave, negate, those_where
from pallas_reduce._src.program.program import Program

T = TypeVar("T")
Mask = tuple[bool, ...]


def _only_moves_bits(eqn: compat.Equation) -> bool:
    name = eqn.primitive.name
    return name in tracing.RELABELS or vocabulary.only_moves_bits(name)


def _cached_on_program(derive: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(derive)
    def cached(program: Program, *masks: Mask) -> T:
        key = derive, masks
        if key not in program.derived:  # If two threads get here, both take the first's result.
            with program.precision():
                program.derived.setdefault(key, derive(program, *masks))
        return program.derived[key]

    return cached


def _traced(program: Program, fn: Callable[..., Any], avals: list[compat.Aval]) -> compat.Jaxpr:
    nested = tracing.trace(fn, avals)
    return tracing.inline(nested, program.name, program.length, with_rules=True)


@dataclasses.dataclass(frozen=True)
class Linearized:
    """A JVP in two parts.

    Attributes:
      forward: maps the operands to the results, then to per-row statistics.
      linear: maps the residuals, then the tangents, to the results' tangents.
      residuals: their indices among the operands and `forward`'s results.
      varies: which results have a tangent.
    """

    forward: Program
    linear: Program
    residuals: tuple[int, ...]
    varies: Mask


def _found_again(jvp: compat.Jaxpr) -> set[Var]:
    """What comes from comparing a computed row with its own extreme.

    The backward pass finds such an extreme again, as no order of folding changes it. The gradient
    of `max` then cannot vanish even if XLA, whose rewrites we do not control, rounds the row anew.
    """
    eqns = jvp.jaxpr.eqns
    rounded = (v for e in eqns if not _only_moves_bits(e) for v in e.outvars)
    inexact = jaxprs.downstream(jvp, rounded)
    ties = [e for e in eqns if e.params.get("for_ties")]
    return jaxprs.downstream(
        jvp, [e.outvars[0] for e in ties if inexact.intersection(jaxprs.variables(e.invars))]
    )


def _with_rule_of(eqn: compat.Equation, values: list[Any], args: list[Any]) -> list[Any]:
    """`values`, which are the equation's results, with the derivative that its own rule gives."""

    @jax.custom_jvp
    def given(values: list[Any], args: list[Any]) -> list[Any]:
        return values

    @given.defjvp
    def given_jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        _, moved = jax.jvp(lambda xs: compat.rebind(eqn, xs), primals[1:], tangents[1:])
        return given(*primals), moved

    return given(values, args)


def _with_visible_folds(program: Program, jvp: compat.Jaxpr) -> compat.Jaxpr:
    """Brings the folds out of `custom_jvp` calls, such as softmax's, so that they can be saved.

    The backward pass would otherwise sum again, in another order, and get another row.
    """
    bodies = {}
    for eqn in jvp.jaxpr.eqns:
        if tracing.has_custom_rule(eqn):
            call = tracing.trace(
                lambda *xs, e=eqn: compat.rebind(e, xs), [v.aval for v in eqn.invars]
            )
            body = tracing.inline(call, program.name, program.length, with_rules=False)
            if any(map(_is_fold, body.jaxpr.eqns)):
                bodies[id(eqn)] = body

    def apply(eqn: compat.Equation, args: list[Any]) -> list[Any]:
        if id(eqn) not in bodies:
            return compat.rebind(eqn, args)
        return _with_rule_of(eqn, jaxprs.call(bodies[id(eqn)], lax.stop_gradient(args)), args)

    if not bodies:
        return jvp
    return tracing.trace(lambda *args: jaxprs.call(jvp, args, apply), jvp.in_avals)


def _is_fold(eqn: compat.Equation) -> bool:
    return eqn.primitive.name in ("fold", "reduce_sum")


def _bytes(cut: list[Var]) -> int:
    avals: list[compat.Aval] = [v.aval for v in cut]
    return sum(a.dtype.itemsize * (2**20 if is_row(a) else 1) for a in avals)


def _forward_part(
    jvp: compat.Jaxpr, xs: list[Var], ys: list[compat.Atom], new: list[Var], coded: list[Var]
) -> compat.Jaxpr:
    """Maps `xs` to `ys`, the `new` statistics, and the codes of those that are `coded`."""

    def forward(*args: Any) -> list[Any]:
        values = jaxprs.evaluate(jvp, dict(zip(xs, args, strict=True)), [*ys, *new])
        saved = dict(zip(new, values[len(ys) :], strict=True))
        codes = [fillers.code_of(saved[v]) for v in coded]
        saved.update({v: fillers.finite_part(saved[v]) for v in coded})
        return [*values[: len(ys)], *saved.values(), *codes]

    return tracing.trace(forward, [v.aval for v in xs])


def _linear_part(
    jvp: compat.Jaxpr, cut: list[Var], coded: list[Var], dxs: list[Var], dys: list[Var]
) -> compat.Jaxpr:
    """Maps the `cut`, the codes of its `coded` members, and `dxs`, to `dys`."""

    def linear(*args: Any) -> list[Any]:
        codes = args[len(cut) :][: len(coded)]
        tangents = args[len(cut) + len(coded) :]
        given = dict(zip([*cut, *dxs], [*args[: len(cut)], *tangents], strict=True))
        for v, code in zip(coded, codes, strict=True):
            given[v] = fillers.restored(given[v], code)
        return jaxprs.evaluate(jvp, given, dys)

    codes = [v.aval.update(dtype=fillers.CODE, weak_type=False) for v in coded]
    return tracing.trace(linear, [*(v.aval for v in cut), *codes, *(v.aval for v in dxs)])


@_cached_on_program
def linearize(program: Program, has_tangent: Mask, reusable: Mask) -> Linearized:
    """Splits the JVP so that only operands, `reusable` results and scalars pass between the parts.

    Every other row is computed again, which costs less than a trip through memory.
    """
    closed = program.closed
    arity = len(closed.in_avals)
    count = len(closed.out_avals)
    inexact = [dtypes.is_inexact(aval.dtype) for aval in closed.out_avals]

    def both(*args: Any) -> list[Any]:
        fixed = those_where(negate(has_tangent), args[:arity])
        results, push = jax.linearize(
            lambda *xs: jaxprs.call(closed, interleave(has_tangent, xs, fixed)),
            *those_where(has_tangent, args[:arity]),
        )
        return [*results, *those_where(inexact, push(*args[arity:]))]

    jvp = _traced(program, both, [*closed.in_avals, *those_where(has_tangent, closed.in_avals)])
    jvp = _with_visible_folds(program, jvp)
    xs = jvp.jaxpr.invars[:arity]
    dxs = jvp.jaxpr.invars[arity:]
    ys = jvp.jaxpr.outvars[:count]
    dys = jvp.jaxpr.outvars[count:]
    tangents = jaxprs.downstream(jvp, dxs)
    moves = [not isinstance(dy, Literal) and dy in tangents for dy in dys]
    dys = those_where(moves, dys)

    folded = [v for eqn in jvp.jaxpr.eqns if _is_fold(eqn) for v in eqn.outvars]
    savable = jaxprs.downstream(jvp, [*xs, *folded]) - tangents - _found_again(jvp)
    statistics = [
        v for eqn in jvp.jaxpr.eqns for v in eqn.outvars if v in savable and not is_row(v.aval)
    ]
    offers = [jaxprs.variables(those_where(reusable, ys)), []]
    cut = min((jaxprs.frontier(jvp, dys, [*xs, *statistics, *o]) for o in offers), key=_bytes)
    at_hand = [*xs, *(y if ok else None for y, ok in zip(ys, reusable, strict=True))]
    new = [v for v in cut if v not in at_hand]

    whole = Program(program.name, jvp, program.length, tangents=len(dxs))
    part = dataclasses.replace(program, origins=(*program.origins, whole))
    filled = fillers.reached(jvp)
    coded = [v for v in new if v in filled]
    with whole.precision():
        forward = _forward_part(jvp, xs, ys, new, coded)
        linear = _linear_part(jvp, cut, coded, dxs, dys)
    known = [*at_hand, *new]
    return Linearized(
        forward=dataclasses.replace(part, closed=forward),
        linear=dataclasses.replace(part, name=f"{program.name}_jvp", closed=linear),
        residuals=(*map(known.index, cut), *range(len(known), len(known) + len(coded))),
        varies=tuple(interleave(inexact, moves, [False] * count)),
    )


@_cached_on_program
def transpose(program: Program, linear: Mask, has_cotangent: Mask) -> Program:
    """Maps the operands that are not `linear`, and the results' cotangents, to cotangents."""
    closed = program.closed
    fixed_avals = those_where(negate(linear), closed.in_avals)

    def pull(*args: Any) -> Any:
        fixed = args[: len(fixed_avals)]
        cotangents = list(args[len(fixed_avals) :])

        def push(*tangents: Any) -> list[Any]:
            given = zip(closed.jaxpr.invars, interleave(linear, tangents, fixed), strict=True)
            return jaxprs.evaluate(
                closed, dict(given), those_where(has_cotangent, closed.jaxpr.outvars)
            )

        return jax.linear_transpose(push, *those_where(linear, closed.in_avals))(cotangents)

    pulled = _traced(program, pull, [*fixed_avals, *those_where(has_cotangent, closed.out_avals)])
    name = program.name.removesuffix("_jvp") + "_bwd"
    return dataclasses.replace(program, name=name, closed=pulled, is_backward=True)


@_cached_on_program
def prune(program: Program, used: Mask) -> tuple[Program, Mask]:
    """The program for the `used` results alone, and which operands it still needs."""
    jaxpr = program.closed.jaxpr
    wanted = those_where(used, jaxpr.outvars)
    given = jaxprs.frontier(program.closed, wanted, jaxpr.invars)
    needed = tuple(v in given for v in jaxpr.invars)
    if all(used) and all(needed):
        return program, needed
    closed = tracing.extract(program.closed, given, wanted)
    return dataclasses.replace(program, closed=closed), needed
