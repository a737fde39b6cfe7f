"""Writing a softmax in the one form that XLA's CPU compiler fuses at any shape.

That compiler ends a fusion at any arithmetic on fewer than some thousand values, such as the
guards on the peaks of a few long rows. A softmax needs none: an infinite peak makes it NaN anyway.
"""

from __future__ import annotations

from pallas_reduce._src.ir import dtypes, monoids, nodes
from pallas_reduce._src.ir.graph import Graph, Strictness
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.passes import marks


def _guarded(x: Node) -> Node:
    """As `pr.softmax` is spelled out."""
    peak = monoids.over(monoids.PEAK, x)
    terms = nodes.apply("exp", x - monoids.shift(peak))
    return terms * (1 / (monoids.over(monoids.SUM, terms) + (peak - peak)))


def _plain(x: Node) -> Node:
    terms = nodes.apply("exp", x - monoids.over(monoids.PEAK, x))
    return terms / monoids.over(monoids.SUM, terms)


def with_plain_softmax(graph: Graph) -> Graph:
    """Only where the softmax is all that is folded, and no other kernel must round alike."""
    folds = [x for stage in graph.stages for x in stage]
    if len(folds) != 2 or folds[0].param is not monoids.PEAK or len(graph.outputs) > 1:
        return graph
    (x,) = folds[0].args
    if graph.strictness is not Strictness.NONE or not dtypes.is_float(x.dtype):
        return graph
    return marks.mark(graph.rewritten(replace={_guarded(x): _plain(x)}))
