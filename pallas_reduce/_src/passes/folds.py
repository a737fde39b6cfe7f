"""Spelling compound monoids out as rounds of elementary ones."""

from __future__ import annotations

from pallas_reduce._src.ir import dtypes, monoids, nodes
from pallas_reduce._src.ir.graph import Graph
from pallas_reduce._src.ir.nodes import Node


def _first_extreme_position(fold: Node) -> Node:
    """A peak costs a CPU less than a true maximum, but may miss a NaN. So NaN is ranked first."""
    x, index = fold.args
    x = x if fold.param is monoids.ARGMAX else -x
    last = dtypes.highest(index.dtype)
    rank = nodes.select(nodes.compare("eq", x, monoids.over(monoids.PEAK, x)), index, last)
    rank = nodes.select(nodes.compare("ne", x, x), index | dtypes.lowest(index.dtype), rank)
    return monoids.over(monoids.MIN, rank) & last


def _as_elementary_folds(x: Node, args: list[Node]) -> Node:
    if x.op == "field" and not args[0].param.combine:
        (fold,) = args
        is_position = fold.param in (monoids.ARGMAX, monoids.ARGMIN) and x.param == 1
        if is_position and dtypes.is_float(fold.args[0].dtype) and x.dtype.kind == "i":
            return _first_extreme_position(fold)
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
