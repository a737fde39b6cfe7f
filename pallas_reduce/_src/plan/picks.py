"""Sums that only pick one value of a row, such as a label's logit. A kernel can load that value."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pallas_reduce._src.ir import dtypes, monoids, nodes
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.plan.problem import Problem


@dataclasses.dataclass(frozen=True)
class Pick:
    """The row `value` at the scalar `position`, or zero if the row has no such position."""

    value: Node
    position: Node


def _position(counter: Node, wanted: Node) -> Node | None:
    """Where a row equals a scalar, if the row counts up from some scalar, as a shard's does."""
    if wanted.is_row:
        return None
    if counter.op == "iota":
        return wanted
    if counter.op == "mul" and counter.args[1] is nodes.constant(1, counter.dtype):
        return _position(counter.args[0], wanted)
    if counter.op == "add" and not counter.args[0].is_row:
        return _position(counter.args[1], wanted - counter.args[0])
    return None


def pick_of(fold: Node) -> Pick | None:
    if fold.param is not monoids.SUM or fold.args[0].op != "select":
        return None
    test, value, other = fold.args[0].args
    if test.op != "eq" or other is not nodes.constant(0, other.dtype):
        return None
    position = _position(*test.args) or _position(*test.args[::-1])
    needs_neighbours = any(x.op in ("group", "lookup") for x in _needed(value))
    return Pick(value, position) if position and not needs_neighbours else None


def _needed(value: Node) -> list[Node]:
    return nodes.walk([value], needs=lambda x: x.args if x.is_row else ())


def _is_one_load(problem: Problem, pick: Pick) -> bool:
    needed = _needed(pick.value)
    has_whole_bytes = all(dtypes.bits(x.dtype) >= 8 for x in problem.operands if x.node in needed)
    return has_whole_bytes and not any(x.op == "iota" for x in needed)


def picks_of(problem: Problem, stage: Sequence[Node]) -> dict[Node, Pick]:
    """Those of a stage's folds that a kernel can load, for rows that are the last axis."""
    if problem.axes != (len(problem.shape) - 1,):
        return {}
    found = {fold: pick_of(fold) for fold in stage}
    return {fold: pick for fold, pick in found.items() if pick and _is_one_load(problem, pick)}
