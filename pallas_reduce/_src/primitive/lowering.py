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
from pallas_reduce._src.backends import choice
from pallas_reduce._src.backends.choice import Target
from pallas_reduce._src.backends.pieces import Runner
from pallas_reduce._src.plan import hardware
from pallas_reduce._src.plan.hardware import Gpu
from pallas_reduce._src.primitive import auto, shards
from pallas_reduce._src.primitive.call import Call, narrowed


def find_gpu(mesh: Any) -> Gpu:
    """The GPU that Mosaic compiles for: the default device, and Hopper if that is no GPU."""
    device, kind = compat.default_device(), compat.mesh_device_kind(mesh)
    capability = getattr(device, "compute_capability", "")
    if capability[:1].isdigit():
        major, minor = map(int, capability.split("."))
        return hardware.identify(device.device_kind, (major, minor), device.core_count)
    return hardware.by_kind(kind or "") or hardware.GPUS["h100"]


def is_partitioned(call: Call, devices: int) -> bool:
    """Whether XLA will split the call, because the mesh or the arguments leave that to it."""
    mesh = call.space.sharding.mesh
    if mesh.empty:
        return devices > 1
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes) and not auto.applies(call)


def target_on(platform: str, mesh: Any) -> Target:
    if platform == "cuda":
        gpu = find_gpu(mesh)
        return Target(platform, gpu.name, gpu)
    if platform == "cpu":
        return Target(platform, hardware.processor())
    here = compat.default_device().device_kind if compat.default_platform() == platform else None
    return Target(platform, compat.mesh_device_kind(mesh) or here or platform)


def find_target(platform: str | None, ctx: Any, call: Call) -> Target:
    operands = zip(call.program.flattened[0].inputs, ctx.avals_in, strict=False)
    return dataclasses.replace(
        target_on(platform or "this platform", call.space.sharding.mesh),
        is_partitioned=is_partitioned(call, compat.device_count(ctx)),
        is_export=compat.is_export(ctx),
        donated=frozenset(x for x, aval in operands if compat.is_like_donated(ctx, aval)),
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


def lower(platform: str | None, ctx: Any, *operands: Any, **params: Any) -> Any:
    call = Call(**params)
    target = find_target(platform, ctx, call)
    run = functools.partial(choice.run, requested=call.backend, target=target)

    def traced(*arrays: Array) -> Sequence[Array]:
        with jax.named_scope(call.program.name), compat.unchecked_types():
            return (auto.partition if auto.applies(call) else partition)(call, run, *arrays)

    rule = mlir.lower_fun(traced, multiple_results=True)
    with compat.without_triton_notice() if platform != "cpu" else contextlib.nullcontext():
        return rule(compat.without_varying_axes(ctx), *operands)
