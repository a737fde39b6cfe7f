"""The documented accuracy bounds, for any row program.

A result may miss its float64 value by a share of that value. Where terms cancel, it may also miss
by twice the share of those terms. This file finds both by running two more graphs on XLA.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_reduce._src import compat
from pallas_reduce._src.backends import execute
from pallas_reduce._src.ir import dtypes, monoids, nodes, selection, vocabulary
from pallas_reduce._src.ir.graph import Graph, Output
from pallas_reduce._src.ir.nodes import Node, apply, compare, convert
from pallas_reduce._src.passes import folds
from pallas_reduce._src.plan.problem import Access, Problem

# The bound for a result that is computed in a float of this many bytes.
_SHARES = {4: 1e-5, 8: 1e-13}


def _in_float64(x: Node, args: list[Node]) -> Node:
    """Explicit roundings to fewer than 32 bits are part of the program, and stay."""
    if x.op == "lookup":  # It must read its table as that is stored.
        new = x
    elif x.op == "bitcast":
        new = apply("bitcast", convert(args[0], x.args[0].dtype), dtype=x.dtype)
    elif x.args and x.dtype == dtypes.FLOAT32:
        return convert(args[0], dtypes.FLOAT64) if x.op == "convert" else _retyped(x, args)
    else:
        new = nodes.rebuild(x, args)
    return convert(new, dtypes.FLOAT64) if x.dtype == dtypes.FLOAT32 else new


def _retyped(x: Node, args: Sequence[Node]) -> Node:
    return nodes.node(x.op, dtypes.FLOAT64, args, x.param)


class _Terms:
    """For each value in which terms may cancel, their size."""

    def __init__(self, graph: Graph, share: float) -> None:
        self.share = share
        self.found: dict[Node, Node] = {}
        for x in graph.nodes:
            if dtypes.is_float(x.dtype) and (terms := self._of(x)) is not None:
                self.found[x] = terms

    def size(self, x: Node) -> Node:
        return self.found.get(x) or abs(convert(x, dtypes.FLOAT64))

    def _of(self, x: Node) -> Node | None:
        if x.op in ("fold", "lookup") or vocabulary.operation_of(x).keeps_relative_error:
            return None
        if x.op == "field":
            return self._of_fold(x, x.args[0])
        floats = [arg for arg in x.args if dtypes.is_float(arg.dtype)]
        sizes = [self.size(arg) for arg in floats]
        inherits = any(arg in self.found for arg in floats)
        if x.dtype.itemsize < 4 and x.op not in ("neg", "select"):
            # A value near the middle between two narrow numbers may be rounded to either.
            largest = functools.reduce(_larger, sizes, self.size(x))
            return largest * (float(jnp.finfo(x.dtype).eps) / self.share)
        if x.op in ("mul", "div", "select", "abs", "neg", "convert", "max", "min") and not inherits:
            return None
        return self._of_arithmetic(x, floats, sizes)

    def _of_arithmetic(self, x: Node, floats: Sequence[Node], sizes: Sequence[Node]) -> Node:
        if x.op == "group":
            largest = nodes.node("group", dtypes.FLOAT64, sizes, x.param._replace(combine="max"))
            return _larger(self.size(x), largest * math.sqrt(x.param.size))
        if x.op == "mul":
            return sizes[0] * sizes[1]
        if x.op == "div":
            return sizes[0] / abs(x.args[1])
        if x.op == "select":
            return nodes.select(x.args[0], *sizes)
        if x.op in ("max", "min"):  # An exact limit, however large, adds no error.
            inherited = (self.found[arg] for arg in floats if arg in self.found)
            return functools.reduce(_larger, inherited, self.size(x))
        if x.op == "log":  # Near 1, a relative error becomes an absolute one.
            return _larger(self.size(x), 1)
        return functools.reduce(_larger, sizes, self.size(x))

    def _of_fold(self, x: Node, fold: Node) -> Node | None:
        size = self.size(fold.args[0])
        if fold.param is monoids.SUM:  # The running sum grows like the root of the squares.
            return _larger(self.size(x), apply("sqrt", monoids.fold(monoids.SUM, [size * size])[0]))
        if fold.param is monoids.PROD:
            ones = nodes.convert(compare("eq", size, size), dtypes.FLOAT64)
            return self.size(x) * monoids.fold(monoids.SUM, [ones])[0]
        return monoids.fold(monoids.MAX, [size])[0] if fold.args[0] in self.found else None


def _larger(a: Node, b: nodes.Operand) -> Node:
    return apply("max", a, b)


def _reference(problem: Problem, operands: Sequence[Array]) -> list[tuple[Array, Array]]:
    """For each result, its float64 value and how far a kernel may be from that."""
    graph = folds.spell_out(selection.without_searches(problem.graph))
    is_narrower = any(x.dtype == dtypes.FLOAT32 for x in graph.nodes)
    share = _SHARES[4 if is_narrower else 8]
    graph = graph.rewritten(_in_float64)
    terms = _Terms(graph, share)

    def run(value: Node, output: Output, shape: tuple[int, ...]) -> Array:
        only = dataclasses.replace(graph, outputs=(Output(value, value.dtype, output.is_row),))
        alone = dataclasses.replace(
            problem, graph=only, results=(Access.of_output(only.outputs[0], shape),)
        )
        return execute.run_without_kernels(alone, operands)[0]

    pairs = []
    shapes = [y.shape for y in problem.results]
    for y, shape, summed in zip(graph.outputs, shapes, problem.summed, strict=True):
        if not dtypes.is_float(y.dtype):
            pairs.append((run(y.value, y, shape).astype(y.dtype), jnp.zeros(())))
            continue
        value = run(convert(y.value, dtypes.FLOAT64), y, shape)
        size = terms.size(y.value)
        if summed:
            cancelling = jnp.maximum(jnp.sqrt(run(size * size, y, shape)), jnp.abs(value))
        else:
            cancelling = run(size, y, shape) if y.value in terms.found else jnp.zeros(())
        info = jnp.finfo(y.dtype)
        unit = max(_SHARES.get(y.dtype.itemsize, float(info.eps)), share)
        flushed = float(info.smallest_subnormal if y.dtype == dtypes.FLOAT16 else 2 * info.tiny)
        allowed = jnp.maximum(unit * jnp.abs(value), 2 * share * cancelling) + flushed
        wide = dtypes.FLOAT32 if is_narrower and y.dtype.itemsize < 8 else dtypes.FLOAT64
        pairs.append((value.astype(wide), allowed.astype(wide)))
    return pairs


def _is_near(got: Array, want: Array, allowed: Array) -> Array:
    rounded = want.astype(got.dtype)
    if not dtypes.is_float(got.dtype):
        return got == rounded
    is_close = jnp.isfinite(want) & (jnp.abs(got.astype(want.dtype) - want) <= allowed)
    return is_close | (got == rounded) | (jnp.isnan(got) & jnp.isnan(want))


@jax.jit
def _all_near(
    results: list[Array], reference: list[tuple[Array, Array]], plain: list[Array]
) -> Array:
    verdicts = []
    for got, (want, allowed), other in zip(results, reference, plain, strict=True):
        # Where float32 falls on the other side of a comparison than float64, so may a kernel.
        other = other.astype(want.dtype)
        has_flipped = ~_is_near(other, want, allowed)
        is_right = _is_near(got, want, allowed) | (has_flipped & _is_near(got, other, allowed))
        verdicts.append(is_right.all())
    return jnp.stack(verdicts).all()


def judge_for(
    problem: Problem, operands: Sequence[Array], plain: Sequence[Array]
) -> Callable[[Sequence[Array]], bool]:
    """A test of whether results keep the bounds. `plain` are XLA's own, in the program's dtypes."""
    with jax.enable_x64(True), compat.unchecked_types(), np.errstate(all="ignore"):
        reference = jax.jit(functools.partial(_reference, problem))(operands)

    def is_within_bounds(results: Sequence[Array]) -> bool:
        with jax.enable_x64(True), compat.unchecked_types():
            return bool(_all_near(list(results), reference, list(plain)))

    return is_within_bounds
