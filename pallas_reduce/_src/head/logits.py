"""The public stand-in for logits that are never held whole."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from pallas_reduce._src.ir import dtypes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Logits:
    """Stands for `x @ weight + bias`, of which only a chunk is ever in memory.

    `fuse`, the losses, `logsumexp`, `argmax` and `argmin` take it in place of an array, and reduce
    over its last axis. The logits and the operations' results are float32, or float64 if an array
    is. It is a pytree with the `shape`, `ndim` and `dtype` of the logits.

    Args:
      x: the hidden states, `[..., H]`.
      weight: `[H, classes]`.
      bias: broadcasts to the logits.
      transposed: whether `weight` is `[classes, H]`, as an embedding table is.

    >>> logits = pr.Logits(jnp.eye(2), jnp.array([[1.0, 5.0, 2.0], [7.0, 0.0, 3.0]]))
    >>> logits.shape, pr.argmax(logits, axis=-1).tolist()
    ((2, 3), [1, 0])
    """

    # No checks here: JAX builds pytrees with other leaves than arrays, such as `vmap`'s axes.
    x: Any
    weight: Any
    bias: Any = None
    transposed: bool = dataclasses.field(default=False, kw_only=True, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.weight.shape[0 if self.transposed else -1]

    @property
    def ndim(self) -> int:
        return self.x.ndim

    @property
    def dtype(self) -> np.dtype:
        arrays = [x for x in jax.tree.leaves(self) if not getattr(x, "weak_type", False)]
        is_wide = any(getattr(x, "dtype", None) == dtypes.FLOAT64 for x in arrays)
        return jax.dtypes.canonicalize_dtype(dtypes.FLOAT64 if is_wide else dtypes.FLOAT32)
