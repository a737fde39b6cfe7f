"""Operands that are tables, of which each row reads one entry, such as the weights of experts."""

from __future__ import annotations

from jax import Array
from jax.extend.core import Primitive

looked_up_p = Primitive("looked_up")
looked_up_p.def_abstract_eval(lambda entry, _: entry)


def looked_up(operand: Array, number: Array) -> Array:
    """Says which entry of a table an operand stands for. It has no derivative.

    `operand` must be the program's own, and be used in no other way. `number` is an int32 scalar
    that is in range. The operand's array has the entries along a dimension where the call has size
    1, and a kernel only adds an offset to its address.
    """
    return looked_up_p.bind(operand, number)
