"""How a thread group adds up a result that is summed along part of its row.

Such a result is the gradient of an operand with one value for each group of neighbours, or of one
that repeats along the row. Unless the thread group adds it up, it is written at full size in
float32.
"""

from __future__ import annotations

import dataclasses
import math

from pallas_reduce._src.plan.problem import Problem

# With a last axis that is a multiple of this, every vector lies within one group or one period.
_WHOLE_VECTORS = 8
_SHORT_PERIOD = 64


@dataclasses.dataclass(frozen=True)
class GroupSum:
    """The result has one value for each group of neighbours along the last axis.

    Each thread adds up its vector, and then `lanes` neighbouring threads add up theirs. That leaves
    so many `partial_sums` for each group.
    """

    axes: tuple[int, ...]
    lanes: int
    partial_sums: int


@dataclasses.dataclass(frozen=True)
class PeriodicSum:
    """The result repeats along the row, every `period` vectors. It is summed over `axes`.

    A thread comes back to the same place in the period after `cycle` of its vectors, so it keeps
    that many accumulators. Each block leaves one partial sum for each of them.
    """

    axes: tuple[int, ...]
    period: int
    cycle: int
    partial_sums: int


RowSum = GroupSum | PeriodicSum


@dataclasses.dataclass(frozen=True)
class ThreadGroup:
    """`size` threads, each with `vectors` of `vector` values. `lanes` of them share a warp.

    `blocks` work on one row.
    """

    size: int
    lanes: int
    vector: int
    vectors: int
    blocks: int


def _summed_axes(problem: Problem, result: int) -> tuple[int, ...]:
    return tuple(d for d in problem.axes if d in problem.summed[result])


def _period(problem: Problem, result: int) -> int | None:
    """In elements, if the result is summed over the row's first axes and no others."""
    summed = _summed_axes(problem, result)
    is_periodic = summed and summed == problem.axes[: len(summed)]
    return problem.count(problem.axes[len(summed) :]) if is_periodic else None


def has_few_accumulators(problem: Problem, result: int) -> bool:
    """Whether any thread group that holds a long row needs far fewer than one for each value."""
    if problem.shape[-1] % _WHOLE_VECTORS:
        return False
    period = _period(problem, result)
    is_short = period is not None and _SHORT_PERIOD % period == 0
    return is_short or problem.axes[-1] in problem.summed[result]


def row_sum(problem: Problem, thread_group: ThreadGroup, result: int) -> RowSum | None:
    """None if the result is not summed along the row, or if the thread group cannot add it up."""
    if problem.is_columnar or problem.shape[-1] % thread_group.vector:
        return None
    if problem.axes[-1] in problem.summed[result]:
        vectors = problem.shape[-1] // thread_group.vector
        lanes = math.gcd(vectors, thread_group.lanes)
        return GroupSum(problem.axes[-1:], lanes, partial_sums=vectors // lanes)
    elements = _period(problem, result)
    if elements is None or elements > thread_group.lanes * thread_group.vector:
        return None
    period = elements // thread_group.vector
    cycle = min(period // math.gcd(period, thread_group.size), thread_group.vectors)
    partial_sums = thread_group.blocks * cycle
    return PeriodicSum(_summed_axes(problem, result), period, cycle, partial_sums)
