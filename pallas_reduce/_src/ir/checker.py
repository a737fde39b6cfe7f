"""Finding a malformed graph before a compiler does, since a compiler may crash on it."""

from __future__ import annotations

from pallas_reduce._src.ir import dtypes, vocabulary
from pallas_reduce._src.ir.graph import Graph
from pallas_reduce._src.ir.nodes import Node


class MalformedGraphError(AssertionError):
    """A fault of this library, and never of its caller."""


def _fault_of(x: Node, graph: Graph) -> str | None:
    if x.op not in vocabulary.OPERATIONS:
        return "is not declared in the vocabulary"
    operation = vocabulary.OPERATIONS[x.op]
    if operation.arity not in (None, len(x.args)):
        return f"has {len(x.args)} arguments, not {operation.arity}"
    if x.op == "input" and x not in graph.inputs:
        return "is not among the graph's inputs"
    if x.op in ("fold", "cutoff", "lookup"):
        return None
    if any(arg.op == "fold" for arg in x.args) != (x.op == "field"):
        return "must be a field exactly if it reads a fold"
    return _dtype_fault_of(x, operation)


def _dtype_fault_of(x: Node, operation: vocabulary.Operation) -> str | None:
    types = [arg.dtype for arg in x.args]
    if x.op == "select":
        return None if types == [dtypes.BOOL, x.dtype, x.dtype] else "has mismatched dtypes"
    if len(set(types)) > 1:
        return f"mixes the dtypes {', '.join(dtype.name for dtype in types)}"
    if operation.changes_dtype:
        return None
    wanted = dtypes.BOOL if operation.gives_bool else types[0]
    return None if x.dtype == wanted else f"has dtype {x.dtype.name}, not {wanted.name}"


def check(graph: Graph) -> None:
    for x in graph.nodes:
        if fault := _fault_of(x, graph):
            raise MalformedGraphError(f"{graph.name}: '{x.op}' {fault}.")
    if any(y.value.is_row and not y.is_row for y in graph.outputs):
        raise MalformedGraphError(f"{graph.name}: a scalar result has a row for its value.")
