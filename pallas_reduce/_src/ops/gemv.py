"""The matrix-vector product of decoding, with quantized weights and an epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_reduce._src import arguments, dtypes, weak_cache
from pallas_reduce._src.operation import operation
from pallas_reduce._src.ops.rows import Row, cast, reduce_rows

Epilogue = Callable[[Array], Array]


def _gemv_row(
    w: Row,
    x: Row,
    scale: Row | None,
    bias: Array | None,
    *,
    epilogue: Epilogue | None,
    grouped: bool,
) -> Array:
    wide = dtypes.FLOAT64 if dtypes.FLOAT64 in (w.dtype, x.dtype) else dtypes.FLOAT32
    w = w.astype(wide)
    if scale is not None and grouped:
        w *= cast(scale, wide)
    y = (w * x.astype(wide)).sum()
    if scale is not None and not grouped:
        y *= cast(scale, wide)
    if bias is not None:
        y += cast(bias, wide)
    if epilogue is not None:
        y = jnp.asarray(epilogue(y.reshape(())))
        if y.shape:
            raise ValueError(
                f"gemv: epilogue must map a scalar to a scalar, but gave shape {y.shape}."
            )
    return cast(y, x.dtype)


def _groups(name: str, w: Array, scales: Array | None) -> int:
    rows, length = w.shape
    if scales is None:
        if not dtypes.is_float(w.dtype):
            raise TypeError(f"{name}: w has dtype {w.dtype}, so it needs scales.")
        return 1
    if scales.dtype == np.uint8 and dtypes.is_float(w.dtype) and w.dtype.itemsize == 1:
        raise TypeError(
            f"{name}: scales has dtype uint8 beside {w.dtype} weights. Checkpoints store exponents"
            " that way: pass scales.view(jnp.float8_e8m0fnu). If they are plain factors, convert"
            " them to float32."
        )
    if scales.ndim not in (1, 2) or scales.shape[0] != rows:
        raise ValueError(
            f"{name}: scales has shape {scales.shape}, but needs ({rows},) or ({rows}, groups)."
        )
    groups = scales.shape[1] if scales.ndim == 2 else 1
    if groups == 0 or length % groups:
        raise ValueError(
            f"{name}: scales has {groups} groups per row, which do not divide K = {length}."
        )
    return groups


def _gemv(
    name: str,
    w: Array,
    x: Array,
    scales: Array | None,
    bias: Array | None,
    *,
    epilogue: Epilogue | None = None,
) -> Array:
    if w.ndim != 2 or x.ndim == 0 or x.shape[-1] != w.shape[1]:
        raise ValueError(
            f"{name}: w has shape {w.shape} and x has shape {x.shape}."
            " They must be [M, K] and [..., K]."
        )
    if not dtypes.is_float(x.dtype):
        raise TypeError(f"{name}: x must hold floats, but has dtype {x.dtype}.")
    if not (dtypes.is_float(w.dtype) or dtypes.is_integer(w.dtype)):
        raise TypeError(f"{name}: w must hold floats or integers, but has dtype {w.dtype}.")
    (rows, length) = w.shape
    batch = x.shape[:-1]
    groups = _groups(name, w, scales)
    arguments.check_broadcasts(name, "bias", bias, (*batch, rows))
    operands = [
        w.reshape(rows, groups, length // groups),
        x.reshape(*batch, 1, groups, length // groups),
        None if scales is None else scales.reshape(rows, groups, 1),
        None if bias is None else bias[..., None, None],
    ]
    row = functools.partial(_gemv_row, epilogue=epilogue, grouped=groups > 1)
    return reduce_rows(name, row, operands, (len(batch) + 1, len(batch) + 2))


_plain_gemv = operation(_gemv)


@weak_cache.per_function
def _gemv_with(epilogue: Epilogue) -> Callable[..., Array]:
    return operation(functools.partial(_gemv, epilogue=epilogue))


def gemv(
    w: ArrayLike,
    x: ArrayLike,
    *,
    scales: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epilogue: Epilogue | None = None,
) -> Array:
    """`epilogue(w[M, K] @ x[..., K] + bias)`, summed in float32 and returned in x's dtype.

    Up to eight vectors share one read of `w`. For larger batches and 8-bit floats there is no
    kernel: "auto" takes XLA, and a named back end raises. A Flax kernel is `[K, M]`, so transpose
    it once, when you load it.

    Args:
      w: floats, or integers such as int8 and int4 with `scales`. They are decoded in the kernel.
      scales: `[M]`, or `[M, groups]` for equal groups of adjacent weights along K. Exponents that
        a checkpoint stores as uint8 must be viewed as `float8_e8m0fnu`.
      bias: broadcasts to the result, `[..., M]`.
      epilogue: maps one scalar to one scalar, as `jax.nn.silu` does. Like a static argument of
        `jax.jit`, each new function object is compiled anew. No cache keeps it alive.

    >>> w = jnp.array([[1, 2], [3, -4]], jnp.int8)
    >>> pr.gemv(w, jnp.ones(2), scales=jnp.array([0.5, 2.0]), epilogue=jax.nn.relu)
    Array([1.5, 0. ], dtype=float32)
    """
    if epilogue is not None and not callable(epilogue):
        raise TypeError(f"gemv: epilogue must be a function, but is a {type(epilogue).__name__}.")
    compiled = _plain_gemv if epilogue is None else _gemv_with(epilogue)
    return compiled("gemv", w, x, scales, bias)
