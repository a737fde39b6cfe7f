"""A row program as plain data: what planners read and back ends run."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pallas_reduce._src import dtypes
from pallas_reduce._src.program import monoids, nodes
from pallas_reduce._src.program.nodes import Node, rebuild


@dataclasses.dataclass(frozen=True)
class Output:
    """A result. `value` is rounded to `dtype` as it is stored, after any sum over rows."""

    value: Node
    dtype: np.dtype
    is_row: bool


class Strictness(enum.IntEnum):
    """What must give the same bits in every kernel of a program. `strictness.py` says why."""

    NONE = 0
    ARITHMETIC = 1  # Each product and each sum is rounded by itself.
    FUNCTIONS = 2  # Also `exp`, division and the like, so one back end runs all the kernels.


@dataclasses.dataclass(frozen=True)
class Graph:
    """`whole` is the graph that this one is a part of, if all parts must take one back end."""

    name: str
    inputs: tuple[Node, ...]
    outputs: tuple[Output, ...]
    is_backward: bool = False
    strictness: Strictness = Strictness.NONE
    whole: Graph | None = None

    @property
    def values(self) -> list[Node]:
        return [output.value for output in self.outputs]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return nodes.walk(self.values)

    @functools.cached_property
    def stages(self) -> list[list[Node]]:
        """The folds, in rounds. Each round needs the results of the one before."""
        folds = [x for x in self.nodes if x.op == "fold"]
        return [[x for x in folds if x.depth == d] for d in sorted({x.depth for x in folds})]

    @functools.cached_property
    def passes(self) -> list[list[Node]]:
        """What each sweep along the row computes: one per stage, and one for row results."""
        sweeps = [[arg for fold in stage for arg in fold.args] for stage in self.stages]
        rows = [output.value for output in self.outputs if output.is_row]
        return [*sweeps, rows] if rows else sweeps

    def rows_read(self, roots: Sequence[Node]) -> list[Node]:
        """The row inputs that one sweep reads to compute `roots`."""
        reached = set(nodes.walk(roots, {x for x in self.nodes if not x.is_row}))
        return [x for x in self.inputs if x.is_row and x in reached]

    @functools.cached_property
    def reread(self) -> list[Node]:
        """The row inputs that more than one sweep reads."""
        reads = [x for roots in self.passes for x in self.rows_read(roots)]
        return [x for x in self.inputs if reads.count(x) > 1]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for programs of the same structure, in any process."""
        number = {x: i for i, x in enumerate(dict.fromkeys([*self.inputs, *self.nodes]))}
        lines = [
            (x.op, x.dtype.name, x.is_row, _describe(x), [number[arg] for arg in x.args])
            for x in number
        ]
        results = [(number[y.value], y.dtype.name, y.is_row) for y in self.outputs]
        return hashlib.sha256(repr((lines, results)).encode()).hexdigest()[:16]

    def rewritten(
        self,
        rule: Callable[[Node, list[Node]], Node] = rebuild,
        replace: Mapping[Node, Node] | None = None,
    ) -> Graph:
        values = nodes.rewrite(self.values, rule, replace)
        outputs = zip(self.outputs, values, strict=True)
        return dataclasses.replace(
            self, outputs=tuple(dataclasses.replace(y, value=value) for y, value in outputs)
        )


def _describe(x: Node) -> str:
    return (
        "" if x.op == "input" else x.param.tobytes().hex() if x.op == "constant" else str(x.param)
    )


def length_as(length: Any, dtype: np.dtype) -> Node:
    if isinstance(length, int):
        return nodes.constant(length, dtype)
    return nodes.convert(nodes.node("dimension", dtypes.INT32, (), length), dtype)


def with_elementary_folds(graph: Graph, length: Any) -> Graph:
    """Spells compound monoids out, for back ends to which another sweep costs little.

    The formulas then share work with the rest of the program, such as softmax's exponentials.
    """

    def count_directly(x: Node, args: list[Node]) -> Node:
        is_sum = x.op == "field" and args[0].param is monoids.SUM
        if is_sum and args[0].args[0] is nodes.convert(monoids.EVERY, x.dtype):
            return length_as(length, x.dtype)
        return rebuild(x, args)

    def spell_out(x: Node, args: list[Node]) -> Node:
        if x.op == "field" and not args[0].param.combine:
            return args[0].param.tile(monoids.EVERY, *args[0].args)[x.param]
        if x.op == "mul":  # The formulas' own products must match the program's to be shared.
            return nodes.apply("mul", *args)
        return rebuild(x, args)

    return graph.rewritten(spell_out).rewritten(count_directly)
