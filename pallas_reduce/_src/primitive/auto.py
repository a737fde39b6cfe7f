"""Kernels on Auto meshes, through `custom_partitioning`.

That rules out `jax.export` and, by default, the persistent compilation cache. So it is only used
where a kernel back end is chosen by name.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning

from pallas_reduce._src import compat
from pallas_reduce._src.backends import execute
from pallas_reduce._src.backends.catalog import FALLBACK
from pallas_reduce._src.primitive import shards
from pallas_reduce._src.primitive.call import Call
from pallas_reduce._src.primitive.shards import Runner


def applies(call: Call) -> bool:
    mesh = call.space.sharding.mesh
    return call.backend not in ("auto", FALLBACK.name) and mesh.size > 1 and mesh.are_all_axes_auto


def _common_spec(
    call: Call, mesh: jax.sharding.Mesh, operands: Sequence[compat.Aval]
) -> list[shards.Names]:
    """The largest operands decide. A mesh axis is used once, and only where it divides evenly."""
    shape = call.space.shape
    spec = [shards.Names()] * call.space.ndim
    for x in sorted(operands, key=lambda x: -math.prod(x.shape)):
        for d, names in enumerate(shards.mesh_axes(x.sharding.spec, len(shape))):
            is_free = not spec[d] and not any(name in taken for name in names for taken in spec)
            if is_free and x.shape[d] % math.prod(mesh.shape[name] for name in names) == 0:
                spec[d] = names
    return spec


def partition(call: Call, run: Runner, *operands: Array) -> Sequence[Array]:
    """Runs a call with `run` on each device's share of it, once XLA has chosen the shares."""
    shape = call.space.shape
    results = call.result_types

    def on_shards(mesh: jax.sharding.Mesh, given: Sequence[compat.Aval], _: object) -> Any:
        spec = _common_spec(call, mesh, given)

        def sharding(x: compat.Aval) -> jax.NamedSharding:
            entries = zip(spec, x.shape, shape, strict=True)
            return jax.NamedSharding(
                mesh, jax.P(*(n if size == full else () for n, size, full in entries))
            )

        def local(*arrays: Array) -> list[Array]:
            with compat.unchecked_types():
                return shards.run_shard(call, spec, run, *arrays)

        return mesh, local, [sharding(y) for y in results], tuple(map(sharding, given))

    def factors(arrays: Sequence[compat.Aval], label: str) -> str:
        return ", ".join(
            " ".join(
                f"d{d}" if size == shape[d] else f"{label}{i}_{d}" for d, size in enumerate(x.shape)
            )
            for i, x in enumerate(arrays)
        )

    # Errors are clearer from here than from inside XLA's partitioner.
    jax.eval_shape(functools.partial(shards.run_shard, call, (), run), *operands)
    whole = custom_partitioning(
        lambda *arrays: shards.run_shard(call, (), execute.run_without_kernels, *arrays)
    )
    rule = f"{factors(operands, 'x')} -> {factors(results, 'y')}"
    whole.def_partition(on_shards, sharding_rule=rule)
    return whole(*operands)
