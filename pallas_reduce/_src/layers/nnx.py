"""Flax NNX layers."""

from __future__ import annotations

from typing import TypeVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from pallas_reduce._src.layers import common

Model = TypeVar("Model")


def _operands(layer: common.Layer, x: Array) -> tuple[Array, list[Array | None]]:
    """What the layer's `promote_dtype` gives, but with no widened copy of `x`."""
    parameters = layer.scale, getattr(layer, "bias", None)
    weights = (None if p is None else p[...] for p in parameters)
    promoted, *rest = layer.promote_dtype((x, *weights), dtype=layer.dtype)
    is_default = layer.promote_dtype.__module__.startswith("flax.")
    widens = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < promoted.dtype.itemsize
    return x if is_default and widens else promoted, rest


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, as one fused call. The variance is always the stable one."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if common.needs_original(self, x):
            return super().__call__(x, mask=mask)
        return common.layer_norm(self, *_operands(self, x), mask)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, as one fused call."""

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        if common.needs_original(self, x):
            return super().__call__(x, mask)
        return common.rms_norm(self, *_operands(self, x), mask)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, as one fused call. The variance is always the stable one."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if common.needs_original(self, x):
            return super().__call__(x, mask=mask)
        return common.group_norm(self, *_operands(self, x), mask, self.num_groups)


def swap_norms(model: Model) -> Model:
    """A copy of an NNX model that uses these layers. The two share their parameters.

    Subclasses of Flax's norms may compute something else, so they stay as they are.
    """
    ours = {layer.__base__: layer for layer in (LayerNorm, RMSNorm, GroupNorm)}
    swapped = nnx.merge(*nnx.split(model))
    for _, module in list(nnx.iter_graph(swapped)):
        if type(module) in ours:
            object.__setattr__(module, "__class__", ours[type(module)])
    return swapped
