"""Flax Linen layers. They keep the originals' class names, from which Linen names parameters."""

from __future__ import annotations

import jax.numpy as jnp
from flax import linen
from jax import Array

from pallas_reduce._src.layers import common


def _weights(layer: common.Layer, x: Array, features: common.Axes) -> list[Array | None]:
    shape = [x.shape[d] for d in common.axes_of(type(layer).__name__, features, x)]
    return [
        layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        if getattr(layer, f"use_{name}", False)
        else None
        for name in ("scale", "bias")
    ]


class LayerNorm(linen.LayerNorm):
    """`flax.linen.LayerNorm`, as one fused call. The variance is always the stable one."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if common.needs_original(self, x):
            return super().__call__(x, mask=mask)
        return common.layer_norm(self, x, _weights(self, x, self.feature_axes), mask)


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm`, as one fused call."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if common.needs_original(self, x):
            return super().__call__(x, mask=mask)
        return common.rms_norm(self, x, _weights(self, x, self.feature_axes), mask)


class GroupNorm(linen.GroupNorm):
    """`flax.linen.GroupNorm`, as one fused call. The variance is always the stable one."""

    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if common.needs_original(self, x):
            return super().__call__(x, mask=mask)
        if (self.num_groups is None) == (self.group_size is None):
            raise ValueError("GroupNorm: give num_groups or group_size, and the other as None.")
        channels = jnp.shape(x)[-1]
        groups = self.num_groups or 0
        if self.group_size is not None:
            groups, rest = divmod(channels, self.group_size)
            if rest:
                raise ValueError(
                    f"GroupNorm: group_size {self.group_size} does not divide {channels}."
                )
        return common.group_norm(self, x, _weights(self, x, -1), mask, groups)
