"""Cross-entropy of a linear layer's output, a chunk of classes at a time."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_reduce._src import dtypes
from pallas_reduce._src.operation import operation
from pallas_reduce._src.ops.losses import Loss
from pallas_reduce._src.ops.rows import fill_masked, reduce_rows
from pallas_reduce._src.program.fold import shift

# Logits held at once: 128 MB in float32.
_CHUNK_LOGITS = 2**25
# Products are most efficient with a multiple of this many classes.
_CLASS_MULTIPLE = 128
# Assumed where the number of tokens is symbolic.
_USUAL_TOKENS = 8192


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _logits(dtype: np.dtype, hidden: Array, columns: Array) -> Array:
    """A product of `dtype` values that stays in `hidden`'s wider dtype."""
    factors = hidden.astype(dtype), columns.astype(dtype)
    return jnp.matmul(*factors, preferred_element_type=hidden.dtype)


@_logits.defjvp
def _logits_jvp(
    dtype: np.dtype, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Tangents are rounded as plain JAX's are, which keeps the gradient's products narrow too."""
    hidden, columns, dhidden, dcolumns = (x.astype(dtype) for x in (*primals, *tangents))
    logits = _logits(dtype, *primals)
    return logits, (dhidden @ columns + hidden @ dcolumns).astype(logits.dtype)


def _merged(sums: tuple[Array, ...]) -> tuple[Array, ...]:
    """`Loss.sums` of all classes, from those of each chunk along the first axis."""
    peaks, exponentials, picked, totals = sums
    peaks = lax.stop_gradient(peaks)
    peak = peaks.max(0)
    return (
        peak,
        (exponentials * jnp.exp(peaks - shift(peak)[None])).sum(0),
        picked.sum(0),
        totals.sum(0),
    )


@operation
def _linear_cross_entropy(
    name: str, x: Array, weight: Array, labels: Array, **options: Any
) -> Array:
    if x.ndim == 0 or weight.ndim != 2 or weight.shape[0] != x.shape[-1]:
        raise ValueError(
            f"{name}: x has shape {x.shape} and weight has shape {weight.shape}."
            " They must be [..., H] and [H, classes]."
        )
    for argument, value in (("x", x), ("weight", weight)):
        if not dtypes.is_float(value.dtype):
            raise TypeError(f"{name}: {argument} must hold floats, but has dtype {value.dtype}.")
    loss = Loss(**options)
    classes = weight.shape[1]
    loss.check(name, labels, x.shape[:-1], classes)
    dtype = jnp.result_type(x, weight)
    label = labels[..., None]
    tokens = max(labels.size, 1) if isinstance(labels.size, int) else _USUAL_TOKENS
    step = min(max(_CHUNK_LOGITS // tokens // _CLASS_MULTIPLE, 1) * _CLASS_MULTIPLE, classes)
    # The gradient of this wide copy is what adds up over the chunks.
    hidden = fill_masked(loss.counts(label), x.astype(dtypes.widen_float(dtype)))

    if step == classes:  # One chunk costs the same memory whether it is kept or computed again.
        sums = reduce_rows(name, loss.sums, [_logits(dtype, hidden, weight), label], (labels.ndim,))
        return loss.finish(sums, labels, classes)

    @functools.partial(jax.checkpoint, static_argnums=1)
    def chunk(first: Array, size: int) -> tuple[Array, ...]:
        columns = lax.dynamic_slice_in_dim(weight, first, size, axis=1)
        operands = [_logits(dtype, hidden, columns), label, first]
        return reduce_rows(name, loss.sums, operands, (labels.ndim,))

    whole = classes // step * step
    sums = lax.map(lambda first: chunk(first, step), jnp.arange(0, whole, step, dtype="int32"))
    if whole < classes:
        last = chunk(jnp.int32(whole), classes - whole)
        sums = tuple(jnp.concatenate([a, b[None]]) for a, b in zip(sums, last, strict=True))
    return loss.finish(_merged(sums), labels, classes)


def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
) -> Array:
    """`cross_entropy(x @ weight, labels)`, without ever holding all the logits.

    `x` is `[..., H]` and `weight` is `[H, classes]`. The classes are taken in chunks, and the
    backward pass computes each chunk's logits again: four products where plain JAX has three.

    >>> weight = jnp.log(jnp.array([[0.25, 0.75], [0.5, 0.5]]))
    >>> print(pr.linear_cross_entropy(jnp.eye(2), weight, jnp.array([0, 1])).round(2))
    [1.39 0.69]
    """
    options = dict(label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap)
    return _linear_cross_entropy(
        "linear_cross_entropy", x, weight, labels, ignore_index=ignore_index, **options
    )
