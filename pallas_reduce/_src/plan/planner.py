"""The GPU planner: a pure function from a problem and a GPU's limits to kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from pallas_reduce._src import dtypes
from pallas_reduce._src.plan import teams
from pallas_reduce._src.plan.hardware import KIB, Gpu
from pallas_reduce._src.plan.problem import Problem, cdiv, squashed
from pallas_reduce._src.plan.schedules import WARP, Finish, GpuPlan, Kernel, Schedule, Staging
from pallas_reduce._src.plan.thresholds import THRESHOLDS as T
from pallas_reduce._src.program import monoids, steps
from pallas_reduce._src.program.graph import Graph
from pallas_reduce._src.program.nodes import Node
from pallas_reduce._src.program.steps import Role

_EXACT_MONOIDS = (monoids.SUM, monoids.MAX, monoids.MIN, monoids.ALL, monoids.ANY)
# What a tuned plan may set, the likelier values first. `threads` are a row's in one block, and
# `block` fixes how many rows share one.
OPTIONS: dict[str, tuple[Any, ...]] = {
    "threads": (128, 256, 32, 512, 64, 16, 8, 4, 2, 1),
    "block": (256, 128, 512),
    "cluster": (2, 1, 4, 8),
    "vector": (4, 8, 2, 16, 1, 32),
    "unroll": (2, 4, 8, 1),
    "staging": tuple(tier.value for tier in Staging),
}


def _with_grid(kernel: Kernel, gpu: Gpu) -> Kernel:
    """Fills blocks with teams, and shares the looped dimensions among those that run at once."""
    problem, team = kernel.problem, kernel.threads * kernel.inner
    kernel = dataclasses.replace(kernel, outer=max(T.smallest_block // team, 1))
    if not problem.looped:
        return kernel
    blocks = gpu.multiprocessors
    if kernel.cluster > 2:
        blocks = int(blocks * T.cluster_occupancy)
    blocks = max(blocks // kernel.cluster // kernel.pieces, 1)
    # One large block per multiprocessor: the grid then runs in one wave whatever its registers.
    largest = teams.summing_block(problem, kernel.vector)
    while kernel.block_threads < largest and blocks * kernel.teams < kernel.bundles(problem.kept):
        kernel = dataclasses.replace(kernel, outer=2 * kernel.outer)
    looped, fixed = kernel.bundles(problem.looped), kernel.bundles(kernel.fixed)
    parts = min(max(blocks * kernel.teams // fixed, 1), looped)
    if kernel.parts_are_neighbours and (fixed == 1 or looped >= kernel.teams):
        whole = cdiv(parts, kernel.teams) if parts == looped else max(parts // kernel.teams, 1)
        parts = whole * kernel.teams
    # Further whole waves of blocks, where a thread's running sum would lose accuracy.
    return dataclasses.replace(kernel, parts=parts * cdiv(looped, parts * T.summed_steps))


def _registers_per_value(x: Node) -> float:
    """Compilers keep floats widened from one sweep to the next, but leave integers packed."""
    return (dtypes.widen_float(x.dtype) if dtypes.is_float(x.dtype) else x.dtype).itemsize / 4


def _fits(kernel: Kernel, gpu: Gpu) -> bool:
    """Pallas rounds the allocation up to a whole KiB."""
    return kernel.shared_bytes <= gpu.shared_bytes - KIB


def _with_staging(kernel: Kernel, gpu: Gpu) -> Kernel:
    problem = kernel.problem
    if not (problem.looped or problem.graph.reread):
        return kernel
    values = kernel.vectors * max(kernel.vector, 2)
    held = values * sum(map(_registers_per_value, kernel.streamed))
    if not problem.looped and values <= T.register_values and held <= T.row_registers:
        return dataclasses.replace(kernel, staging=Staging.REGISTERS)
    for prefetch in range(min(T.prefetch, kernel.steps - 1), -1, -1):
        shared = dataclasses.replace(kernel, staging=Staging.SHARED, prefetch=prefetch)
        if _fits(shared, gpu):
            return shared
    return kernel


def _kernel(problem: Problem, gpu: Gpu, piece: int = 0) -> Kernel | int:
    team = teams.team_for(problem, gpu, piece)
    return team if isinstance(team, int) else _with_staging(_with_grid(team, gpu), gpu)


def _is_exact(graph: Graph) -> bool:
    """Whether the order of the pieces cannot change the result, so that atomics may merge them."""
    return len(graph.passes) == 1 and all(
        fold.param in _EXACT_MONOIDS
        and not dtypes.is_float(fold.dtype)
        and dtypes.widen(fold.dtype) == fold.dtype
        for fold in graph.stages[0]
    )


def _split(problem: Problem, gpu: Gpu, piece: int) -> GpuPlan:
    shapes = dict(zip(problem.graph.inputs, problem.operands, strict=True))
    per_row, axis = squashed(problem.shape, problem.axes), problem.axes[-1]
    kernels: list[Kernel] = []
    cuts = steps.cut(problem.graph)
    for step in cuts:
        merges, graph = step.role is Role.MERGE, step.graph
        shape = shapes[cuts[len(kernels) - 1].defines[0]] if merges else problem.shape
        results = (per_row,) * len(step.defines) or problem.results
        operands = tuple(shapes[x] for x in graph.inputs)
        part = Problem(graph, shape, problem.axes, operands, results, problem.donated)
        # A merge is never split again: one piece holds all of its row.
        kernel = _kernel(part.collapsed() if merges else part, gpu, 0 if merges else piece)
        if isinstance(kernel, int):
            kernel = _kernel(part.collapsed(), gpu, cdiv(part.length, piece) * piece)
        assert isinstance(kernel, Kernel)
        if step.role is Role.PARTIAL and _is_exact(problem.graph):
            atomic = dataclasses.replace(kernel, finish=Finish.ATOMIC)
            return GpuPlan(Schedule.SPLIT, (atomic,), (tuple(graph.values),))
        if step.role is Role.PARTIAL:
            kernel = dataclasses.replace(kernel, finish=Finish.STORE_PER_PIECE)
            results = ((*per_row[:axis], kernel.pieces, *per_row[axis + 1 :]),) * len(results)
        shapes.update(zip(step.defines, results, strict=False))
        kernels.append(kernel)
    return GpuPlan(Schedule.SPLIT, tuple(kernels), tuple(step.defines for step in cuts))


def _schedule(kernel: Kernel) -> Schedule:
    if kernel.problem.is_columnar:
        return Schedule.COLUMN
    if kernel.problem.graph.reread and kernel.staging is Staging.GLOBAL:
        return Schedule.STREAM
    if kernel.cluster > 1:
        return Schedule.CLUSTER
    return Schedule.BLOCK if kernel.threads * kernel.inner > WARP else Schedule.WARP


def _with_settings(team: Kernel, gpu: Gpu, settings: Mapping[str, Any]) -> Kernel:
    """The block and the tier apply where they fit this batch. They do not change a row's bits."""
    kernel = _with_grid(teams.reshaped(team, gpu, settings), gpu)
    if "block" in settings and not kernel.problem.looped:
        outer = max(settings["block"] // (kernel.threads * kernel.inner), kernel.outer)
        kernel = dataclasses.replace(kernel, outer=outer)
    kernel = _with_staging(kernel, gpu)
    if "staging" in settings and settings["staging"] != kernel.staging:
        tier = dataclasses.replace(kernel, staging=Staging(settings["staging"]), prefetch=0)
        held = tier.vectors * max(tier.vector, 2) * (tier.staging is Staging.REGISTERS)
        kernel = tier if held <= T.row_registers and _fits(tier, gpu) else kernel
    if not _fits(kernel, gpu):
        raise ValueError("its exchange buffer does not fit the shared memory")
    return kernel


def plan_for_gpu(problem: Problem, gpu: Gpu, settings: Mapping[str, Any]) -> GpuPlan:
    """Plans a collapsed problem that is not empty. Raises ValueError for invalid settings."""
    team = teams.team_for(problem, gpu)
    if isinstance(team, int):
        if settings:
            raise ValueError("the kernels of a split row have no settings")
        return _split(problem, gpu, team)
    kernel = _with_settings(team, gpu, settings)
    return GpuPlan(_schedule(kernel), (kernel,))
