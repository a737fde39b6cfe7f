"""Flax's conventions for norms, in terms of this library's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_reduce._src.frontend import arguments
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.ops.norms import Formula, layer_norm_row, normalize, rms_norm_row

Axes = int | Iterable[int]
# One of Flax's norms, from Linen or NNX. They share their attributes, but no base class.
Layer = Any


def needs_original(layer: Layer, x: Array) -> bool:
    """`axis_name` there also spans `vmap` and groups of devices, and complex norms are not ours."""
    return layer.axis_name is not None or dtypes.is_complex(jnp.result_type(x))


def axes_of(name: str, axes: Axes, x: Array) -> tuple[int, ...]:
    return arguments.row_axes(name, axes if isinstance(axes, int) else tuple(set(axes)), x.ndim)


def _result_dtype(dtype: DTypeLike | None, *arrays: Array | None) -> np.dtype:
    if dtype is not None:
        return jnp.dtype(dtype)
    promoted = jnp.result_type(*(x for x in arrays if x is not None))
    return promoted if dtypes.is_inexact(promoted) else jnp.promote_types(promoted, "float32")


def _as_bools(mask: ArrayLike | None) -> Array | None:
    """Flax takes a mask of any dtype."""
    return None if mask is None else jnp.asarray(mask).astype(bool)


def _norm(
    name: str,
    formula: Formula,
    layer: Layer,
    x: Array,
    weights: Iterable[Array | None],
    mask: ArrayLike | None,
    axes: Axes,
    features: Axes,
) -> Array:
    spanned = axes_of(name, features, x)
    shape = [size if d in spanned else 1 for d, size in enumerate(x.shape)]
    scale, bias = (None if w is None else w.reshape(shape) for w in weights)
    dtype = _result_dtype(layer.dtype, x, scale, bias)
    mask = _as_bools(mask)
    options = dict(formula=formula, epsilon=layer.epsilon, dtype=dtype)
    return normalize(name, x, None, scale, bias, mask, axis=axes_of(name, axes, x), **options)


def layer_norm(
    layer: Layer, x: Array, weights: Iterable[Array | None], mask: ArrayLike | None
) -> Array:
    axes = layer.reduction_axes, layer.feature_axes
    return _norm("layer_norm", layer_norm_row, layer, x, weights, mask, *axes)


def rms_norm(
    layer: Layer, x: Array, weights: Iterable[Array | None], mask: ArrayLike | None
) -> Array:
    axes = layer.reduction_axes, layer.feature_axes
    return _norm("rms_norm", rms_norm_row, layer, x, weights, mask, *axes)


def group_norm(
    layer: Layer, x: Array, weights: Iterable[Array | None], mask: ArrayLike | None, groups: int
) -> Array:
    """The last axis becomes (groups, channels in a group), and the latter is reduced too."""
    last = x.ndim - 1
    channels = x.shape[-1]
    given = (*range(1, last), last) if layer.reduction_axes is None else layer.reduction_axes
    *axes, final = axes_of("GroupNorm", given, x)
    if final != last:
        raise ValueError(f"GroupNorm: reduction_axes {given} must include the last axis.")
    if groups <= 0 or channels % groups:
        raise ValueError(f"GroupNorm: {groups} groups do not divide {channels} channels.")

    def grouped(a: Array) -> Array:
        sizes = (1, 1) if math.prod(a.shape[-1:]) == 1 else (groups, channels // groups)
        return a.reshape(*a.shape[:-1], *sizes)

    mask = None if mask is None else grouped(jnp.asarray(mask))
    y = _norm(
        "layer_norm",
        layer_norm_row,
        layer,
        grouped(x),
        weights,
        mask,
        (*axes, last + 1),
        (last, last + 1),
    )
    return y.reshape(x.shape)
