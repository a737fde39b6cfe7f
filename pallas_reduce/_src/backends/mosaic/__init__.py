"""The Mosaic GPU back end: planned kernels for NVIDIA GPUs since Ampere."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from pallas_reduce._src import compat
from pallas_reduce._src.backends import xla
from pallas_reduce._src.backends.buffers import add_partials
from pallas_reduce._src.backends.mosaic.buffers import result_buffers
from pallas_reduce._src.plan.problem import Problem
from pallas_reduce._src.plan.schedules import Finish, GpuPlan, Kernel
from pallas_reduce._src.program import nodes
from pallas_reduce._src.program.nodes import Node

_OLDEST_JAX = (0, 11, 2)


def unavailable() -> str | None:
    return "Mosaic GPU needs jax 0.11.2 or later" if compat.JAX_VERSION < _OLDEST_JAX else None


def _finish_atomically(
    problem: Problem, kernel: Kernel, fields: Sequence[Node], known: dict[Node, Array]
) -> list[Array]:
    from pallas_reduce._src.backends.mosaic import launch

    identities = [
        jnp.full(buffer.shape, buffer.dtype.type(x.args[0].param.identity(x.dtype)[0]))
        for x, buffer in zip(fields, result_buffers(kernel), strict=True)
    ]
    totals = launch.launch(kernel, [known[x] for x in kernel.problem.graph.inputs], identities)
    labels = {
        x: nodes.placeholder(("total", i), x.dtype, is_row=False) for i, x in enumerate(fields)
    }
    graph = problem.graph.rewritten(replace=labels)
    graph = dataclasses.replace(graph, inputs=(*graph.inputs, *labels.values()))
    states = [total.astype(x.dtype) for total, x in zip(totals, fields, strict=True)]
    return xla.run(dataclasses.replace(problem, graph=graph), [*known.values(), *states])


def _run_kernel(kernel: Kernel, operands: Sequence[Array]) -> list[Array]:
    # Importing Pallas takes a second, which only a program that lowers for a GPU should pay.
    from pallas_reduce._src.backends.mosaic import launch

    return add_partials(kernel.problem, launch.launch(kernel, operands))


def run(problem: Problem, operands: Sequence[Array], plan: GpuPlan) -> list[Array]:
    """The results' values in row-major order, in any shape."""
    known = dict(zip(problem.graph.inputs, operands, strict=True))
    for kernel, defines in zip(plan.kernels, plan.defines, strict=True):
        if kernel.finish is Finish.ATOMIC:
            return _finish_atomically(problem, kernel, defines, known)
        results = _run_kernel(kernel, [known[x] for x in kernel.problem.graph.inputs])
        known.update(zip(defines, results, strict=False))
    return results
