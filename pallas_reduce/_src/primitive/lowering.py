"""Lowering `row_map`: find the target, partition, then hand each share to a back end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir

from pallas_reduce._src import compat
from pallas_reduce._src.backends import execute
from pallas_reduce._src.backends.catalog import FALLBACK
from pallas_reduce._src.plan import hardware
from pallas_reduce._src.plan.target import Target
from pallas_reduce._src.primitive import auto, cards, shards
from pallas_reduce._src.primitive.call import Call, narrowed
from pallas_reduce._src.primitive.shards import Runner
from pallas_reduce._src.primitive.surroundings import surroundings_of


def is_partitioned(call: Call, devices: int) -> bool:
    """Whether XLA will split the call, because the mesh or the arguments leave that to it."""
    mesh = call.space.sharding.mesh
    if mesh.empty:
        return devices > 1
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes) and not auto.applies(call)


def target_on(
    platform: str, mesh: jax.sharding.AbstractMesh, ctx: compat.LoweringContext | None = None
) -> Target:
    kind = compat.mesh_device_kind(mesh)
    if platform == "cuda":
        card = cards.find_card(kind, compat.local_gpus(ctx))
        return Target(platform, card.gpu.name, card.gpu, doubt=card.doubt, obstacle=card.obstacle)
    if platform == "cpu":
        return Target(platform, hardware.processor())
    if kind is None and compat.default_platform() == platform:
        kind = compat.default_device().device_kind
    doubt = None if kind else "neither the default device nor a mesh names it"
    return Target(platform, kind or platform, doubt=doubt)


def find_target(platform: str | None, ctx: compat.LoweringContext, call: Call) -> Target:
    target = target_on(platform or "this platform", call.space.sharding.mesh, ctx)
    if compat.is_export(ctx):
        doubt = "an exported program may run on any" if platform != "cpu" else None
        target = dataclasses.replace(target, is_export=True, doubt=doubt, obstacle=None)
    target = dataclasses.replace(
        target, is_partitioned=is_partitioned(call, compat.device_count(ctx))
    )
    if platform is None or call.backend == FALLBACK.name:
        return target
    graph = call.program.graph
    around = surroundings_of(ctx, call)
    unaligned = {y for j, y in enumerate(graph.outputs) if j not in around.aligned_results}
    aligned = {graph.inputs[i] for i in around.aligned_operands} | (set(graph.outputs) - unaligned)
    return dataclasses.replace(
        target,
        donated=frozenset(graph.inputs[i] for i in around.overwritten),
        # XLA has yet to choose the shares of an Auto mesh, and so the offsets of their slices.
        aligned=frozenset() if auto.applies(call) else frozenset(aligned),
    )


def partition(call: Call, run: Runner, *operands: Array) -> Sequence[Array]:
    """Runs a call with `run` on each device's share of it."""
    space = call.space
    mesh = space.sharding.mesh
    if not mesh.explicit_axes:
        return shards.run_shard(call, (), run, *operands)
    return jax.shard_map(
        functools.partial(shards.run_shard, call, space.sharding.spec, run),
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(narrowed(space, x.shape).sharding.spec for x in operands),
        out_specs=[t.sharding.spec for t in call.result_types],
        check_vma=False,
    )(*operands)


def lower(platform: str | None, ctx: compat.LoweringContext, *operands: Any, **params: Any) -> Any:
    call = Call(**params)
    target = find_target(platform, ctx, call)
    run = functools.partial(execute.run, requested=call.backend, target=target)

    def traced(*arrays: Array) -> Sequence[Array]:
        with jax.named_scope(call.program.name), compat.unchecked_types():
            return (auto.partition if auto.applies(call) else partition)(call, run, *arrays)

    rule = mlir.lower_fun(traced, multiple_results=True)
    notice = compat.without_triton_notice() if platform != "cpu" else contextlib.nullcontext()
    with notice, call.program.precision():
        return rule(compat.without_varying_axes(ctx), *operands)
