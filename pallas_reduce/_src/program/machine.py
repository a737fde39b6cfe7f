"""Rewriting a graph to the operations and types that a processor's registers have."""

from __future__ import annotations

import collections
import dataclasses

import numpy as np

from pallas_reduce._src import dtypes
from pallas_reduce._src.program import monoids, nodes
from pallas_reduce._src.program.graph import Graph, Strictness
from pallas_reduce._src.program.nodes import Node, apply, convert, select

_STORABLE = frozenset(
    """bool int4 uint4 int8 uint8 int16 uint16 int32 uint32 int64 uint64
    float16 bfloat16 float32 float64""".split()
)
_SHIFTS = ("shift_left", "shift_right_logical", "shift_right_arithmetic")
# On narrow values, these stay in range without being rounded or wrapped.
_CLOSED = {"and", "field", "fold", "max", "min", "or", "select", "xor"}


def objection(graph: Graph) -> str | None:
    """Why no kernel can run this graph."""
    for x in graph.nodes:
        if x.dtype.name not in _STORABLE:
            return f"it has {x.dtype.name} values"
        if x.op in (*_SHIFTS, "bitcast") and dtypes.bits(x.args[0].dtype) < 32:
            return f"it applies '{x.op}' to {x.args[0].dtype.name} values"
    for output in graph.outputs:
        if output.dtype.name not in _STORABLE or dtypes.bits(output.dtype) < 8:
            return f"it has {output.dtype.name} results"
    return None


def _narrowed(x: Node, dtype: np.dtype) -> Node:
    """`x` rounded or wrapped to a narrow dtype, but still in a wide register."""
    return x if x.dtype == dtype else nodes.node("narrow", x.dtype, (x,), dtype)


def _convert(x: Node, dtype: np.dtype) -> Node:
    if dtype == dtypes.BOOL:
        return apply("ne", x, 0)
    wide = convert(x, dtypes.widen(dtype))
    if dtypes.is_float(x.dtype) and dtypes.is_integer(dtype) and wide.dtype != dtype:
        return apply("min", apply("max", wide, dtypes.lowest(dtype)), dtypes.highest(dtype))
    return _narrowed(wide, dtype)


def _shift(op: str, x: Node, amount: Node) -> Node:
    width = dtypes.bits(x.dtype)
    in_range = convert(amount, np.dtype(f"uint{width}")) < width
    shifted = apply(op, x, select(in_range, amount, width - 1))
    return shifted if op == "shift_right_arithmetic" else select(in_range, shifted, 0)


def _divide(op: str, x: Node, y: Node) -> Node:
    """Integer division with XLA's results where a processor would trap."""
    zero, overflow = apply("eq", y, 0), nodes.constant(False, dtypes.BOOL)
    if dtypes.is_signed(x.dtype):
        overflow = apply("eq", x, dtypes.lowest(x.dtype)) & apply("eq", y, -1)
    safe = apply(op, x, select(zero | overflow, nodes.constant(1, y.dtype), y))
    return select(zero, -1 if op == "div" else x, safe)


def _sign(x: Node) -> Node:
    return select(x > 0, 1, select(x < 0, -1, x))


def _spelled_out(op: str, args: list[Node]) -> Node | None:
    x = args[0]
    if op == "not":
        return apply("xor", x, -1)
    if x.dtype == dtypes.BOOL and op in nodes.COMPARISONS:
        return apply(op, *(convert(arg, dtypes.INT32) for arg in args))
    if x.dtype == dtypes.BOOL and op in ("max", "min"):
        return apply("or" if op == "max" else "and", *args)
    if op == "sign":
        return _sign(x)
    if op == "is_finite":
        return abs(x) < np.inf
    if op == "logistic":
        return 1 / (apply("exp", -x) + 1)
    if op == "round":
        below = apply("floor", abs(x))
        return select(abs(x) - below < 0.5, below, below + 1) * _sign(x)
    if not dtypes.is_integer(x.dtype):
        return None
    if op in _SHIFTS:
        return _shift(op, *args)
    if op in ("div", "rem"):
        return _divide(op, *args)
    return {"neg": 0 - x, "abs": select(x < 0, 0 - x, x)}.get(op)


def _in_registers(x: Node, args: list[Node]) -> Node:
    wide = dtypes.widen(x.dtype)
    if x.op == "input":
        return widened(x)
    if x.op == "constant":
        return nodes.constant(x.param, wide)
    if x.op == "iota":
        return x
    if x.op == "convert":
        if args[0].op == "constant" and dtypes.is_float(x.dtype):
            with np.errstate(over="ignore"):
                return nodes.constant(args[0].param.astype(x.dtype), wide)
        return _convert(args[0], x.dtype)
    if x.op == "fold" and x.param.combine in ("max", "min") and wide == dtypes.BOOL:
        return nodes.node(
            "fold", wide, args, monoids.ANY if x.param is monoids.MAX else monoids.ALL
        )
    y = _spelled_out(x.op, args) or nodes.node(x.op, wide, args, x.param)
    wraps = x.op == "field" and x.args[0].param in (monoids.SUM, monoids.PROD)
    return y if x.op in _CLOSED and not wraps else _narrowed(y, x.dtype)


def widened(x: Node) -> Node:
    """An input as its register holds it."""
    return nodes.placeholder(x.param, dtypes.widen(x.dtype), is_row=x.is_row)


def _with_unrounded_products(graph: Graph) -> Graph:
    """Marks each product that only one addition reads, for fused multiply-adds.

    Deciding this here, not in a compiler, gives every plan the same bits. A strict graph has none:
    a product may have more readers in another kernel of the same program.
    """
    if graph.strictness is not Strictness.NONE:
        return graph
    readers = collections.Counter([*graph.values, *(a for x in graph.nodes for a in x.args)])

    def mark(x: Node, args: list[Node]) -> Node:
        adds = x.op in ("add", "sub") or (x.op == "fold" and x.param is monoids.SUM)
        if adds and dtypes.is_float(x.dtype):
            args = [
                nodes.product(*new.args)
                if old.op == "mul"
                and readers[old] == 1
                and old.is_row == (x.is_row or x.op == "fold")
                else new
                for old, new in zip(x.args, args, strict=True)
            ]
        return nodes.rebuild(x, args)

    return graph.rewritten(mark)


def for_registers(graph: Graph) -> Graph:
    """The graph on bool, 32-bit and 64-bit values only. Loads widen and stores narrow."""
    inputs = tuple(widened(x) for x in graph.inputs)
    graph = dataclasses.replace(graph.rewritten(_in_registers), inputs=inputs)
    return _with_unrounded_products(graph)
