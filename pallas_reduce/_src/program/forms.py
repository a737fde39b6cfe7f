"""What a program's operands and results can be. Their shapes tell, so derivatives inherit it.

| Form | Shape | Is |
|---|---|---|
| scalar | only ones | One value for the row. |
| row | `(n,)` | The row, or some of its equal parts. |
| stack | `(1, k)` | A few scalars side by side, such as those of `top_k`. |
| groups | `(g, 1)` | One value for each group of neighbours, such as the scales of `quantize`. |
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

from jax.extend.core import Var

from pallas_reduce._src import compat
from pallas_reduce._src.jaxprs import evaluation
from pallas_reduce._src.program.fold import is_row

# Each part of a row, and each scalar of a stack, has code of its own in a kernel.
MOST_PARTS = 8
MOST_STACKED = 64


class Form(enum.Enum):
    SCALAR = enum.auto()
    ROW = enum.auto()
    STACK = enum.auto()
    GROUPS = enum.auto()

    def shape_for(self, size: int) -> tuple[int, ...]:
        return {Form.STACK: (1, size), Form.GROUPS: (size, 1)}.get(self, (size,))

    @property
    def is_per_row(self) -> bool:
        """Whether every device that has a piece of the row has all of it."""
        return self in (Form.SCALAR, Form.STACK)


def form_of(aval: compat.Aval) -> Form:
    if not is_row(aval):
        return Form.SCALAR
    if aval.ndim == 1:
        return Form.ROW
    return Form.STACK if aval.shape[0] == 1 else Form.GROUPS


def rows_from(closed: compat.Jaxpr, sources: Sequence[Var]) -> set[Var]:
    """The rows among `sources`, and those that are computed from them with no scalar between."""
    rows = {v for v in sources if is_row(v.aval)}
    for eqn in closed.jaxpr.eqns:
        if rows.intersection(evaluation.variables(eqn.invars)):
            rows.update(v for v in eqn.outvars if is_row(v.aval))
    return rows


def are_parts(size: compat.Size, length: compat.Size) -> bool:
    """Whether `size` values are some equal parts of a row of `length`."""
    if size == length:
        return True
    if not (isinstance(size, int) and isinstance(length, int) and size):
        return False
    part = math.gcd(size, length)
    return part > 1 and length // part <= MOST_PARTS


def is_stackable(size: compat.Size) -> bool:
    return isinstance(size, int) and 0 < size <= MOST_STACKED
