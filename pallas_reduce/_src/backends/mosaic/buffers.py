"""The types of the arrays that a planned kernel writes."""

from __future__ import annotations

import jax

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends.buffers import result_types
from pallas_reduce._src.plan.schedules import Finish, Kernel


def result_buffers(kernel: Kernel) -> list[jax.ShapeDtypeStruct]:
    pieces = kernel.pieces if kernel.finish is Finish.STORE_PER_PIECE else 1
    types = result_types(kernel.problem, kernel.parts // kernel.teams_per_partial, pieces)
    if kernel.finish is not Finish.ATOMIC:
        return types
    return [t.update(dtype=dtypes.UINT32) if t.dtype == dtypes.BOOL else t for t in types]
