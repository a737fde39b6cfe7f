"""Finding the programs in which a value's last bit decides a result.

A row is often computed twice: in the forward and the backward pass, or in two phases of a split
row. Compilers round `a * b + c` once or twice as it suits them, and each back end has its own
`exp`. That is harmless until the row meets a fold of itself, as in `y == y.max()` or
`exp(y - y.max())`. One unit in the last place then loses a gradient, or makes NaN.

Such a program is marked strict as a whole, before it is differentiated or cut, and every kernel
that comes from it rounds alike. docs/accuracy.md states the promise.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pallas_reduce._src.ir import dtypes, monoids, nodes, vocabulary
from pallas_reduce._src.ir.graph import Graph, Strictness
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.ir.vocabulary import Rounding


def _decisive_values(graph: Graph, tangents: Iterable[Node]) -> Iterator[Node]:
    """The values whose last bit can change a result by far more than that."""
    linear = set(tangents)
    for x in graph.nodes:
        if linear.intersection(x.args):
            linear.add(x)
        is_extreme = x.op == "fold" and x.param not in (monoids.SUM, monoids.PROD)
        is_extreme |= x.op == "group" and x.param.combine != "add"
        truncates = x.op == "convert" and not dtypes.is_inexact(x.dtype)
        if is_extreme or (x.is_row and (vocabulary.operation_of(x).jumps or truncates)):
            yield from x.args
        elif x.op in ("add", "sub") and x not in linear and any(map(_comes_from_a_fold, x.args)):
            yield from (arg for arg in x.args if arg.is_row)


def _comes_from_a_fold(x: Node) -> bool:
    return not x.is_row and x.depth > 0


def needed_for(x: Node) -> Strictness:
    """What it takes for this one operation to give the same bits wherever it runs."""
    rounding = vocabulary.operation_of(x).rounding
    if not dtypes.is_float(x.dtype) or rounding is Rounding.NEVER:
        return Strictness.NONE
    if rounding is Rounding.APPROXIMATE:
        return Strictness.FUNCTIONS
    if x.op == "mul" or x.dtype.itemsize < 4:  # XLA may skip a rounding to 16 bits.
        return Strictness.ARITHMETIC
    # XLA regroups sums of constants.
    has_constant = any(arg.is_constant for arg in x.args)
    return Strictness.ARITHMETIC if has_constant and x.op != "convert" else Strictness.NONE


def _without_explicit_roundings(graph: Graph) -> Graph:
    """Every back end keeps a conversion from float32 to 16 bits and straight back."""

    def skip(x: Node, args: list[Node]) -> Node:
        if x.op == "convert" and dtypes.is_float(args[0].dtype) and args[0].op == "convert":
            (source,) = args[0].args
            if source.dtype == x.dtype == dtypes.FLOAT32 and args[0].dtype.itemsize == 2:
                return source
        return nodes.rebuild(x, args)

    return graph.rewritten(skip)


def strictness_of(graph: Graph, tangents: Iterable[Node] = ()) -> Strictness:
    """What a whole program needs. It is linear in the inputs that are `tangents`."""
    graph = _without_explicit_roundings(graph)
    folds = {x for x in graph.nodes if x.op in ("fold", "cutoff")}
    sources = nodes.walk(_decisive_values(graph, tangents), folds)
    return max(map(needed_for, sources), default=Strictness.NONE)


def exposed(graph: Graph) -> set[Node]:
    """The values of a strict graph that a compiler would be free to round in another way."""
    if graph.strictness is Strictness.NONE:
        return set()
    return {x for x in graph.nodes if Strictness.NONE < needed_for(x) <= graph.strictness}
