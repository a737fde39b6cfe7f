"""Letting a traced function change Flax NNX modules in place.

NNX lets only the trace that owns a module change it. Copies would do for the values, but would lose
the modules' identity, their tied weights and their refs. So the modules are lent to the new trace.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from pallas_reduce._src.accelerate.references import Reach


def _records_of_ownership(reach: Reach) -> list[Any]:
    """Those of the modules and variables that the running trace may change."""
    module = sys.modules.get("flax.nnx.tracers")
    return [x for x in reach.of_type(module.TraceState) if x.is_valid()] if module else []


def count_as_data(kind: type) -> None:
    """Lets an NNX module keep an object of this pytree type as it keeps a submodule."""
    if nnx := sys.modules.get("flax.nnx"):
        nnx.register_data_type(kind)


class Loan:
    """The modules that a call can reach, and may change. Without NNX there are none."""

    def __init__(self, roots: Iterable[object]) -> None:
        nnx = sys.modules.get("flax.nnx")
        reach = Reach(roots if nnx else ())
        variables = reach.of_type(nnx.Variable) if nnx else []
        nodes = reach.of_type(nnx.Pytree) if nnx else []
        self.objects = [*variables, *nodes]
        self._records = _records_of_ownership(reach)
        self._values = [(x, x.get_raw_value()) for x in variables]
        self._attributes = [(x, dict(vars(x))) for x in nodes]

    def hand_over(self) -> None:
        """Makes the running trace the owner."""
        for record in self._records:
            record.__init__()

    def include(self, reach: Reach) -> None:
        """Adds the modules and variables that the running trace has made."""
        self._records += _records_of_ownership(reach)

    def undo(self) -> None:
        """Gives the modules what they had at first, so that a failed call leaves no tracer."""
        for variable, value in self._values:
            if variable.get_raw_value() is not value:
                variable.set_raw_value(value)
        for node, attributes in self._attributes:
            vars(node).update(attributes)
            for name in vars(node).keys() - attributes.keys():
                del vars(node)[name]
