"""Showing `jax.debug_key_reuse` the keys that a row function uses up.

A kernel takes only a key's words, and reading those does not count as a use. So while the checker
is on, each such key also draws once in plain JAX.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from pallas_reduce._src import compat
from pallas_reduce._src.compat import randomness
from pallas_reduce._src.ir import dtypes


def _one_draw_each(keys: Array) -> Array:
    if keys.size != 1:
        return jax.vmap(_one_draw_each)(keys)
    return jax.random.bits(keys.reshape(()), (), dtypes.UINT32)


def _used(keys: Array, mask: np.ndarray) -> Array:
    """A copy of `keys`, after a draw from those under `mask`."""
    places = np.argwhere(np.broadcast_to(mask, keys.shape)).tolist()
    words = jax.random.key_data(keys)
    for part in [keys] if mask.all() else [keys[tuple(place)] for place in places]:
        # The copy depends on the draw, since differentiation drops dead code before the check.
        words ^= (_one_draw_each(part) & 0).sum(dtype=dtypes.UINT32)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(keys))


def with_uses_shown(
    nested: compat.Jaxpr, operands: Sequence[Any]
) -> tuple[compat.Jaxpr, Sequence[Any]]:
    """Returns the function and its operands, with a copy in place of each key that it uses up."""
    masks = randomness.consumed_keys(nested)
    if not masks:
        return nested, operands
    given = enumerate([*operands, *nested.consts])
    values = [_used(x, masks[i]) if i in masks else x for i, x in given]
    return ClosedJaxpr(nested.jaxpr, values[len(operands) :]), values[: len(operands)]
