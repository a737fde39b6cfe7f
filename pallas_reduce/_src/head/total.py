"""The sum of a loss over all tokens, with its gradient, in three matrix products.

A loss for each token needs a fourth: the weight's gradient depends on cotangents that do not exist
yet while the forward pass has the logits. A sum has one cotangent, which can be applied afterwards.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from pallas_reduce._src import dtypes
from pallas_reduce._src.head import primitive
from pallas_reduce._src.head.call import Head, Write
from pallas_reduce._src.program import derivatives
from pallas_reduce._src.program.jaxprs import those_where


def _before_scaling(write: Write) -> Write:
    """float16 has no range for a gradient that neither a mean nor a loss scale has reached yet."""
    if write.dtype == dtypes.BFLOAT16:
        return write
    return dataclasses.replace(write, dtype=dtypes.widen_float(write.dtype))


def _total_jvp(head: Head, operands: Sequence[Array], dots: Sequence[Any]) -> Any:
    moves = [not isinstance(dot, SymbolicZero) and dot.dtype != jax.dtypes.float0 for dot in dots]
    moving = tuple(any(moves[i] for term in read for i in term) for read in head.reads)
    count = len(head.writes)
    program, has_gradient = derivatives.with_gradient(head.program, moving)
    inputs = dict(enumerate(those_where(has_gradient, head.reads), count))
    terms = list(primitive.gradient_writes(head, operands, moves, inputs))
    results = primitive.apply(
        head,
        operands,
        program=program,
        writes=head.writes + tuple(_before_scaling(write) for _, write in terms),
    )
    dtype = results[0].dtype
    parts = []
    for (i, write), gradient in zip(terms, results[count:], strict=True):
        part = (gradient.astype(dtype) * dots[i].astype(dtype)).sum()
        is_shared_out = head.varying_axes(write.dims).intersection(head.across)
        parts.append(lax.psum(part, head.across) if is_shared_out else part)
    zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in results[:count]]
    return results[:count], [functools.reduce(jnp.add, parts) if parts else zeros[0], *zeros[1:]]


def apply(head: Head, operands: Sequence[Array]) -> list[Array]:
    """Sums the first result over the tokens. The others have no gradient."""
    first, *others = head.writes
    head = dataclasses.replace(head, writes=(dataclasses.replace(first, dims=""), *others))

    @jax.custom_jvp
    def total(*arrays: Array) -> list[Array]:
        return primitive.apply(head, arrays)

    total.defjvp(lambda arrays, dots: _total_jvp(head, arrays, dots), symbolic_zeros=True)
    return total(*operands)
