"""Softmax and layer norm by hand in plain Triton, to show what this library's generality costs.

One program holds one whole row. The functions take JAX arrays, which needs the `peers` extra, or
torch tensors.
"""

from typing import Any

import jax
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
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH)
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
    part = tl.program_id(0)
    columns = tl.arange(0, WIDTH)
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
    """Each of `results` is a shape for float32 values, or None for an array like the first."""
    (rows, length) = args[0].shape
    x = args[0]
    width = triton.next_power_of_2(length)
    constants |= dict(num_warps=min(max(width // 512, 1), 16), N=length, WIDTH=width)
    if not isinstance(x, jax.Array):
        import torch

        outputs = [
            x.new_empty(s, dtype=torch.float32) if s else x.new_empty(x.shape) for s in results
        ]
        kernel[(grid or rows,)](*args, *outputs, **constants)
        return outputs

    import jax_triton

    if jax.default_backend() == "cpu":  # With no GPU to ask, compile for an H100.
        constants["compute_capability"] = 90
    types = [jax.ShapeDtypeStruct(s or x.shape, "float32" if s else x.dtype) for s in results]
    return jax_triton.triton_call(
        *args, kernel=kernel, out_shape=types, grid=(grid or rows,), **constants
    )


def softmax(x: Array, cotangent: Array | None = None) -> list[Array]:
    """The result, and with a cotangent the gradient too."""
    (y,) = _call(_softmax, x, results=[None])
    return (
        [y] if cotangent is None else [y, *_call(_softmax_backward, y, cotangent, results=[None])]
    )


def layer_norm(
    x: Array, scale: Array, offset: Array, cotangent: Array | None = None
) -> list[Array]:
    """The result, and with a cotangent the three gradients too."""
    (rows, length) = x.shape
    parts = min(len(x), _PARTS)
    y, stats = _call(_layer_norm, x, scale, offset, results=[None, (rows, 2)])
    if cotangent is None:
        return [y]
    results = [None, (parts, 2, length)]
    dx, sums = _call(
        _layer_norm_backward, x, scale, stats, cotangent, results=results, grid=parts, M=rows
    )
    totals = sums.sum(0)
    return [y, dx, *(totals.astype(x.dtype) if isinstance(x, jax.Array) else totals.to(x.dtype))]
