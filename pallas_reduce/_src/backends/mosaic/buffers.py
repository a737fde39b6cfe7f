"""The arrays that a kernel writes, which are not always the results themselves."""

from __future__ import annotations

import jax

from pallas_reduce._src import dtypes
from pallas_reduce._src.plan.problem import squashed
from pallas_reduce._src.plan.schedules import Finish, Kernel


def result_buffers(kernel: Kernel) -> list[jax.ShapeDtypeStruct]:
    """Summed results stay wide, and summed rows have one layer per partial sum in front."""
    problem, buffers = kernel.problem, []
    for output, summed in zip(problem.graph.outputs, problem.summed, strict=True):
        shape = problem.shape if output.is_row else squashed(problem.shape, problem.axes)
        dtype = dtypes.widen_float(output.dtype) if summed else output.dtype
        if output.is_row and summed:
            shape = (kernel.parts // kernel.teams_per_partial, *squashed(shape, problem.looped))
        elif kernel.finish is Finish.STORE_PER_PIECE:
            axis = problem.axes[-1]
            shape = (*shape[:axis], kernel.pieces, *shape[axis + 1 :])
        elif kernel.finish is Finish.ATOMIC and dtype == dtypes.BOOL:
            dtype = dtypes.UINT32
        buffers.append(jax.ShapeDtypeStruct(shape, dtype))
    return buffers
