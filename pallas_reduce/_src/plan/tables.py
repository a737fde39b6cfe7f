"""What planners and emitters need to know about a table that is looked up along the row."""

from __future__ import annotations

import math

from pallas_reduce._src.ir import nodes
from pallas_reduce._src.ir.graph import Graph
from pallas_reduce._src.ir.nodes import Node


def is_along_row(x: Node) -> bool:
    """Whether it is a lookup whose entry changes along the row. Each entry is then a scalar."""
    return x.op == "lookup" and x.args[1].is_row


def once_per_row(graph: Graph) -> list[Node]:
    """The other lookups, for which a kernel only moves the table's address."""
    return [x for x in graph.lookups if not is_along_row(x)]


def _is_position(x: Node) -> bool:
    return x.op == "iota" or (x.op == "convert" and x.args[0].op == "iota" and x.dtype.itemsize > 2)


def stretch_of(lookup: Node) -> int:
    """A length n such that the entry can change only at positions that are multiples of n."""
    number = lookup.args[1]
    quotients = {
        x: int(x.args[1].param)
        for x in nodes.walk([number])
        if x.op == "div" and _is_position(x.args[0]) and x.args[1].op == "constant"
    }
    leaves = [x for x in nodes.walk([number], quotients) if x.is_row and not x.args]
    return 1 if leaves else math.gcd(*quotients.values())
