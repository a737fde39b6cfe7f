"""The parameters of one `row_map`, and the types that follow from them."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_reduce._src import compat
from pallas_reduce._src.plan.problem import with_ones
from pallas_reduce._src.program.fold import is_row
from pallas_reduce._src.program.program import Program


@dataclasses.dataclass(frozen=True)
class Call:
    """A row program mapped over an N-d space.

    Operands have the space's rank, with size 1 where they broadcast.

    Attributes:
      axes: the dimensions that make up a row.
      space: the shape, explicit sharding and varying mesh axes. It cannot be read off the
        operands: a zero tangent or dead code may remove the only one of full size.
      summed: for each result, the dimensions that it is summed over: broadcasting, transposed.
      backend: the back end in force when the call was traced, which its derivatives inherit.
      across: the axes of an enclosing `shard_map` along which the row continues.
    """

    program: Program
    axes: tuple[int, ...]
    space: compat.Aval
    summed: tuple[tuple[int, ...], ...]
    backend: str
    across: tuple[Hashable, ...] = ()

    @property
    def params(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def result_types(self) -> list[compat.Aval]:
        types = []
        for aval, dims in zip(self.program.closed.out_avals, self.summed, strict=True):
            shape = with_ones(self.space.shape, dims if is_row(aval) else (*dims, *self.axes))
            result = narrowed(self.space, shape).update(dtype=aval.dtype)
            if self.across and not is_row(aval):
                names = compat.varying_axes(result).difference(self.across)
                result = compat.with_varying_axes(result, names)
            types.append(result)
        return types


def narrowed(space: compat.Aval, shape: Sequence[compat.Size]) -> compat.Aval:
    """The type of an array that spans `space`, except where `shape` is 1."""
    entries = zip(space.sharding.spec, shape, space.shape, strict=True)
    spec = jax.P(*(names if size == full else None for names, size, full in entries))
    return space.update(shape=tuple(shape), sharding=space.sharding.update(spec=spec))


def common_space(name: str, operands: Sequence[Array]) -> compat.Aval:
    """The space of operands that have one rank."""
    types = [jax.typeof(x) for x in operands]
    spec = []
    for d, entries in enumerate(
        zip(*(compat.mesh_axes_of(t.sharding.spec) for t in types), strict=True)
    ):
        names = list(dict.fromkeys(entry for entry in entries if entry))
        if len(names) > 1:
            raise ValueError(
                f"{name}: the operands are sharded over different mesh axes along axis {d}:"
                f" {names}. Bring them to one sharding with jax.reshard."
            )
        spec.append(names[0] if names else None)
    sharding = max((t.sharding for t in types), key=lambda s: s.mesh.size)
    space = jax.core.ShapedArray(
        jnp.broadcast_shapes(*(t.shape for t in types)),
        jnp.dtype("float32"),
        sharding=sharding.update(spec=jax.P(*spec)),
    )
    return compat.with_varying_axes(space, frozenset().union(*map(compat.varying_axes, types)))


def conform(x: Array, space: compat.Aval, varying: frozenset[Hashable]) -> Array:
    """Gives an operand the space's sharding. Transposed, this sums a weight's gradient."""
    if missing := varying - compat.varying_axes(jax.typeof(x)):
        x = lax.pcast(x, tuple(sorted(missing, key=str)), to="varying")
    spec = jax.typeof(x).sharding.spec
    if any(space.sharding.spec) or spec.reduced or spec.unreduced:
        x = jax.reshard(x, narrowed(space, x.shape).sharding)
    return x
