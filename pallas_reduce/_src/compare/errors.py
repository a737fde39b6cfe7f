"""How far one array lies from another. It works on the host, a stretch at a time."""

from __future__ import annotations

import math

import jax
import numpy as np
from jax.experimental import multihost_utils

from pallas_reduce._src.compare.report import Difference
from pallas_reduce._src.ir import dtypes

_STRETCH = 2**20


def on_the_host(x: jax.Array) -> np.ndarray:
    if dtypes.is_key(x.dtype):
        x = jax.random.key_data(x)
    if not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def _norm(values: np.ndarray) -> float:
    """Squares are taken after scaling, so that float64 neither overflows nor vanishes."""
    magnitudes = np.abs(values)
    largest = float(magnitudes.max(initial=0))
    return (
        largest * float(np.linalg.norm(magnitudes / largest)) if 0 < largest < np.inf else largest
    )


def difference(name: str, ours: np.ndarray, plain: np.ndarray) -> Difference:
    def found(error: float, largest: float) -> Difference:
        return Difference(name, plain.shape, plain.dtype.name, error, largest)

    if (ours.shape, ours.dtype) != (plain.shape, plain.dtype):
        return found(math.inf, math.nan)
    is_exact = not dtypes.is_inexact(plain.dtype)
    wide = np.complex128 if dtypes.is_complex(plain.dtype) else np.float64
    gap = size = largest = 0.0
    unequal = 0
    for start in range(0, plain.size, _STRETCH):
        a, b = (x.flat[start : start + _STRETCH] for x in (ours, plain))
        if is_exact:
            unequal += int(np.count_nonzero(a != b))
        a, b = a.astype(wide), b.astype(wide)
        is_finite = np.isfinite(a) & np.isfinite(b)
        if not np.array_equal(a[~is_finite], b[~is_finite], equal_nan=True):
            gap = math.inf
        # Halves, so that neither a difference nor a norm of finite values overflows early.
        a, b = a[is_finite] / 2, b[is_finite] / 2
        gap = math.hypot(gap, _norm(a - b))
        size = math.hypot(size, _norm(b))
        largest = max(largest, 2 * float(np.abs(b).max(initial=0)))
    if is_exact:
        return found(unequal / max(plain.size, 1), largest)
    if gap == 0:
        return found(0.0, largest)
    return found(gap / size if size and gap < math.inf else math.inf, largest)
