"""Questions about dtypes that NumPy cannot answer for JAX's extra types."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

BOOL = np.dtype(bool)
INT32 = np.dtype("int32")
UINT32 = np.dtype("uint32")
INT64 = np.dtype("int64")
UINT64 = np.dtype("uint64")
FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")
FLOAT16 = np.dtype("float16")
BFLOAT16 = np.dtype(jnp.bfloat16)


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_complex(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def is_signed(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.signedinteger)


def is_key(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def bits(dtype: np.dtype) -> int:
    """The width in memory, where 4-bit values are packed and a bool is a byte."""
    if is_float(dtype):
        return jnp.finfo(dtype).bits
    return jnp.iinfo(dtype).bits if is_integer(dtype) else 8 * dtype.itemsize


def real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if is_complex(dtype) else dtype


def widen_float(dtype: np.dtype) -> np.dtype:
    """The type that values are computed in: float32 for every narrower float."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def widen(dtype: np.dtype) -> np.dtype:
    """The type of the register that holds a value."""
    if is_integer(dtype) and dtype.itemsize < 4:
        return INT32 if is_signed(dtype) else UINT32
    return widen_float(dtype)


def lowest(dtype: np.dtype) -> float:
    return -np.inf if is_inexact(dtype) else 0 if dtype == BOOL else int(jnp.iinfo(dtype).min)


def highest(dtype: np.dtype) -> float:
    return np.inf if is_inexact(dtype) else 1 if dtype == BOOL else int(jnp.iinfo(dtype).max)
