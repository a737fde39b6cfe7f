"""The 8-bit floats that kernels load and store, as formulas between float32 and a byte in a word.

They round as `astype` does: to nearest, with NaN or an infinity for what is too large.
"""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np

from pallas_reduce._src.ir import nodes
from pallas_reduce._src.ir.dtypes import FLOAT32, UINT32
from pallas_reduce._src.ir.nodes import Node, apply, compare, select

E4M3 = np.dtype(jnp.float8_e4m3fn)
E5M2 = np.dtype(jnp.float8_e5m2)
E8M0 = np.dtype(jnp.float8_e8m0fnu)
DTYPES = (E4M3, E5M2, E8M0)
# It has 4 bits, and can only be loaded.
E2M1 = np.dtype(jnp.float4_e2m1fn)

_FRACTION = 23
_BIAS = 127
_INFINITY = 0x7F800000
_NAN = 0x7FC00000
_E5M2_INFINITY = 0x7C


def _bits(x: Node) -> Node:
    return apply("bitcast", x, dtype=UINT32)


def _float(bits: Node) -> Node:
    return apply("bitcast", bits, dtype=FLOAT32)


def _left(x: Node, count: int) -> Node:
    return apply("shift_left", x, count)


def _right(x: Node, count: int) -> Node:
    return apply("shift_right_logical", x, count)


def _counting_subnormals(dtype: np.dtype) -> tuple[float, int]:
    """The float32 whose last bit is worth the dtype's smallest subnormal number, and its bits."""
    number = np.float32(float(jnp.finfo(dtype).smallest_subnormal) * 2**_FRACTION)
    return float(number), int(number.view(UINT32))


def _exponent_gap(dtype: np.dtype) -> int:
    return _BIAS + int(jnp.finfo(dtype).minexp) - 1


def _encoded_exponent(x: Node) -> Node:
    bits = _bits(x)
    half = 1 << (_FRACTION - 1)
    # The smallest value, 2**-127, is subnormal in float32.
    nearest = select(bits < half + half // 2, 0, _right(bits + half, _FRACTION))
    return select(bits - 1 < _INFINITY, nearest, 0xFF)


def encoded(x: Node, dtype: np.dtype) -> Node:
    if dtype == E8M0:
        return _encoded_exponent(x)
    info = jnp.finfo(dtype)
    dropped = _FRACTION - int(info.nmant)
    size = _bits(x) & 0x7FFFFFFF
    below_half = (1 << (dropped - 1)) - 1 - (_exponent_gap(dtype) << _FRACTION)
    normal = _right(size + below_half + (_right(size, dropped) & 1), dropped)
    counter, counter_bits = _counting_subnormals(dtype)
    subnormal = _bits(_float(size) + counter) - counter_bits
    byte = select(_float(size) < float(info.tiny), subnormal, normal)
    if dtype == E4M3:
        byte = apply("min", byte, 0x7F)
    else:
        byte = select(compare("ne", x, x), 0x7E, apply("min", byte, _E5M2_INFINITY))
    return byte | (_right(_bits(x), 24) & 0x80)


def decoded(byte: Node, dtype: np.dtype) -> Node:
    if dtype == E8M0:
        bits = apply("max", _left(byte, _FRACTION), 1 << (_FRACTION - 1))
        return _float(select(compare("eq", byte, 0xFF), _NAN, bits))
    fraction = int(jnp.finfo(dtype).nmant)
    width = int(jnp.finfo(dtype).bits)
    sign = 1 << (width - 1)
    size = byte & (sign - 1)
    moved = _left(size, _FRACTION - fraction)
    counter, counter_bits = _counting_subnormals(dtype)
    subnormal = _bits(_float(size | counter_bits) - counter)
    bits = select(size < 1 << fraction, subnormal, moved + (_exponent_gap(dtype) << _FRACTION))
    if dtype != E2M1:
        bits = select(size < (0x7F if dtype == E4M3 else _E5M2_INFINITY), bits, moved | _INFINITY)
    return _float(bits | _left(byte & sign, 32 - width))


@functools.cache
def encoder(dtype: np.dtype) -> tuple[Node, Node]:
    """A placeholder for a float32 value, and its byte."""
    x = nodes.placeholder("argument", FLOAT32, is_row=True)
    return x, encoded(x, dtype)


@functools.cache
def decoder(dtype: np.dtype) -> tuple[Node, Node]:
    """A placeholder for a byte, and its float32 value."""
    byte = nodes.placeholder("argument", UINT32, is_row=True)
    return byte, decoded(byte, dtype)
