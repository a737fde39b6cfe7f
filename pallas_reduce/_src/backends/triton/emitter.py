"""The Pallas-Triton kernel. Arrays are flat, and every access has its own mask."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from pallas_reduce._src.backends.triton import tiles
from pallas_reduce._src.backends.triton.planner import TritonKernel
from pallas_reduce._src.ir import dtypes, monoids, nodes
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.plan.problem import Shape, cdiv, strides, with_ones

Ref = Any  # Pallas has no public type for its references.
_IN_ROW = nodes.placeholder("in row", dtypes.BOOL, is_row=True)
_LONE = -1  # The coordinate that counts rows in a problem that has only one.


def _digits(flat: Array, dims: Sequence[int], shape: Shape) -> dict[int, Array]:
    digits = {}
    for d in reversed(dims):
        size = jnp.int32(shape[d])
        digits[d] = flat if d == dims[0] else lax.rem(flat, size)
        flat = lax.div(flat, size)
    return digits


class _Program:
    def __init__(self, kernel: TritonKernel, refs: Sequence[Ref]) -> None:
        self.kernel = kernel
        self.problem = kernel.problem
        self.graph = kernel.problem.graph
        operands = zip(self.problem.operands, refs, strict=False)
        self.operands = {x.node: (ref, x.shape) for x, ref in operands}
        self.results = list(zip(refs[len(self.operands) :], kernel.buffers, strict=True))
        self.shape = kernel.rows, kernel.width
        number = pl.program_id(0)
        self.piece = lax.rem(number, jnp.int32(kernel.pieces))
        self.group = lax.div(number, jnp.int32(kernel.pieces))

    def _offsets(self, shape: Shape, at: dict[int, Array]) -> Array:
        terms = (at[d] * stride for d, stride in enumerate(strides(shape)) if stride and d in at)
        # A lone row gets the same arithmetic as any other. Triton picks its layout, and so the
        # order of a reduction, from what it can prove about the addresses.
        start = at[_LONE] * math.prod(shape) if _LONE in at else jnp.zeros((1, 1), "int32")
        return functools.reduce(jnp.add, terms, start)

    def _load(self, x: Node, at: dict[int, Array], rows: Array, columns: Array | None) -> Array:
        ref, shape = self.operands[x]
        # A weight does not depend on the row, so it is loaded for one.
        varies = (
            _LONE in at
            or self.kernel.rows == 1
            or any(shape[d] > 1 for d in self.problem.batch_axes)
        )
        mask = rows if varies else jnp.ones((1, 1), bool)
        offsets, mask = jnp.broadcast_arrays(
            self._offsets(shape, at), mask if columns is None else mask & columns
        )
        return plt.load(ref.at[offsets], mask=mask, other=jnp.zeros(mask.shape, ref.dtype)).astype(
            x.dtype
        )

    def _store(self, i: int, offsets: Array, value: Array, mask: Array) -> None:
        ref = self.results[i][0]
        offsets, value, mask = jnp.broadcast_arrays(offsets, value.astype(ref.dtype), mask)
        plt.store(ref.at[offsets], value, mask=mask)

    def _positions(self, number: Array | int) -> Array:
        start = self.piece * self.kernel.piece + number * self.kernel.width
        return start + lax.broadcasted_iota("int32", (1, self.kernel.width), 1)

    def _tile(
        self,
        number: Array | int,
        roots: Sequence[Node],
        env: tiles.Environment,
        at: dict[int, Array],
        rows: Array,
    ) -> tiles.Environment:
        """A row of one tile stays in `env` from sweep to sweep."""
        env = env if self.kernel.tiles == 1 else dict(env)
        positions = self._positions(number)
        env[_IN_ROW] = positions < self.problem.length
        at = at | _digits(positions, self.problem.axes, self.problem.shape)
        for x in nodes.walk(roots, env):
            if x.op == "iota":
                env[x] = positions.astype(x.dtype)
            elif x not in env and x in self.operands:
                env[x] = self._load(x, at, rows, env[_IN_ROW])
        return env

    def _sweep(
        self, visit: Callable[[Array | int, list[Array]], list[Array]], start: list[Array]
    ) -> list[Array]:
        if self.kernel.tiles == 1:
            return visit(0, start)
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.kernel.tiles), visit, start)

    def _fold(
        self, stage: Sequence[Node], env: tiles.Environment, at: dict[int, Array], rows: Array
    ) -> None:
        roots = [x for fold in stage for x in fold.param.state_of(_IN_ROW, *fold.args)]
        fields = [x for fold in stage for x in monoids.fields(fold)]
        column = (self.kernel.rows, 1)

        def visit(number: Array | int, before: list[Array]) -> list[Array]:
            state = tiles.evaluate(roots, self._tile(number, roots, env, at, rows), self.shape)
            state = state if self.kernel.tiles == 1 else tiles.merge(stage, before, state)
            return [jnp.broadcast_to(x, column) for x in state]

        start = [tiles.constant(x, column) for x in monoids.identity_of(stage)]
        env.update(zip(fields, self._sweep(visit, start), strict=True))

    def _rows(self, at: dict[int, Array], rows: Array, sums: list[Array]) -> list[Array]:
        """Runs one tile of rows, and returns the accumulators."""
        problem = self.problem
        outputs = self.graph.outputs
        env = {x: self._load(x, at, rows, None) for x in self.operands if not x.is_row}
        for stage in self.graph.stages:
            self._fold(stage, env, at, rows)
        wide = [i for i, y in enumerate(outputs) if y.is_row]
        roots = [outputs[i].value for i in wide]

        def write(number: Array | int, sums: list[Array]) -> list[Array]:
            tile = self._tile(number, roots, env, at, rows)
            added = list[Array]()
            there = at | _digits(self._positions(number), problem.axes, problem.shape)
            for i, value in zip(wide, tiles.evaluate(roots, tile, self.shape), strict=True):
                if problem.looped and i in problem.summed_rows:
                    added.append(sums[len(added)] + jnp.where(rows, value, jnp.zeros_like(value)))
                else:
                    self._store(i, self._offsets(problem.shape, there), value, rows & tile[_IN_ROW])
            return added

        sums = self._sweep(write, sums) if wide else sums
        if self.kernel.per_piece:
            at = at | {problem.axes[-1]: self.piece}
        for i, y in enumerate(outputs):
            if not y.is_row:
                (value,) = tiles.evaluate([y.value], env, self.shape)
                mask = rows if self.kernel.per_piece else rows & (self.piece == 0)
                self._store(i, self._offsets(self.results[i][1].shape, at), value, mask)
        return sums

    def run(self) -> None:
        problem = self.problem
        kernel = self.kernel
        ramp = lax.broadcasted_iota("int32", (kernel.rows, 1), 0)
        if not problem.looped:
            flat = self.group * kernel.rows + ramp
            at = _digits(flat, problem.batch_axes, problem.shape) or {_LONE: flat}
            self._rows(at, flat < problem.count(problem.batch_axes), [])
            return
        parts = kernel.parts
        count = problem.count(problem.looped)
        part = lax.rem(self.group, jnp.int32(parts))
        others = lax.div(self.group, jnp.int32(parts))
        fixed = _digits(
            others, [d for d in problem.batch_axes if d not in problem.looped], problem.shape
        )

        def step(i: Array, sums: list[Array]) -> list[Array]:
            flat = (i * parts + part) * kernel.rows + ramp
            return self._rows(
                fixed | _digits(flat, problem.looped, problem.shape), flat < count, sums
            )

        zeros = [jnp.zeros(self.shape, self.results[i][1].dtype) for i in problem.summed_rows]
        sums = lax.fori_loop(jnp.int32(0), jnp.int32(cdiv(count, parts * kernel.rows)), step, zeros)
        positions = self._positions(0)
        sum_shape = with_ones(problem.shape, problem.looped)
        offsets = self._offsets(sum_shape, fixed | _digits(positions, problem.axes, problem.shape))
        for i, total in zip(problem.summed_rows, sums, strict=True):
            self._store(
                i,
                offsets + part * math.prod(sum_shape),
                total.sum(0)[None],
                positions < problem.length,
            )


def launch(kernel: TritonKernel, operands: Sequence[Array]) -> list[Array]:
    """Returns the kernel's result buffers."""
    buffers = pl.pallas_call(
        lambda *refs: _Program(kernel, refs).run(),
        out_shape=[jax.ShapeDtypeStruct((t.size,), t.dtype) for t in kernel.buffers],
        grid=(kernel.grid,),
        compiler_params=plt.CompilerParams(num_warps=kernel.warps, num_stages=1),
        name=re.sub(r"\W", "_", kernel.problem.graph.name, flags=re.ASCII),
    )(*(x.reshape(-1) for x in operands))
    return [y.reshape(t.shape) for y, t in zip(buffers, kernel.buffers, strict=True)]
