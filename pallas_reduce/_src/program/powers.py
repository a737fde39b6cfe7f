"""`log2` and `exp2` in terms of `log` and `exp`, but exact at powers of two.

A block scale such as `exp2(floor(log2(x)))` is wrong by a factor of two if they miss by one bit.
"""

from __future__ import annotations

import math

import numpy as np

from pallas_reduce._src import dtypes
from pallas_reduce._src.program.nodes import Node, apply, convert, select


def split_exponent(x: Node) -> tuple[Node, Node]:
    """(k, m) with `x = 2**k * m` and `sqrt(1/2) <= m < sqrt(2)`, for a normal x > 0."""
    fraction_bits = np.finfo(x.dtype).nmant
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = apply("bitcast", x, dtype=integer)
    root = int(x.dtype.type(math.sqrt(0.5)).view(integer))
    k = apply("shift_right_arithmetic", bits - root, fraction_bits)
    m = apply("bitcast", bits - apply("shift_left", k, fraction_bits), dtype=x.dtype)
    return convert(convert(k, dtypes.INT32), x.dtype), m


def log2(x: Node) -> Node:
    if dtypes.is_complex(x.dtype):
        # Part by part, since a complex product would make NaN of 0 * inf.
        log, real = apply("log", x), dtypes.real(x.dtype)
        parts = (apply(part, log, dtype=real) * math.log2(math.e) for part in ("real", "imag"))
        return apply("complex", *parts, dtype=x.dtype)
    wide = convert(x, dtypes.widen_float(x.dtype))
    k, m = split_exponent(wide)
    is_normal = apply("ge", wide, float(np.finfo(wide.dtype).tiny)) & (wide < np.inf)
    fraction = apply("log", select(is_normal, m, wide)) * math.log2(math.e)
    return convert(fraction + select(is_normal, k, 0), x.dtype)


def _two_to(k: Node, dtype: np.dtype) -> Node:
    """For an integer k that gives a normal number."""
    info = np.finfo(dtype)
    biased = convert(k + (info.maxexp - 1), np.dtype(f"int{8 * dtype.itemsize}"))
    return apply("bitcast", apply("shift_left", biased, info.nmant), dtype=dtype)


def exp2(x: Node) -> Node:
    """For real values."""
    wide = convert(x, dtypes.widen_float(x.dtype))
    # Beyond this, every result is 0 or infinite. NaN passes through both selects.
    limit = 1.5 * np.finfo(wide.dtype).maxexp
    wide = select(wide < -limit, -limit, select(wide > limit, limit, wide))
    whole = apply("round_even", wide)
    fraction = apply("exp", (wide - whole) * math.log(2))
    # In two factors, since 2**k itself may be out of range where the result is not.
    k = convert(whole, dtypes.INT32)
    half = apply("shift_right_arithmetic", k, 1)
    return convert(fraction * _two_to(half, wide.dtype) * _two_to(k - half, wide.dtype), x.dtype)
