"""Rewriting a graph to the types that a processor's registers have: bool, 32 bits and 64 bits.

Loads then widen their values, and stores narrow them.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from pallas_reduce._src.ir import dtypes, float8, monoids, nodes, vocabulary
from pallas_reduce._src.ir.graph import Graph, UnsupportedError
from pallas_reduce._src.ir.nodes import Node, apply, compare, convert


def _widened_input(x: Node) -> Node:
    return nodes.placeholder(x.param, dtypes.widen(x.dtype), is_row=x.is_row)


def _narrowed(x: Node, dtype: np.dtype) -> Node:
    """`x` rounded or wrapped to a narrow dtype, but still in a wide register."""
    if dtype == float8.E2M1:
        raise UnsupportedError(f"it computes {dtype.name} values")
    if dtype in float8.DTYPES:
        return float8.decoded(float8.encoded(x, dtype), dtype)
    return x if x.dtype == dtype else nodes.node("narrow", x.dtype, (x,), dtype)


def _converted(x: Node, dtype: np.dtype) -> Node:
    if x.op == "constant" and dtypes.is_float(dtype):
        with np.errstate(over="ignore"):
            return nodes.constant(x.param.astype(dtype), dtypes.widen(dtype))
    if dtype == dtypes.BOOL:
        return compare("ne", x, 0)
    wide = convert(x, dtypes.widen(dtype))
    saturates = dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)
    if saturates and wide.dtype != dtype:
        return apply("min", apply("max", wide, dtypes.lowest(dtype)), dtypes.highest(dtype))
    return _narrowed(wide, dtype)


def _on_narrow_bits(x: Node, args: list[Node]) -> Node:
    """What `jax.random` does to draw bfloat16 values. Other narrow bits are left to XLA."""
    source = x.args[0].dtype
    if x.op == "shift_right_logical" and source.kind == "u":
        return apply(x.op, *args)
    if x.op == "bitcast" and (source.name, x.dtype.name) == ("uint16", "bfloat16"):
        return apply("bitcast", apply("shift_left", args[0], 16), dtype=dtypes.FLOAT32)
    raise UnsupportedError(f"it applies '{x.op}' to {source.name} values")


def _in_registers(x: Node, args: list[Node]) -> Node:
    wide = dtypes.widen(x.dtype)
    if x.op == "input":
        return _widened_input(x)
    if x.op == "constant":
        return nodes.constant(x.param, wide)
    if x.op == "iota":
        return x
    if x.op == "convert":
        return _converted(args[0], x.dtype)
    if x.op in (*vocabulary.SHIFTS, "bitcast") and dtypes.bits(x.args[0].dtype) < 32:
        return _on_narrow_bits(x, args)
    if x.op == "fold" and wide == dtypes.BOOL and x.param in (monoids.MAX, monoids.MIN):
        return nodes.node(
            "fold", wide, args, monoids.ANY if x.param is monoids.MAX else monoids.ALL
        )
    y = nodes.node(x.op, wide, args, x.param)
    may_wrap = x.op == "field" and x.args[0].param in (monoids.SUM, monoids.PROD)
    return (
        y if vocabulary.operation_of(x).stays_in_range and not may_wrap else _narrowed(y, x.dtype)
    )


def widen(graph: Graph) -> Graph:
    inputs = tuple(map(_widened_input, graph.inputs))
    return dataclasses.replace(graph.rewritten(_in_registers), inputs=inputs)
