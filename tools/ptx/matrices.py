"""`ldmatrix` and `stmatrix`, with which Triton moves tiles between layouts."""

from __future__ import annotations

import numpy as np

from tools.ptx.memory import WARP


def places(
    threads: np.ndarray, addresses: np.ndarray, matrix: int, transposed: bool
) -> list[np.ndarray]:
    """Where the two 16-bit values of each thread's register lie, in one 8 x 8 matrix.

    Eight lanes give the addresses of its rows. `addresses` has one for each of `threads`.
    """
    first = np.arange(len(threads)) // WARP * WARP + 8 * matrix
    lane = threads % WARP
    if transposed:
        return [addresses[first + lane % 4 * 2 + half] + lane // 4 * 2 for half in (0, 1)]
    return [addresses[first + lane // 4] + lane % 4 * 4]
