"""The XLA back end: the graph as plain JAX on whole arrays. It serves every call."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_reduce._src import compat, dtypes
from pallas_reduce._src.plan.problem import Problem, squashed
from pallas_reduce._src.program import monoids, nodes, powers, strictness
from pallas_reduce._src.program.graph import Graph, with_elementary_folds
from pallas_reduce._src.program.nodes import Node

_RENAMED: dict[str, Callable[..., Array]] = {
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "select": jnp.where,
    "round_even": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
}
REDUCERS: dict[Any, Callable[..., Array]] = {
    "add": lax.reduce_sum,
    "mul": lax.reduce_prod,
    "max": lax.reduce_max,
    "min": lax.reduce_min,
    "and": lax.reduce_and,
    "or": lax.reduce_or,
}


def elementwise(op: str, *args: Array) -> Array:
    return (_RENAMED.get(op) or getattr(lax, op))(*args)


def float_extreme(x: Array, combine: Any, axes: Sequence[int]) -> Array:
    """Reduces the bits as integers: on long rows, XLA's CPU maximum loses signed zeros and NaN."""
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    top = integer.type(np.iinfo(integer).max)

    def flip(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ top, bits)

    nan = top if combine == "max" else ~top
    keys = jnp.where(x != x, nan, flip(lax.bitcast_convert_type(x, integer)))
    return lax.bitcast_convert_type(flip(REDUCERS[combine](keys, axes)), x.dtype)


def _rounded(x: Array, dtype: np.dtype) -> Array:
    """float32 values rounded to `dtype`. XLA would drop a plain conversion there and back."""
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, info.nexp, info.nmant)
    if dtype == dtypes.BFLOAT16:
        return rounded
    unit = np.float32(info.smallest_subnormal)
    return jnp.where(jnp.abs(x) < np.float32(info.tiny), jnp.round(x / unit) * unit, rounded)


def settled(x: Array) -> Array:
    """The same values, which no compiler can merge with the operations that read them.

    XLA and Triton have no way to say so, and drop their barriers before they fuse a product into
    a sum. Neither looks through a select.
    """
    if x.dtype in (dtypes.BFLOAT16, dtypes.FLOAT16):
        return _rounded(x.astype(dtypes.FLOAT32), x.dtype).astype(x.dtype)
    return jnp.where(x != x, jnp.full_like(x, np.nan), x)


def _with_exact_exp2(x: Node, args: list[Node]) -> Node:
    """XLA's own is `exp(x * log(2))` in some versions."""
    is_real_exp2 = x.op == "exp2" and dtypes.is_float(x.dtype)
    return powers.exp2(*args) if is_real_exp2 else nodes.rebuild(x, args)


def _multiplies_float32_inputs(x: Node) -> bool:
    is_product = x.op == "mul" and x.dtype == dtypes.FLOAT32
    return is_product and len({arg for arg in x.args if arg.op == "input" and arg.is_row}) == 2


def is_float32_dot(graph: Graph) -> bool:
    """Whether the graph's one sweep adds up products of two float32 operands."""
    folds = [x for stage in graph.stages for x in stage]
    if len(graph.passes) != 1 or len(folds) != 1 or folds[0].param is not monoids.SUM:
        return False
    return _multiplies_float32_inputs(folds[0].args[0])


