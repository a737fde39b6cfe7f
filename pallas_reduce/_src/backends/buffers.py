"""The arrays that a GPU kernel writes, which are not always the results themselves."""

from __future__ import annotations

from collections.abc import Sequence

import jax
from jax import Array

from pallas_reduce._src import dtypes
from pallas_reduce._src.plan.problem import Problem, squashed


def result_types(problem: Problem, partials: int, pieces: int) -> list[jax.ShapeDtypeStruct]:
    """Summed results stay wide, and summed rows have `partials` layers in front.

    Scalars have `pieces` values along the row's last axis.
    """
    types = []
    for output, summed in zip(problem.graph.outputs, problem.summed, strict=True):
        shape = problem.shape if output.is_row else squashed(problem.shape, problem.axes)
        if output.is_row and summed:
            shape = (partials, *squashed(shape, problem.looped))
        elif pieces > 1:
            shape = (*shape[: problem.axes[-1]], pieces, *shape[problem.axes[-1] + 1 :])
        dtype = dtypes.widen_float(output.dtype) if summed else output.dtype
        types.append(jax.ShapeDtypeStruct(shape, dtype))
    return types


def add_partials(problem: Problem, buffers: Sequence[Array]) -> list[Array]:
    results = []
    for buffer, output, summed in zip(buffers, problem.graph.outputs, problem.summed, strict=True):
        if summed:
            layers = buffer.ndim - len(problem.shape)
            dims = (*range(layers), *(layers + d for d in summed))
            buffer = buffer.sum(dims).astype(output.dtype)
        results.append(buffer)
    return results
