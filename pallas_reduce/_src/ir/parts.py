"""How a graph's inputs and results lie in a call's arrays, where one array holds several."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Part:
    """Number `index` of `count` equal stretches of an array, along the row's last axis.

    A stretch is a row or a single scalar.

    Attributes:
      array: which of the call's operands or results it lies in.
      step: for a row that is the same within each group of this many values, of which the array
        holds only one.
    """

    array: int
    index: int = 0
    count: int = 1
    step: int = 1

    @property
    def is_whole(self) -> bool:
        return self.count == self.step == 1


@dataclasses.dataclass(frozen=True)
class Packing:
    """A part for each input and result of a graph, whose rows are a program's cut in `cuts`."""

    inputs: tuple[Part, ...]
    outputs: tuple[Part, ...]
    cuts: int = 1
