"""Which picks a kernel runs as a load of one value, such as a label's logit."""

from __future__ import annotations

from pallas_reduce._src.ir import dtypes, nodes
from pallas_reduce._src.ir.graph import Pick
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.plan.problem import Problem


def _is_one_load(problem: Problem, pick: Pick) -> bool:
    needed = nodes.within_sweep(pick.value)
    has_whole_bytes = all(dtypes.bits(x.dtype) >= 8 for x in problem.operands if x.node in needed)
    return has_whole_bytes and not any(x.op == "iota" for x in needed)


def loaded(problem: Problem) -> dict[Node, Pick]:
    """The picks that a kernel can load, by their folds. Rows must be the last axis."""
    if problem.axes != (len(problem.shape) - 1,):
        return {}
    return {x: pick for x, pick in problem.graph.picks.items() if _is_one_load(problem, pick)}
