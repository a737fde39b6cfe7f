"""Looping over equal chunks of large arrays: a head's logits, or the weights of a product.

Each dimension of an array has a one-letter label, as in `einsum`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_reduce._src.compat import Size


@dataclasses.dataclass(frozen=True)
class Cut:
    """One label, seen as `blocks` of `block` values. A chunk takes `step` values from every block.

    If devices share the blocks out, each chunk is then spread over them as the whole is. The last
    chunk overlaps its neighbour, so all have one shape.
    """

    blocks: int
    block: Size
    step: Size

    @property
    def count(self) -> Size:
        return jax.core.max_dim((self.block + self.step - 1) // self.step, 1)

    @property
    def overlaps(self) -> bool:
        return self.count * self.step != self.block


Cuts = Mapping[str, Cut]


def count(cuts: Cuts) -> Size:
    return math.prod(cut.count for cut in cuts.values())


def in_blocks(cuts: Cuts, shape: Sequence[Size], dims: str) -> tuple[Size, ...]:
    """A shape with two dimensions for each label that is cut."""
    blocked: list[Size] = []
    for label, size in zip(dims, shape, strict=True):
        blocked += [size // cuts[label].block, cuts[label].block] if label in cuts else [size]
    return tuple(blocked)


class Window:
    """Where one chunk lies in arrays whose shapes are `in_blocks`.

    Attributes:
      fresh: for each label whose chunks overlap, which values no earlier chunk has.
    """

    def __init__(self, cuts: Cuts, index: Array) -> None:
        self._cuts = cuts
        self._starts: dict[str, Array] = {}
        self.fresh: dict[str, Array] = {}
        places = []
        for cut in list(cuts.values())[:-1]:
            index, place = jnp.divmod(index, jnp.int32(cut.count))
            places.append(place)
        for (label, cut), place in zip(cuts.items(), [*places, index], strict=False):
            first = place * jnp.int32(cut.step)
            start = self._starts[label] = jnp.minimum(first, jnp.int32(cut.block - cut.step))
            if cut.overlaps:
                is_fresh = jnp.arange(cut.step, dtype="int32") >= first - start
                self.fresh[label] = jnp.tile(is_fresh, cut.blocks)

    def _place(self, x: Array, dims: str) -> tuple[list[Array], list[Size], list[Size]]:
        """The chunk's first indices, its shape in blocks, and its own shape."""
        starts = []
        blocked = []
        shape = []
        sizes = iter(x.shape)
        for label in dims:
            size = next(sizes)
            starts.append(jnp.int32(0))
            blocked.append(size)
            if label in self._cuts:
                next(sizes)
                starts.append(self._starts[label])
                blocked.append(self._cuts[label].step)
                size *= self._cuts[label].step
            shape.append(size)
        return starts, blocked, shape

    def read(self, x: Array, dims: str) -> Array:
        starts, blocked, shape = self._place(x, dims)
        return lax.dynamic_slice(x, starts, blocked, allow_negative_indices=False).reshape(shape)

    def write(self, x: Array, dims: str, chunk: Array) -> Array:
        starts, blocked, _ = self._place(x, dims)
        update = chunk.reshape(blocked)
        return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)
