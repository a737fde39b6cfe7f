"""The arrays that a GPU kernel writes, which are not always the results themselves."""

from __future__ import annotations

from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.plan import dots
from pallas_reduce._src.plan.plan import Buffer
from pallas_reduce._src.plan.problem import Problem, with_ones


def result_buffers(problem: Problem, partial_sums: int, pieces: int) -> list[Buffer]:
    """Summed results stay wide, and summed rows have so many `partial_sums` in front.

    Scalars have `pieces` values along the row's last axis.
    """
    buffers = []
    for result, summed in zip(problem.results, problem.summed, strict=True):
        shape = problem.shape if result.is_row else with_ones(problem.shape, problem.axes)
        if result.part:
            shape = problem.stored_shape(result)
        elif result.is_row and summed:
            shape = (partial_sums, *with_ones(shape, problem.looped))
        elif pieces > 1:
            axis = problem.axes[-1]
            shape = (*shape[:axis], pieces, *shape[axis + 1 :])
        buffers.append(Buffer(shape, dtypes.widen_float(result.dtype) if summed else result.dtype))
    return buffers


def why_slow(problem: Problem) -> str | None:
    """Why a kernel would write too much.

    It adds up only along the dimensions that all summed rows share. The gradients of `a[i, :]` and
    of `b[j, :]` share none, so it would write a term for every pair.
    """
    partial_sum = problem.size // problem.count(problem.looped)
    if (
        problem.summed_rows
        and dots.reuses_operands(problem)
        and partial_sum > problem.largest_array
    ):
        return "a kernel's partial sums would be larger than any operand"
    return None
