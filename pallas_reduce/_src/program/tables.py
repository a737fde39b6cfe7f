"""Operands that are tables, of which a row reads some entries, such as the weights of experts."""

from __future__ import annotations

from jax import Array
from jax.extend.core import Primitive

looked_up_p = Primitive("looked_up")
looked_up_p.def_abstract_eval(lambda entry, number: entry.update(shape=number.shape or entry.shape))


def looked_up(operand: Array, number: Array) -> Array:
    """Says which entry of a table an operand stands for. It has no derivative.

    `operand` must be the program's own, and be used in no other way. Its array has the entries
    along a dimension where the call has size 1. `number` is a 32-bit integer that is in range. If
    it is a scalar, a kernel only adds an offset to the operand's address.

    It may also be a row, if `operand` is a scalar. The result is then a row, and `number` must be
    in range past the row's end too, where a GPU's idle threads compute it.
    """
    return looked_up_p.bind(operand, number)
