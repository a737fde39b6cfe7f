"""Keeping checkify's automatic checks alive inside a cluster.

checkify looks at each index, divisor and intermediate value of a program, and a kernel shows it
none. So under checkify, a second call finds the steps of the cluster that go wrong in any row, and
each step is replayed on a scalar with the same fault. JAX's own rules then report it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from pallas_reduce._src import compat
from pallas_reduce._src.accelerate.remarks import CLUSTER
from pallas_reduce._src.backends.catalog import FALLBACK
from pallas_reduce._src.compat import Equation, rules
from pallas_reduce._src.ir import dtypes, vocabulary
from pallas_reduce._src.jaxprs import evaluation
from pallas_reduce._src.primitive.call import Call
from pallas_reduce._src.primitive.row_map import row_map, row_map_p
from pallas_reduce._src.program import tracing
from pallas_reduce._src.program.program import Program

# Marks are `name` equations, which JAX keeps on values when it differentiates, and kernels ignore.
_INDEX = "an index below "
_ENTERING = "enters an operation of ours"
_LEAVING = "leaves an operation of ours"


def as_index(index: Array, length: int) -> Array:
    """Marks a position in a row of that length."""
    return checkpoint_name(index, f"{_INDEX}{length}")


def entering(operands: Sequence[Array]) -> list[Array]:
    """Marks the operands of an operation of ours. Masks make NaN inside those on purpose."""
    return [checkpoint_name(x, _ENTERING) for x in operands]


def leaving(results: Sequence[Array]) -> list[Array]:
    return [checkpoint_name(y, _LEAVING) for y in results]


def _mark_of(eqn: Equation) -> str:
    return eqn.params["name"] if eqn.primitive.name == "name" else ""


def _users_steps(program: Program, flat: compat.Jaxpr) -> Iterator[Equation]:
    """The equations that stand for the user's own arithmetic."""
    origins = (eqn for origin in program.origins for eqn in origin.closed.jaxpr.eqns)
    if program.name != CLUSTER and _ENTERING in map(_mark_of, origins):
        return  # Tangents have no marks, so a derivative's steps cannot be told apart.
    ours: set[compat.Atom] = set()
    for eqn in flat.jaxpr.eqns:
        reads_ours = not ours.isdisjoint(evaluation.variables(eqn.invars))
        if _mark_of(eqn) == _ENTERING or (reads_ours and _mark_of(eqn) != _LEAVING):
            ours.update(eqn.outvars)
        elif eqn.primitive.name == "reduce_sum" or vocabulary.is_elementwise(eqn.primitive.name):
            yield eqn


@dataclasses.dataclass(frozen=True)
class _Watched:
    """The equations of a flat program that can go wrong, by the kind of fault."""

    indices: list[Equation]
    divisions: list[Equation]
    arithmetic: list[Equation]

    def findings(self, flat: compat.Jaxpr, *operands: Array) -> list[Array]:
        """For one row: each index, whether each divisor is zero, and whether each value is NaN."""
        given = dict(zip(flat.jaxpr.invars, operands, strict=True))
        indices, divisors, values = (
            evaluation.evaluate(flat, given, atoms)
            for atoms in (
                [eqn.outvars[0] for eqn in self.indices],
                [eqn.invars[1] for eqn in self.divisions],
                [eqn.outvars[0] for eqn in self.arithmetic],
            )
        )
        return [
            *(jnp.reshape(index, ()) for index in indices),
            *(jnp.any(jnp.equal(divisor, 0)) for divisor in divisors),
            *(jnp.any(jnp.isnan(value)) for value in values),
        ]

    def replay(self, findings: Sequence[Array]) -> None:
        found = iter(findings)
        for eqn, index in zip(self.indices, found, strict=False):
            row = jnp.zeros(int(_mark_of(eqn).removeprefix(_INDEX)))
            worst = jnp.where(index.min() < 0, index.min(), index.max())
            lax.gather(row, worst[None], lax.GatherDimensionNumbers((), (0,), (0,)), (1,))
        for _, is_zero in zip(self.divisions, found, strict=False):
            lax.div(1, jnp.where(is_zero.any(), 0, 1))
        for eqn, is_nan in zip(self.arithmetic, found, strict=False):
            sample = jnp.where(is_nan.any(), jnp.nan, 1.0)
            compat.rebind(eqn, [_filled(x.aval, sample) for x in eqn.invars])


def _filled(aval: compat.Aval, sample: Array) -> Array:
    value = sample if dtypes.is_float(aval.dtype) else 1
    return jnp.full((1,) * aval.ndim, value, aval.dtype)


def _replay_faults(*operands: Array, **params: Any) -> None:
    call = Call(**params)
    program = call.program
    if not program.name.startswith(CLUSTER):
        return
    with program.precision(), compat.unchecked_types():
        flat = tracing.inline(program.closed, program.name, program.length, with_rules=False)
        steps = list(_users_steps(program, flat))
        watched = _Watched(
            indices=[eqn for eqn in flat.jaxpr.eqns if _mark_of(eqn).startswith(_INDEX)],
            divisions=[eqn for eqn in steps if eqn.primitive.name == "div"],
            arithmetic=[eqn for eqn in steps if dtypes.is_float(eqn.outvars[0].aval.dtype)],
        )
        nested = tracing.trace(lambda *xs: watched.findings(flat, *xs), flat.in_avals)
        closed = tracing.inline(nested, "checkify", program.length, with_rules=False)
        probe = Program("checkify", closed, program.length)
        summed = ((),) * len(closed.out_avals)
        watched.replay(row_map(call, operands, program=probe, summed=summed, backend=FALLBACK.name))


rules.register_checks(row_map_p, _replay_faults)
