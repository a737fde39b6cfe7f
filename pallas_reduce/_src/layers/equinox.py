"""Equinox layers. They take one example, and `vmap` folds the batch into the same kernel."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax import Array

from pallas_reduce._src.ops.norms import Formula, layer_norm_row, normalize, rms_norm_row

Model = TypeVar("Model")
_NO_STATE: Any = object()


def _call(
    name: str, formula: Formula, layer: eqx.nn.LayerNorm | eqx.nn.RMSNorm, x: Array, state: Any
) -> Any:
    if x.shape != layer.shape:
        raise ValueError(
            f"{type(layer).__name__}: x has shape {x.shape}, but the layer's is {layer.shape}."
            " Use jax.vmap for a batch."
        )
    options = dict(formula=formula, axis=None, epsilon=layer.eps)
    y = normalize(name, x, None, layer.weight, layer.bias, None, **options).astype(x.dtype)
    return y if state is _NO_STATE else (y, state)


class LayerNorm(eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, as one fused call."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        return _call("layer_norm", layer_norm_row, self, x, state)


class RMSNorm(eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, as one fused call."""

    def __call__(self, x: Array, state: Any = _NO_STATE, *, key: Array | None = None) -> Any:
        return _call("rms_norm", rms_norm_row, self, x, state)


def swap_norms(model: Model) -> Model:
    """A copy of an Equinox model that uses these layers, with the same leaves in the same order.

    Subclasses of Equinox's norms may compute something else, so they stay as they are.
    """
    ours: dict[type, type] = {eqx.nn.LayerNorm: LayerNorm, eqx.nn.RMSNorm: RMSNorm}

    def swap(node: Any) -> Any:
        if type(node) not in ours:
            return node
        layer = copy.copy(node)
        object.__setattr__(layer, "__class__", ours[type(node)])
        return layer

    return jax.tree.map(swap, model, is_leaf=lambda node: type(node) in ours)
