"""Running a problem whose rows are cut into pieces, as kernels that pass per-piece states."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from jax import Array

from pallas_reduce._src.plan.problem import Problem, squashed
from pallas_reduce._src.program import steps
from pallas_reduce._src.program.steps import Role

Runner = Callable[[Problem, Sequence[Array]], list[Array]]


def run_collapsed(run: Runner, problem: Problem, operands: Sequence[Array]) -> list[Array]:
    collapsed = problem.collapsed()
    shaped = [x.reshape(shape) for x, shape in zip(operands, collapsed.operands, strict=True)]
    return [y.reshape(s) for y, s in zip(run(collapsed, shaped), problem.results, strict=True)]


def run_in_pieces(
    problem: Problem, operands: Sequence[Array], partial: Runner, merge: Runner, finish: Runner
) -> list[Array]:
    """`partial` returns states that have one value per piece, along any of the row's axes."""
    known, shape = dict(zip(problem.graph.inputs, operands, strict=True)), problem.shape
    for step in steps.cut(problem.graph):
        inputs = [known[x] for x in step.graph.inputs]
        part = dataclasses.replace(
            problem,
            graph=step.graph,
            shape=shape if step.role is Role.MERGE else problem.shape,
            operands=tuple(x.shape for x in inputs),
            results=(squashed(problem.shape, problem.axes),) * len(step.defines) or problem.results,
        )
        run = {Role.PARTIAL: partial, Role.MERGE: merge, Role.FINISH: finish}[step.role]
        results = run(part, inputs)
        shape = results[0].shape
        known.update(zip(step.defines, results, strict=False))
    return results
