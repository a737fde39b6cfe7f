"""Deciding which products reach a sum unrounded.

Deciding it here, and not in a compiler, gives every plan of a kernel the same bits.
"""

from __future__ import annotations

import collections

from pallas_reduce._src.ir import dtypes, monoids, nodes, strictness
from pallas_reduce._src.ir.graph import Graph, Strictness
from pallas_reduce._src.ir.nodes import Node


def fuse_into_sums(graph: Graph) -> Graph:
    """Marks each product that only one addition reads, for a fused multiply-add.

    A strict graph gets none: the product may have more readers in another kernel of its program.
    """
    if graph.strictness is not Strictness.NONE:
        return graph
    readers = collections.Counter([*graph.values, *(arg for x in graph.nodes for arg in x.args)])

    def mark(x: Node, args: list[Node]) -> Node:
        is_sum = x.op == "fold" and x.param is monoids.SUM
        if not dtypes.is_float(x.dtype) or not (is_sum or x.op in ("add", "sub")):
            return nodes.rebuild(x, args)
        adds_rows = is_sum or x.is_row
        for i, old in enumerate(x.args):
            if old.op == "mul" and readers[old] == 1 and old.is_row == adds_rows:
                args[i] = nodes.product(*args[i].args)
        return nodes.rebuild(x, args)

    return graph.rewritten(mark)


def keep_apart(graph: Graph) -> Graph:
    """Stops a compiler from merging the operations of a strict graph by itself."""
    exposed = strictness.exposed(graph)

    def settle(x: Node, args: list[Node]) -> Node:
        new = nodes.rebuild(x, args)
        return nodes.apply("settle", new) if x in exposed else new

    return graph.rewritten(settle)
