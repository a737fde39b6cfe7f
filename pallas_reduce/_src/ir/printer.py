"""Graphs as text, for people."""

from __future__ import annotations

from pallas_reduce._src.ir.graph import Graph, Strictness
from pallas_reduce._src.ir.nodes import Node


def _type_of(x: Node) -> str:
    return f"{x.dtype.name}[]" if x.is_row else x.dtype.name


def text(graph: Graph) -> str:
    """A line for each value, with `[]` on the types of rows. Constants stand in place."""
    names = {x: f"x{i}" for i, x in enumerate(graph.inputs)}
    inputs = ", ".join(f"{name}: {_type_of(x)}" for x, name in names.items())
    is_strict = graph.strictness is not Strictness.NONE
    lines = [f"{graph.name}({inputs}){' strict' if is_strict else ''}:"]
    for x in graph.nodes:
        if x.op == "constant":
            names[x] = f"{x.param[()]!s}"
        elif x not in names:
            names[x] = f"v{len(lines) - 1}"
            op = x.op if x.param is None else f"{x.op}<{x.param}>"
            args = ", ".join(names[arg] for arg in x.args)
            lines.append(f"  {names[x]}: {_type_of(x)} = {op}({args})")
    results = (
        f"{names[y.value]} as {y.dtype.name}{'[]' if y.is_row else ''}" for y in graph.outputs
    )
    return "\n".join([*lines, f"  return {', '.join(results)}"])
