"""Giving integer division and shifts XLA's results where a processor would trap or differ."""

from __future__ import annotations

import numpy as np

from pallas_reduce._src.ir import dtypes, nodes, vocabulary
from pallas_reduce._src.ir.graph import Graph
from pallas_reduce._src.ir.nodes import Node, apply, compare, convert, select


def _shift(op: str, x: Node, amount: Node) -> Node:
    width = dtypes.bits(x.dtype)
    in_range = convert(amount, np.dtype(f"uint{width}")) < width
    shifted = apply(op, x, select(in_range, amount, width - 1))
    return shifted if op == "shift_right_arithmetic" else select(in_range, shifted, 0)


def _divide(op: str, x: Node, y: Node) -> Node:
    if y.op == "constant" and y.param > 0 and not dtypes.is_signed(x.dtype):
        return apply(op, x, y)  # Nothing can trap, and planners can still read the divisor.
    by_zero = compare("eq", y, 0)
    overflows = nodes.constant(False, dtypes.BOOL)
    if dtypes.is_signed(x.dtype):
        overflows = compare("eq", x, dtypes.lowest(x.dtype)) & compare("eq", y, -1)
    safe = apply(op, x, select(by_zero | overflows, nodes.constant(1, y.dtype), y))
    return select(by_zero, -1 if op == "div" else x, safe)


def _guarded(x: Node, args: list[Node]) -> Node:
    if x.op in vocabulary.SHIFTS:
        return _shift(x.op, *args)
    if x.op in ("div", "rem") and dtypes.is_integer(x.dtype):
        return _divide(x.op, *args)
    return nodes.rebuild(x, args)


def guard(graph: Graph) -> Graph:
    return graph.rewritten(_guarded)
