"""Running a planned problem as FFI calls."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from pallas_reduce._src.backends.llvm import compiler
from pallas_reduce._src.backends.llvm.kernel import Kernel
from pallas_reduce._src.plan.cpu import CpuPlan, plan_for_cpu
from pallas_reduce._src.plan.problem import Problem, squashed
from pallas_reduce._src.program import monoids, nodes, steps
from pallas_reduce._src.program.graph import Graph, Output
from pallas_reduce._src.program.steps import Role


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _add_partials(name: str, partials: Array, dtype: np.dtype) -> Array:
    """With a kernel of our own, whose order no thread count changes."""
    if len(partials) == 1:
        return partials[0].astype(dtype)
    row, flat = (
        nodes.placeholder(0, partials.dtype, is_row=True),
        partials.reshape(len(partials), -1),
    )
    total = Output(monoids.fold(monoids.SUM, [row])[0], dtype, is_row=False)
    problem = Problem(
        Graph(name, (row,), (total,)), flat.shape, (0,), (flat.shape,), ((1, flat.shape[1]),)
    )
    return _run_collapsed(problem, [flat])[0].reshape(partials.shape[1:])


def _run_kernel(kernel: Kernel, operands: Sequence[Array]) -> list[Array]:
    graph, workers = kernel.problem.graph, min(kernel.plan.chunks, cores())
    # As pairs of 32-bit words, since JAX may be without 64-bit types.
    table = np.array(list(kernel.table(workers).values()), np.int64).view(np.int32)
    scratch = jax.ShapeDtypeStruct((workers * kernel.scratch_bytes,), np.uint8)
    aliases = {i + 1: j for i, j in kernel.problem.in_place.items()}
    target, types = compiler.compiled(kernel)[0], [*kernel.results, scratch]
    *results, _ = jax.ffi.ffi_call(target, types, input_output_aliases=aliases)(table, *operands)
    return [
        _add_partials(graph.name, result, y.dtype) if summed else result
        for result, y, summed in zip(results, graph.outputs, kernel.problem.summed, strict=True)
    ]


def _run_collapsed(problem: Problem, operands: Sequence[Array]) -> list[Array]:
    collapsed = problem.collapsed()
    shaped = [x.reshape(shape) for x, shape in zip(operands, collapsed.operands, strict=True)]
    results = run(collapsed, plan_for_cpu(collapsed), shaped)
    return [y.reshape(shape) for y, shape in zip(results, problem.results, strict=True)]


def run(problem: Problem, plan: CpuPlan, operands: Sequence[Array]) -> list[Array]:
    if not plan.piece or not problem.graph.stages:
        return _run_kernel(Kernel(problem, plan), operands)
    known, shape = dict(zip(problem.graph.inputs, operands, strict=True)), problem.shape
    for step in steps.cut(problem.graph):
        inputs = [known[x] for x in step.graph.inputs]
        part = dataclasses.replace(
            problem,
            graph=step.graph,
            operands=tuple(x.shape for x in inputs),
            results=(squashed(problem.shape, problem.axes),) * len(step.defines) or problem.results,
        )
        if step.role is Role.MERGE:
            results = _run_collapsed(dataclasses.replace(part, shape=shape), inputs)
        else:
            results = _run_kernel(
                Kernel(part, plan_for_cpu(part), step.role is Role.PARTIAL), inputs
            )
            shape = results[0].shape
        known.update(zip(step.defines, results, strict=False))
    return results
