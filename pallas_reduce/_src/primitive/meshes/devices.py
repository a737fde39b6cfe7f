"""Code that runs on each device by itself: the way into it, and small helpers for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from pallas_reduce._src import compat
from pallas_reduce._src.primitive.call import Names


def device_count(names: Names) -> int:
    return math.prod(map(lax.axis_size, names))


def own_share(x: Array, names: Names, axis: int) -> Array:
    """This device's part of `x`, if `axis` is sharded over the mesh axes `names`."""
    if not names:
        return x
    size = x.shape[axis] // device_count(names)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(names) * size, size, axis)


def on_each_device(
    fn: Callable[..., Any],
    mesh: jax.sharding.AbstractMesh,
    operands: Sequence[compat.Aval],
    results: Sequence[compat.Aval],
) -> Callable[..., Sequence[Array]]:
    """Maps `fn` over the shards along the Explicit mesh axes, which are Manual inside it."""
    return jax.shard_map(
        fn,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(aval.sharding.spec for aval in operands),
        out_specs=[aval.sharding.spec for aval in results],
        check_vma=False,
    )


def trace_on(
    mesh: jax.sharding.AbstractMesh, fn: Callable[..., Any], operands: Sequence[compat.Aval]
) -> compat.Jaxpr:
    """Traces `fn` as a lowering rule would, for a call that was made under `mesh`."""
    avals = [compat.with_varying_axes(aval, frozenset()) for aval in operands]
    manual = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    with jax.sharding.use_abstract_mesh(mesh), compat.unchecked_types():
        return jax.make_jaxpr(fn, axis_env=manual)(*avals)
