"""Running a planned problem as FFI calls."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from pallas_reduce._src.backends import pieces
from pallas_reduce._src.backends.llvm import registry
from pallas_reduce._src.backends.llvm.kernel import Kernel
from pallas_reduce._src.plan.cpu import CpuPlan, plan_for_cpu
from pallas_reduce._src.plan.problem import Problem
from pallas_reduce._src.program import monoids, nodes
from pallas_reduce._src.program.graph import Graph, Output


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
    call = jax.ffi.ffi_call(
        registry.TARGET, [*kernel.results, scratch], input_output_aliases=aliases
    )
    *results, _ = call(table, *operands, **registry.attributes_of(kernel))
    return [
        _add_partials(graph.name, result, y.dtype) if summed else result
        for result, y, summed in zip(results, graph.outputs, kernel.problem.summed, strict=True)
    ]


def _run_part(
    problem: Problem, operands: Sequence[Array], *, per_piece: bool = False
) -> list[Array]:
    return _run_kernel(Kernel(problem, plan_for_cpu(problem, {}), per_piece), operands)


def _run_collapsed(problem: Problem, operands: Sequence[Array]) -> list[Array]:
    return pieces.run_collapsed(lambda p, xs: run(p, xs, plan_for_cpu(p, {})), problem, operands)


def run(problem: Problem, operands: Sequence[Array], plan: CpuPlan) -> list[Array]:
    if not plan.piece or not problem.graph.stages:
        return _run_kernel(Kernel(problem, plan), operands)
    partial = functools.partial(_run_part, per_piece=True)
    return pieces.run_in_pieces(problem, operands, partial, _run_collapsed, _run_part)
