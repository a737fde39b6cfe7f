"""A matrix product with quantized weights, a slab at a time, so that they are never all widened."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from pallas_reduce._src.backends.windows import Cut, Window, in_blocks
from pallas_reduce._src.plan import dots
from pallas_reduce._src.plan.problem import Access, Problem, cdiv

Shaped = TypeVar("Shaped", Problem, Access)

_FEWEST_SLABS = 8
# In weights. A smaller matrix is widened whole.
_SMALLEST_SLAB = 2**19
_LARGEST_SLAB = 2**23
# A slab takes some rows from each of up to this many blocks. If devices share the rows out, each
# of them then has its part of every slab.
_BLOCKS = 8
# The label of the dimension that is cut.
_CUT = "m"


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


def _cut_of(problem: Problem, d: int) -> Cut:
    weights = dots.matrix_of(problem).size
    slabs = min(max(_FEWEST_SLABS, cdiv(weights, _LARGEST_SLAB)), weights // _SMALLEST_SLAB)
    blocks = math.gcd(problem.shape[d], _BLOCKS)
    if problem.shape[d] // blocks < slabs:
        blocks = 1
    block = problem.shape[d] // blocks
    return Cut(blocks, block, cdiv(block, slabs))


def run(
    problem: Problem,
    d: int,
    operands: Sequence[Array],
    run_whole: Callable[[Problem, Sequence[Array]], list[Array]],
) -> list[Array]:
    """Runs the problem with `run_whole`, on one slab after another along dimension `d`."""
    cut = _cut_of(problem, d)
    cuts = {_CUT: cut}
    dims = "".join(_CUT if i == d else "_" for i in range(len(problem.shape)))

    def narrowed(x: Shaped) -> Shaped:
        shape = (*x.shape[:d], cut.blocks * cut.step, *x.shape[d + 1 :])
        return dataclasses.replace(x, shape=shape) if x.shape[d] > 1 else x

    slab = dataclasses.replace(
        narrowed(problem),
        operands=tuple(map(narrowed, problem.operands)),
        results=tuple(map(narrowed, problem.results)),
    )

    def slab_of(x: Array, window: Window) -> Array:
        own = dims.rjust(x.ndim, "_")  # A table has its entries in front.
        if x.shape[own.index(_CUT)] == 1:
            return x
        return window.read(x.reshape(in_blocks(cuts, x.shape, own)), own)

    def one_slab(i: Array, results: list[Array]) -> list[Array]:
        window = Window(cuts, jnp.int32(i))
        found = run_whole(slab, [slab_of(x, window) for x in operands])
        return [window.write(y, dims, piece) for y, piece in zip(results, found, strict=True)]

    zeros = [jnp.zeros(in_blocks(cuts, y.shape, dims), y.dtype) for y in problem.results]
    results = lax.fori_loop(0, cut.count, one_slab, zeros)
    return [y.reshape(access.shape) for y, access in zip(results, problem.results, strict=True)]
