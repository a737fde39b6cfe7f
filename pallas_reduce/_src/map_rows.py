"""Mapping a Python function of one row over arrays: it is traced, and the program is bound."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_reduce._src import compat, config, dtypes
from pallas_reduce._src.arguments import AxisName, Operand
from pallas_reduce._src.plan.problem import Shape
from pallas_reduce._src.primitive.bind import bind
from pallas_reduce._src.program import interning, jaxprs, tracing
from pallas_reduce._src.program.fold import is_row
from pallas_reduce._src.program.program import Program


@dataclasses.dataclass(frozen=True)
class Rows:
    """`axes` of `shape` make up a row, which continues on other devices along `across`."""

    shape: Shape
    axes: tuple[int, ...]
    across: tuple[Hashable, ...]

    @classmethod
    def of(
        cls, name: str, operands: Sequence[Operand], axes: tuple[int, ...], axis_name: AxisName
    ) -> Rows:
        return cls(_broadcast_shape(name, operands), axes, _mesh_axes(name, axis_name, axes))

    @property
    def local_length(self) -> compat.Size:
        return math.prod(self.shape[d] for d in self.axes)

    @property
    def length(self) -> compat.Size:
        return self.local_length * math.prod(map(lax.axis_size, self.across))

    def _is_spanned_by(self, x: Array) -> bool:
        missing = len(self.shape) - x.ndim
        sizes = [x.shape[d - missing] for d in self.axes if d >= missing]
        if self.local_length != 1:
            return any(size != 1 for size in sizes)
        # With one value on each device, the shape cannot tell a row from a scalar.
        if self.across:
            return bool(compat.varying_axes(jax.typeof(x)).intersection(self.across))
        return bool(sizes)

    def as_seen(self, x: Array) -> jax.ShapeDtypeStruct:
        """An operand as the function sees it: a row or a scalar."""
        shape = (self.length,) if self._is_spanned_by(x) else ()
        return jax.ShapeDtypeStruct(shape, x.dtype, weak_type=jax.typeof(x).weak_type)

    def as_operand(self, captured: Array) -> Array:
        """A row or a scalar that the function closes over."""
        if is_row(captured) and self.across:
            start = lax.axis_index(self.across) * self.local_length
            captured = lax.dynamic_slice_in_dim(captured, start, self.local_length)
        if captured.size == 1:
            return captured.reshape(())
        return captured.reshape([n if d in self.axes else 1 for d, n in enumerate(self.shape)])


def _broadcast_shape(name: str, operands: Sequence[Operand]) -> Shape:
    try:
        return jnp.broadcast_shapes(*(x.shape for x in operands))
    except (ValueError, TypeError):
        shapes = ", ".join(str(x.shape) for x in operands)
        raise ValueError(
            f"{name}: operands of shapes {shapes} do not broadcast together."
            " A per-row value needs size 1 along the reduced axes."
        ) from None


def _mesh_axes(name: str, axis_name: AxisName, axes: Sequence[int]) -> tuple[Hashable, ...]:
    if axis_name is None or axis_name == ():
        return ()
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not (axes and set(names) <= set(manual)):
        raise ValueError(
            f"{name}: axis_name {axis_name!r} must name axes of an enclosing shard_map, which here"
            f" are {manual}, and the call must reduce over an axis."
        )
    # Without those types, nothing tells a per-row cotangent from one device's share of it.
    if not compat.varying_axes(jax.typeof(lax.axis_index(names))):
        raise ValueError(f"{name}: axis_name needs a shard_map with check_vma=True, the default.")
    return names


@dataclasses.dataclass(frozen=True)
class Traced:
    """`captured` are the arrays that a function closes over, and `results` its results' tree.

    They are the program's last operands, so they may be traced and have gradients.
    """

    program: Program
    captured: list[Array]
    results: jax.tree_util.PyTreeDef


def trace_row(
    name: str, fn: Callable[..., Any], seen: Sequence[jax.ShapeDtypeStruct], length: compat.Size
) -> Traced:
    trees = []

    def flat(*rows: Array) -> list[Array]:
        results, tree = jax.tree.flatten(fn(*rows))
        trees.append(tree)
        return [jnp.asarray(y) for y in results]

    nested = tracing.trace_within_limit(flat, seen, name)
    closed = tracing.inline(nested, name, length, with_rules=True)
    jaxpr = closed.jaxpr
    for v in jaxpr.constvars:
        if v.aval.shape not in ((), (1,), (length,)):
            raise ValueError(
                f"{name}: the function closes over an array of shape {v.aval.shape}, which is"
                f" neither a row of {length} values nor a scalar. Pass it as an operand."
            )
    captured = [jnp.asarray(x) for x in closed.consts]
    if captured:
        closed = tracing.extract(closed, [*jaxpr.invars, *jaxpr.constvars], jaxpr.outvars)
    return Traced(interning.interned(Program(name, closed, length)), captured, trees[0])


def map_rows(
    name: str,
    fn: Callable[..., Any],
    operands: Sequence[Array | None],
    axes: tuple[int, ...],
    *,
    axis_name: AxisName = None,
    drop_axes: bool = False,
) -> Any:
    """Maps `fn` over rows, as one call. `fn` gets operands as they are, and None for None.

    Results have the operands' rank, except that `drop_axes` drops `axes` from 0-d results of `fn`.
    """
    is_present = [x is not None for x in operands]
    arrays = [x for x in operands if x is not None]
    rows = Rows.of(name, arrays, axes, axis_name)

    def with_gaps(*given: Array) -> Any:
        return fn(*jaxprs.interleave(is_present, given, [None] * len(operands)))

    traced = trace_row(name, with_gaps, [rows.as_seen(x) for x in arrays], rows.length)
    arrays += map(rows.as_operand, traced.captured)
    backend = config.current_backend()
    results = bind(traced.program, arrays, axes, backend=backend, across=rows.across)
    if drop_axes:
        pairs = zip(results, traced.program.closed.out_avals, strict=True)
        results = [y if seen.shape else lax.squeeze(y, axes) for y, seen in pairs]
    return traced.results.unflatten(results)


def widen(x: Array) -> Array:
    """16-bit floats as float32, and everything else as it is."""
    wide = dtypes.widen_float(x.dtype)
    return x if wide == x.dtype else x.astype(wide)
