"""Replacing the operations that a back end lacks by their formulas."""

from __future__ import annotations

from collections.abc import Callable

from pallas_reduce._src.ir import nodes, vocabulary
from pallas_reduce._src.ir.graph import Graph, UnsupportedError
from pallas_reduce._src.ir.nodes import Node


def decompose(graph: Graph, has: Callable[[Node], bool]) -> Graph:
    """Raises UnsupportedError for an operation that has no formula either."""

    def rule(old: Node, args: list[Node]) -> Node:
        x = nodes.rebuild(old, args)
        operation = vocabulary.operation_of(x)
        if operation.is_structural or has(x):
            return x
        formula = operation.formula(*args) if operation.formula else None
        if formula is None:
            raise UnsupportedError(f"it has no '{x.op}' of {args[0].dtype.name} values")
        # The formula may use other operations that the back end lacks.
        return nodes.rewrite([formula], rule, {arg: arg for arg in args})[0]

    return graph.rewritten(rule)
