"""What the two primitives, `row_map` and `head`, share in how they are defined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from pallas_reduce._src import compat
from pallas_reduce._src.compat import rules
from pallas_reduce._src.jaxprs.evaluation import those_where
from pallas_reduce._src.program.program import Program

Params = dict[str, Any]


def define(name: str, program_of: Callable[[Params], Program]) -> Primitive:
    """Makes a primitive with several results, which an eager call compiles by itself.

    `debug_nans` and checkify report it by the name of its program.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    def run_eagerly(*operands: Array, **params: Any) -> list[Array]:
        program = program_of(params)
        # The jitted function is kept with the program, so that it goes when that does.
        key = primitive, frozenset(params.items())
        if key not in program.derived:
            run = compat.as_one_operation(lambda *xs: primitive.bind(*xs, **params), program.name)
            program.derived.setdefault(key, jax.jit(run))
        with jax.disable_jit(False), program.precision():
            return program.derived[key](*operands)

    primitive.def_impl(run_eagerly)
    rules.register_nan_check(primitive, lambda params: program_of(params).name)
    return primitive


def are_nonzero(tangents: Sequence[Any]) -> tuple[bool, ...]:
    """Which tangents are neither symbolic zeros nor those of integers."""
    zeros = ad.Zero, jax.custom_derivatives.SymbolicZero
    return tuple(not isinstance(t, zeros) and t.dtype != jax.dtypes.float0 for t in tangents)


def narrowed(
    eqn: compat.Equation, needed: Sequence[bool], used: Sequence[bool], **changes: Any
) -> tuple[list[bool], compat.Equation]:
    """A dead-code rule's answer: `eqn` with only the `needed` operands and the `used` results."""
    invars = those_where(needed, eqn.invars)
    outvars = those_where(used, eqn.outvars)
    return list(needed), eqn.replace(invars=invars, outvars=outvars, params=eqn.params | changes)
