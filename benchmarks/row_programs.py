"""Sampling, routing, rotary, quantization and dropout: this library's forms, and plain JAX's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pallas_reduce as pr

Function = Callable[..., Any]
_KEEP = 0.9


def _wide(x: Array) -> Array:
    return x.astype(jnp.float32)


def masked_by_sorting(x: Array, k: Array | None, p: Array) -> Array:
    ranked = _wide(jnp.sort(x, descending=True, stable=False))
    last = -jnp.inf if k is None else jnp.take_along_axis(ranked, k[:, None] - 1, -1)
    mass = jax.nn.softmax(jnp.where(ranked >= last, ranked, -jnp.inf))
    kept = jnp.where(mass.cumsum(-1) - mass < p[:, None], ranked, jnp.inf)
    return jnp.where(x >= jnp.maximum(last, kept.min(-1, keepdims=True)), x, -jnp.inf)


def _bisected(x: Array, weights: Array | float, total: Array) -> Array:
    """The search of `pr.mask_logits`, as a loop of XLA's reductions."""

    def limit(place: Array) -> Array:
        place = jnp.maximum(place, np.uint32(0x007FFFFF))
        bits = jnp.where(place >> 31 == 1, place ^ np.uint32(2**31), ~place)
        return lax.bitcast_convert_type(bits, jnp.float32)

    def one_round(i: Array, place: Array) -> Array:
        attempt = place | (np.uint32(2**31) >> i.astype("uint32"))
        above = jnp.where(x >= limit(attempt), weights, 0).sum(-1, keepdims=True)
        return jnp.where(above >= total[:, None], attempt, place)

    start = jnp.zeros((len(x), 1), "uint32")
    found = limit(lax.fori_loop(0, 8 * x.dtype.itemsize, one_round, start))
    return jnp.where(x >= found, x, -jnp.inf)


def masked_by_bisection(x: Array, k: Array | None, p: Array) -> Array:
    if k is not None:
        x = _bisected(x, 1.0, k)
    return _bisected(x, jax.nn.softmax(_wide(x)), p)


def drawn(key: Array, x: Array) -> Array:
    return jax.random.categorical(key, _wide(x))


def drawn_from_50(key: Array, x: Array, p: Array) -> Array:
    values, indices = lax.top_k(_wide(x), 50)
    mass = jax.nn.softmax(values)
    chosen = drawn(key, jnp.where(mass.cumsum(-1) - mass < p[:, None], values, -jnp.inf))
    return jnp.take_along_axis(indices, chosen[:, None], -1)[:, 0]


def _rms_norm(x: Array, weight: Array) -> Array:
    x = _wide(x)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def _rotated(y: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(y, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def plain_rotary(x: Array, weight: Array, cos: Array, sin: Array) -> Array:
    return _rotated(_rms_norm(x, weight), cos, sin).astype(x.dtype)


@pr.fuse
def rotary(x: Array, weight: Array, cos: Array, sin: Array) -> Array:
    return _rotated(pr.rms_norm(x, weight), cos, sin).astype(x.dtype)


def _plain_quantize(y: Array, dtype: Any, size: int | None) -> tuple[Array, Array]:
    groups = y.reshape(len(y), -1, size or y.shape[-1])
    top = 127 if dtype == jnp.int8 else 448
    scale = jnp.maximum(abs(groups).max(-1, keepdims=True), 1e-10) * (1 / top)
    values = jnp.clip(groups * (1 / scale), -top, top)
    values = jnp.round(values) if dtype == jnp.int8 else values
    return values.astype(dtype).reshape(y.shape), scale[..., 0]


def norm_and_quantize(dtype: Any, size: int | None) -> tuple[Function, Function]:
    """Ours, and the plain form."""

    def quantized_norm(x: Array, weight: Array) -> tuple[Array, Array]:
        return pr.quantize(pr.rms_norm(x, weight), dtype, group_size=size)

    return pr.fuse(quantized_norm), lambda x, w: _plain_quantize(_rms_norm(x, w), dtype, size)


def _swiglu(packed: Array) -> Array:
    gate, up = jnp.split(_wide(packed), 2, -1)
    return jax.nn.silu(gate) * up


@pr.fuse
def quantized_swiglu(packed: Array) -> tuple[Array, Array]:
    return pr.quantize(_swiglu(packed), jnp.float8_e4m3fn, group_size=128)


def plain_quantized_swiglu(packed: Array) -> tuple[Array, Array]:
    return _plain_quantize(_swiglu(packed), jnp.float8_e4m3fn, 128)


def _dropout_and_norm(
    norm: Function, x: Array, residual: Array, scale: Array, key: Array
) -> tuple[Array, Array]:
    is_kept = jax.random.bernoulli(key, _KEEP, x.shape)
    total = residual + jnp.where(is_kept, _wide(x) * (1 / _KEEP), 0)
    return (norm(total) * scale).astype(x.dtype), total.astype(x.dtype)


dropout = pr.fuse(functools.partial(_dropout_and_norm, pr.layer_norm))
plain_dropout = functools.partial(
    _dropout_and_norm, functools.partial(jax.nn.standardize, epsilon=1e-6, algorithm="stable")
)
