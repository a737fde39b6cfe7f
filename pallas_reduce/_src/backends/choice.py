"""Which back end runs a call, and why."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends import llvm, mosaic, xla
from pallas_reduce._src.plan.cpu import plan_for_cpu
from pallas_reduce._src.plan.hardware import Gpu
from pallas_reduce._src.plan.planner import plan_for_gpu
from pallas_reduce._src.plan.problem import Problem
from pallas_reduce._src.plan.thresholds import THRESHOLDS
from pallas_reduce._src.program import machine
from pallas_reduce._src.program.nodes import Node

BACKENDS = ("auto", "xla", "mosaic", "llvm")
_BEST = {"cuda": "mosaic", "cpu": "llvm"}


@dataclasses.dataclass(frozen=True)
class Target:
    """What a call is lowered for. `is_partitioned` means that XLA will split it over devices."""

    platform: str
    gpu: Gpu | None = None
    is_partitioned: bool = False
    is_export: bool = False
    donated: frozenset[Node] = frozenset()


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    problem: Problem
    plan: Any = None


def _unreachable(backend: str, target: Target) -> str | None:
    if backend == "mosaic":
        if target.gpu is None:
            return f"it needs an NVIDIA GPU, and the platform is {target.platform}"
        return mosaic.unavailable(target.gpu)
    if target.platform != "cpu":
        return f"it needs a CPU, and the platform is {target.platform}"
    if target.is_export:
        return "its machine code lives in this process, and cannot be exported"
    return llvm.unavailable()


def _objection(backend: str, problem: Problem, target: Target) -> str | None:
    """Why a kernel back end cannot serve the call."""
    if reason := _unreachable(backend, target):
        return reason
    if target.is_partitioned:
        return (
            "XLA partitions this call over Auto mesh axes. Kernels run on Explicit axes, inside"
            " shard_map, or where a back end is named under jax.set_mesh with only Auto axes"
        )
    if any(map(jax.export.is_symbolic_dim, problem.shape)):
        return "the shape is symbolic"
    problem = problem.collapsed()
    for x, shape in zip(problem.graph.inputs, problem.operands, strict=True):
        if dtypes.bits(x.dtype) < 8 and (problem.is_columnar or shape[-1] % 2):
            return f"{x.dtype.name} operands need an even length along a reduced last axis"
    return machine.objection(problem.graph)


def _preference_for_xla(backend: str, problem: Problem) -> str | None:
    most = THRESHOLDS.shared_vectors if problem.is_sum_of_products else 1
    if problem.reuse > most and (problem.is_sum_of_products or problem.summed_rows):
        return "it is a matrix product"
    if backend == "llvm" and xla.is_float32_dot(problem.graph):
        return "it reads several rows of a float32 dot product at once"
    if backend == "llvm" and (function := llvm.slow_function(problem)):
        return f"'{function}' has no vector code"
    return None


def choose(problem: Problem, requested: str, target: Target) -> Choice:
    """Raises ValueError if a back end that was asked for by name cannot serve the call."""
    if requested == "xla":
        return Choice("xla", "chosen by name", problem)
    if any(isinstance(size, int) and size == 0 for size in problem.shape):
        return Choice("xla", "the array is empty, so there is nothing to launch", problem)
    backend = requested if requested != "auto" else _BEST.get(target.platform)
    if backend is None:
        return Choice("xla", f"there are no kernels for {target.platform}", problem)
    if objection := _objection(backend, problem, target):
        if requested == "auto":
            return Choice("xla", f"not {backend}: {objection}", problem)
        raise ValueError(
            f"{problem.graph.name}: the {backend!r} back end cannot serve this call: {objection}."
            " The 'auto' back end would run it on XLA."
        )
    if requested == "auto" and (preference := _preference_for_xla(backend, problem)):
        return Choice("xla", f"XLA is faster here: {preference}", problem)
    problem = dataclasses.replace(problem.collapsed(), donated=target.donated)
    device = target.gpu.name if target.gpu else "a CPU"
    plan = plan_for_gpu(problem, target.gpu) if target.gpu else plan_for_cpu(problem)
    reason = "chosen by name" if requested == backend else f"the best for {device}"
    return Choice(backend, reason, problem, plan)


def run(problem: Problem, operands: Sequence[Array], requested: str, target: Target) -> list[Array]:
    choice = choose(problem, requested, target)
    if choice.backend == "xla":
        return xla.run(problem, operands)
    shaped = [x.reshape(shape) for x, shape in zip(operands, choice.problem.operands, strict=True)]
    results = (mosaic if choice.backend == "mosaic" else llvm).run(
        choice.problem, choice.plan, shaped
    )
    return [y.reshape(shape) for y, shape in zip(results, problem.results, strict=True)]
