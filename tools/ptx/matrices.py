"""`ldmatrix` and `stmatrix`, with which Triton moves tiles between layouts."""

import numpy as np

from tools.ptx.memory import WARP


def places(threads, addresses, matrix, transposed):
    """Where the two 16-bit values of each thread's register lie, in one 8 x 8 matrix.

    Eight lanes give the addresses of its rows. `addresses` has one for each of `threads`.
    """
    first, lane = np.arange(len(threads)) // WARP * WARP + 8 * matrix, threads % WARP
    if transposed:
        return [addresses[first + lane % 4 * 2 + half] + lane // 4 * 2 for half in (0, 1)]
    return [addresses[first + lane // 4] + lane % 4 * 4]
