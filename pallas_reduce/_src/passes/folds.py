"""Spelling compound monoids out as rounds of elementary ones."""

from __future__ import annotations

from pallas_reduce._src.ir import monoids, nodes
from pallas_reduce._src.ir.graph import Graph
from pallas_reduce._src.ir.nodes import Node


def _as_elementary_folds(x: Node, args: list[Node]) -> Node:
    if x.op == "field" and not args[0].param.combine:
        (fold,) = args
        return fold.param.state_of(monoids.EVERY, *fold.args)[x.param]
    if x.op == "mul":  # Unmarked, the formulas' products match the program's, and are shared.
        return nodes.apply("mul", *args)
    return nodes.rebuild(x, args)


def _without_sums_of_ones(x: Node, args: list[Node]) -> Node:
    is_sum = x.op == "field" and args[0].param is monoids.SUM
    if is_sum and args[0].args[0] is nodes.convert(monoids.EVERY, x.dtype):
        return nodes.node("count", x.dtype)
    return nodes.rebuild(x, args)


def spell_out(graph: Graph) -> Graph:
    """The formulas then share work with the rest of the program, such as softmax's exponentials."""
    return graph.rewritten(_as_elementary_folds).rewritten(_without_sums_of_ones)
