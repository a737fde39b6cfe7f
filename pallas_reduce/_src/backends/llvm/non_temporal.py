"""Which results get non-temporal stores, which go straight to main memory, past the caches.

An ordinary store first reads its line. That pays only if the next kernel finds the result in the
cache, which a large one has left by then.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pallas_reduce._src.backends.llvm.host import LINE_BYTES, Host
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.plan.problem import Problem

# A program that reads the result next gains from this share of the L3 cache on.
_SHARE_OF_L3 = 1 / 3


def store_bytes(problem: Problem, cpu: Host, j: int, runs: Sequence[int]) -> int:
    """The size of result `j`'s non-temporal stores, or 0 if it gets ordinary ones.

    `runs` are the numbers of adjacent values that the kernel stores or deals out at once, or 0.
    """
    y = problem.results[j]
    bits = dtypes.bits(y.dtype)
    is_large = 0 < cpu.l3_bytes * _SHARE_OF_L3 <= y.size * bits / 8
    is_whole = y.is_row and y.shape == problem.shape and y.part is None
    is_in_the_cache = j in problem.in_place.values()
    if not (cpu.gains_by_non_temporal and is_large and is_whole) or is_in_the_cache:
        return 0
    # Such a store must be aligned to its own size. The handler checks where a buffer starts.
    size = math.gcd(LINE_BYTES * 8, *(run * bits for run in (*runs, problem.shape[-1]))) // 8
    # Half a line is written only where the other half follows at once.
    smallest = LINE_BYTES // 2 if problem.has_contiguous_rows else LINE_BYTES
    return size if size >= smallest else 0