class _Replay:
    """Values keep size 1 along each dimension that they do not depend on."""

    def __init__(self, problem: Problem, operands: Sequence[Array], exposed: set[Node]) -> None:
        self.problem = problem
        self.exposed = exposed
        self.env: dict[Node, Array] = dict(zip(problem.graph.inputs, operands, strict=True))

    def spanning(self, x: Array, dims: Sequence[int]) -> Array:
        full = self.problem.shape
        return jnp.broadcast_to(
            x, [full[d] if d in dims else size for d, size in enumerate(x.shape)]
        )

    def total(self, x: Node, dims: Sequence[int]) -> Array:
        value = self.env[x]
        if x.op == "mul" and dtypes.is_float(x.dtype):
            a, b = (self.env[arg] for arg in x.args)
            spans = all(value.shape[d] == self.problem.shape[d] for d in dims)
            # A product larger than both factors must never be written out.
            is_larger = value.shape not in (a.shape, b.shape)
            is_gemv = a.shape != b.shape and is_float32_dot(self.problem.graph)
            if spans and (is_larger or is_gemv):
                return self.matrix_product(x.args, dims, value.shape)
        value = self.spanning(value.astype(dtypes.widen_float(value.dtype)), dims)
        return lax.expand_dims(lax.reduce_sum(value, dims), dims)

    def matrix_product(self, factors: Sequence[Node], dims: Sequence[int], shape: Any) -> Array:
        wide = dtypes.widen_float(factors[0].dtype)
        sources = [x.args[0] if x.op == "convert" else x for x in factors]
        if all(x.dtype == sources[0].dtype for x in sources) and sources[0].dtype.name in (
            "bfloat16",
            "float16",
        ):
            factors = sources  # Their products are exact in float32, and tensor cores take them.
        arguments: list[Any] = []
        for x in map(self.env.__getitem__, factors):
            labels = [d for d, size in enumerate(x.shape) if size != 1]
            arguments += [x.reshape([x.shape[d] for d in labels]), labels]
        kept = [d for d, size in enumerate(shape) if size != 1 and d not in dims]
        product = jnp.einsum(*arguments, kept, precision="highest", preferred_element_type=wide)
        return product.reshape(squashed(shape, dims))

    def pick(self, terms: Node) -> Array | None:
        """The sum of `where(arange(n) == i, row, 0)` as a gather, which saves a sweep."""
        if terms.op != "select" or terms.args[0].op != "eq" or len(self.problem.axes) != 1:
            return None
        (test, row, other), (axis,) = terms.args, self.problem.axes
        iota, position = sorted(test.args, key=lambda x: x.op != "iota")
        is_zero = other.op == "constant" and other.param == 0
        if iota.op != "iota" or position.is_row or not is_zero or self.problem.length == 0:
            return None
        at, scalars = self.env[position], {x for x in self.env if not x.is_row}
        inside = (at >= 0) & (at < compat.dimension_as_value(self.problem.length))
        there = copy.copy(self)
        there.env = {x: self.env[x] for x in scalars} | {iota: at}
        for x in nodes.walk([row], there.env):
            if x.op == "input" and x.is_row:
                there.env[x] = jnp.take_along_axis(self.env[x], at, axis, mode="clip")
            elif x not in there.env:
                there.env[x] = there.compute(x)
        return jnp.where(inside, there.env[row], self.env[other])

    def fold(self, x: Node) -> Array:
        axes, monoid = self.problem.axes, x.param
        if monoid is monoids.SUM:
            picked = self.pick(x.args[0])
            return self.total(x.args[0], axes) if picked is None else picked
        row = self.spanning(self.env[x.args[0]], axes)
        if monoid in (monoids.MAX, monoids.MIN) and dtypes.is_float(x.dtype):
            extreme = float_extreme(row, monoid.combine, axes)
            if self.problem.length == 0:
                extreme = jnp.full_like(extreme, monoid.identity(x.dtype)[0])
            return lax.expand_dims(extreme, axes)
        return lax.expand_dims(REDUCERS[monoid.combine](row, axes), axes)

    def compute(self, x: Node) -> Array:
        value = self.operate(x)
        return settled(value) if x in self.exposed else value

    def operate(self, x: Node) -> Array:
        shape, args = self.problem.shape, [self.env[arg] for arg in x.args]
        match x.op:
            case "constant":
                return lax.full((1,) * len(shape), x.param, x.dtype)
            case "dimension":
                return compat.dimension_as_value(x.param).astype(x.dtype).reshape((1,) * len(shape))
            case "iota":
                row = squashed(shape, self.problem.kept)
                return lax.iota(x.dtype, math.prod(row)).reshape(row)
            case "fold":
                return self.fold(x)
            case "field":
                return args[0]
            case "min" if x.args[0].op == "max" and dtypes.is_float(x.dtype):
                # XLA would make this a clamp, which its CPU compiler cannot fuse into a softmax.
                return -lax.max(-args[0], -args[1])
            case "bitcast":
                return lax.bitcast_convert_type(args[0], x.dtype)
            case "convert":
                (source,) = x.args
                is_half = source.dtype in (dtypes.BFLOAT16, dtypes.FLOAT16)
                if is_half and source.op == "convert" and source.args[0].dtype == dtypes.FLOAT32:
                    args = [_rounded(self.env[source.args[0]], source.dtype)]
                return lax.convert_element_type(args[0], x.dtype)
        return elementwise(x.op, *args)


def run(problem: Problem, operands: Sequence[Array]) -> list[Array]:
    graph = with_elementary_folds(problem.graph, problem.length).rewritten(_with_exact_exp2)
    replay = _Replay(problem, operands, strictness.exposed(graph))
    results = []
    for x in graph.nodes:
        if x not in replay.env:
            replay.env[x] = replay.compute(x)
    for output, dims, shape in zip(graph.outputs, problem.summed, problem.results, strict=True):
        value = replay.total(output.value, dims) if dims else replay.env[output.value]
        results.append(jnp.broadcast_to(lax.convert_element_type(value, output.dtype), shape))
    return results
