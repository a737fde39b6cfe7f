"""Softmax and layer norm by hand in plain Triton, to show what this library's generality costs.

One program holds one whole row. They need the `peers` extra.
"""

import functools
from typing import Any

import jax
import jax_triton
import triton
import triton.language as tl
from jax import Array

LONGEST = 16384
_PARTS = 264


@triton.jit
def _softmax(x_ptr: tl.tensor, y_ptr: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr) -> None:
    inside = tl.arange(0, WIDTH) < N
    at = tl.program_id(0).to(tl.int64) * N + tl.arange(0, WIDTH)
    x = tl.load(x_ptr + at, inside, float("-inf")).to(tl.float32)
    e = tl.exp(x - tl.max(x, 0))
    tl.store(y_ptr + at, e * (1 / tl.sum(e, 0)), inside)


@triton.jit
def _softmax_backward(
    y_ptr: tl.tensor, g_ptr: tl.tensor, dx_ptr: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    inside = tl.arange(0, WIDTH) < N
    at = tl.program_id(0).to(tl.int64) * N + tl.arange(0, WIDTH)
    y = tl.load(y_ptr + at, inside, 0.0).to(tl.float32)
    g = tl.load(g_ptr + at, inside, 0.0).to(tl.float32)
    tl.store(dx_ptr + at, y * (g - tl.sum(y * g, 0)), inside)


@triton.jit
def _layer_norm(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    offset_ptr: tl.tensor,
    y_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside = columns < N
    x = tl.load(x_ptr + row * N + columns, inside, 0.0).to(tl.float32)
    mean = tl.sum(x, 0) / N
    centered = tl.where(inside, x - mean, 0.0)
    factor = tl.rsqrt(tl.sum(centered * centered, 0) / N + 1e-6)
    scale = tl.load(scale_ptr + columns, inside, 0.0).to(tl.float32)
    offset = tl.load(offset_ptr + columns, inside, 0.0).to(tl.float32)
    tl.store(y_ptr + row * N + columns, centered * factor * scale + offset, inside)
    tl.store(stats_ptr + 2 * row, mean)
    tl.store(stats_ptr + 2 * row + 1, factor)


@triton.jit
def _layer_norm_backward(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    g_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    part, columns = tl.program_id(0), tl.arange(0, WIDTH)
    inside = columns < N
    scale = tl.load(scale_ptr + columns, inside, 0.0).to(tl.float32)
    dscale = tl.zeros((WIDTH,), tl.float32)
    doffset = tl.zeros((WIDTH,), tl.float32)
    for row in range(part, M, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * N + columns
        x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        g = tl.load(g_ptr + at, inside, 0.0).to(tl.float32)
        factor = tl.load(stats_ptr + 2 * row + 1)
        unit = (x - tl.load(stats_ptr + 2 * row)) * factor
        h = g * scale
        tl.store(
            dx_ptr + at, (h - (unit * tl.sum(h * unit, 0) + tl.sum(h, 0)) / N) * factor, inside
        )
        dscale += g * unit
        doffset += g
    tl.store(sums_ptr + 2 * part * N + columns, dscale, inside)
    tl.store(sums_ptr + (2 * part + 1) * N + columns, doffset, inside)


def _call(kernel: Any, *args: Array, results: list[Any], grid: int = 0, **constants: Any) -> Any:
    rows, length = args[0].shape
    width = triton.next_power_of_2(length)
    # With no GPU to ask, compile for an H100.
    target = {"compute_capability": 90} if jax.default_backend() == "cpu" else {}
    call = functools.partial(jax_triton.triton_call, kernel=kernel, out_shape=results, **target)
    warps = min(max(width // 512, 1), 16)
    return call(*args, grid=(grid or rows,), num_warps=warps, N=length, WIDTH=width, **constants)


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def softmax(x: Array, cotangent: Array | None = None) -> list[Array]:
    """The result, and with a cotangent the gradient too."""
    (y,) = _call(_softmax, x, results=[_like(x)])
    return (
        [y]
        if cotangent is None
        else [y, *_call(_softmax_backward, y, cotangent, results=[_like(x)])]
    )


def layer_norm(
    x: Array, scale: Array, offset: Array, cotangent: Array | None = None
) -> list[Array]:
    """The result, and with a cotangent the three gradients too."""
    (rows, length), parts = x.shape, min(len(x), _PARTS)
    y, stats = _call(
        _layer_norm, x, scale, offset, results=[_like(x), jax.ShapeDtypeStruct((rows, 2), "f4")]
    )
    if cotangent is None:
        return [y]
    results = [_like(x), jax.ShapeDtypeStruct((parts, 2, length), "f4")]
    dx, sums = _call(
        _layer_norm_backward, x, scale, stats, cotangent, results=results, grid=parts, M=rows
    )
    return [y, dx, *sums.sum(0).astype(scale.dtype)]
