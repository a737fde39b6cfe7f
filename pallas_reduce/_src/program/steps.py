"""Cutting a graph for a row that lies in pieces: over many blocks, or over several devices."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence

from pallas_reduce._src.program import monoids, nodes
from pallas_reduce._src.program.graph import Graph, Output
from pallas_reduce._src.program.nodes import Node


class Role(enum.Enum):
    PARTIAL = "partial"  # Folds each piece of the row to one state.
    MERGE = "merge"  # Folds a row of such states.
    FINISH = "finish"  # Computes row results. It has no folds.


@dataclasses.dataclass(frozen=True)
class Step:
    """A graph whose inputs are the whole graph's, or the `defines` of earlier steps.

    The last step defines nothing: its results are the whole graph's.
    """

    role: Role
    graph: Graph
    defines: tuple[Node, ...]


def cut(graph: Graph) -> list[Step]:
    """One partial and one merge step per stage, then a finish if there are row results.

    Scalar results alone come out of the last merge.
    """
    available, merged, steps = list(graph.inputs), dict[Node, Node](), []

    def add(role: Role, outputs: Sequence[Output], defines: Sequence[Node]) -> None:
        name = graph.name if role is Role.FINISH else f"{graph.name}_{role.value}"
        part = dataclasses.replace(graph, name=name, outputs=tuple(outputs))
        part = part.rewritten(replace=merged)
        needed = set(part.nodes)
        inputs = tuple(x for x in available if x in needed)
        steps.append(Step(role, dataclasses.replace(part, inputs=inputs), tuple(defines)))
        available.extend(defines)

    def scalars(values: Sequence[Node]) -> list[Output]:
        return [Output(x, x.dtype, is_row=False) for x in values]

    for number, stage in enumerate(graph.stages):
        state = [field for fold in stage for field in monoids.fields(fold)]
        labels = {x: (graph.name, number, i) for i, x in enumerate(state)}
        pieces = {x: nodes.placeholder(labels[x], x.dtype, is_row=True) for x in state}
        whole = {x: nodes.placeholder(labels[x], x.dtype, is_row=False) for x in state}
        add(Role.PARTIAL, scalars(state), list(pieces.values()))
        joint = [
            x
            for fold in stage
            for x in fold.param.merge(*(pieces[f] for f in monoids.fields(fold)))
        ]
        if len(graph.passes) == number + 1:
            merged.update(zip(state, joint, strict=True))
            add(Role.MERGE, graph.outputs, ())
            return steps
        add(Role.MERGE, scalars(joint), list(whole.values()))
        merged.update(whole)
    add(Role.FINISH, graph.outputs, ())
    return steps
