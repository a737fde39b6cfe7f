"""A matrix product with quantized weights, a slab at a time, so that they are never all widened."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from pallas_reduce._src.plan import dots
from pallas_reduce._src.plan.problem import Access, Problem, Shape, cdiv

_FEWEST_SLABS = 8
# In weights. A smaller matrix is widened whole.
_SMALLEST_SLAB = 2**19
_LARGEST_SLAB = 2**23
# A slab takes some rows from each of up to this many blocks. If devices share the rows out, each
# of them then has its part of every slab.
_BLOCKS = 8


def dimension_to_cut(problem: Problem) -> int | None:
    """None if the problem should run whole."""
    is_known = all(isinstance(size, int) for size in problem.shape)
    if not (
        is_known and problem.size and dots.is_quantized(problem) and dots.reuses_operands(problem)
    ):
        return None
    is_large = dots.matrix_of(problem).size >= 2 * _SMALLEST_SLAB
    if not is_large or any(problem.summed):
        return None
    return max(dots.matrix_dims(problem), key=problem.shape.__getitem__, default=None)


def run(
    problem: Problem,
    d: int,
    operands: Sequence[Array],
    run_whole: Callable[[Problem, Sequence[Array]], list[Array]],
) -> list[Array]:
    """The last slab overlaps its neighbour, so that all have one shape."""
    weights = dots.matrix_of(problem).size
    wanted = min(max(_FEWEST_SLABS, cdiv(weights, _LARGEST_SLAB)), weights // _SMALLEST_SLAB)
    blocks = math.gcd(problem.shape[d], _BLOCKS)
    if problem.shape[d] // blocks < wanted:
        blocks = 1
    block = problem.shape[d] // blocks
    step = cdiv(block, wanted)

    def with_sizes(shape: Shape, *sizes: int) -> Shape:
        return (*shape[:d], *sizes, *shape[d + 1 :])

    def narrowed(x: Access) -> Access:
        return (
            dataclasses.replace(x, shape=with_sizes(x.shape, blocks * step))
            if x.shape[d] > 1
            else x
        )

    slab = dataclasses.replace(
        problem,
        shape=with_sizes(problem.shape, blocks * step),
        operands=tuple(map(narrowed, problem.operands)),
        results=tuple(map(narrowed, problem.results)),
    )

    def cut(x: Array, start: Array) -> Array:
        axis = d + x.ndim - len(problem.shape)  # A table has its entries in front.
        if x.shape[axis] == 1:
            return x
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        whole = x.reshape(*before, blocks, block, *after)
        piece = lax.dynamic_slice_in_dim(whole, start, step, axis + 1)
        return piece.reshape(*before, blocks * step, *after)

    def one_slab(i: Array, results: list[Array]) -> list[Array]:
        start = jnp.minimum(i * step, block - step)
        found = run_whole(slab, [cut(x, start) for x in operands])
        pieces = (y.reshape(with_sizes(y.shape, blocks, step)) for y in found)
        pairs = zip(results, pieces, strict=True)
        return [lax.dynamic_update_slice_in_dim(y, piece, start, d + 1) for y, piece in pairs]

    zeros = [jnp.zeros(with_sizes(y.shape, blocks, block), y.dtype) for y in problem.results]
    results = lax.fori_loop(0, cdiv(block, step), one_slab, zeros)
    return [y.reshape(access.shape) for y, access in zip(results, problem.results, strict=True)]
