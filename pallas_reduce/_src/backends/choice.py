"""Which back end runs a call, with which plan, and why."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends import llvm, mosaic, pieces, triton, xla
from pallas_reduce._src.backends.triton import plan as triton_plan
from pallas_reduce._src.plan import cpu, planner, tables
from pallas_reduce._src.plan.hardware import Gpu
from pallas_reduce._src.plan.planner import plan_for_gpu
from pallas_reduce._src.plan.problem import Problem
from pallas_reduce._src.plan.thresholds import THRESHOLDS
from pallas_reduce._src.program import machine
from pallas_reduce._src.program.graph import Graph, Output
from pallas_reduce._src.program.nodes import Node

# For each back end, the settings that a tuned plan may have, and their values.
OPTIONS: dict[str, dict[str, tuple[Any, ...]]] = {
    "xla": {},
    "mosaic": planner.OPTIONS,
    "triton": triton_plan.OPTIONS,
    "llvm": cpu.OPTIONS,
}
BACKENDS = ("auto", *OPTIONS)
_KERNELS: dict[str, Any] = {"mosaic": mosaic, "triton": triton, "llvm": llvm}
_PLATFORMS = {"mosaic": ("cuda",), "triton": ("cuda", "rocm"), "llvm": ("cpu",)}
_NEEDS = {"mosaic": "an NVIDIA GPU", "triton": "a GPU", "llvm": "a CPU"}


@dataclasses.dataclass(frozen=True)
class Target:
    """What a call is lowered for.

    Attributes:
      is_partitioned: whether XLA will split the call over devices.
      doubt: why the GPU is not known for sure.
      obstacle: why Mosaic's kernels would abort the process.
      donated: the inputs whose memory a result should take.
      aligned: the inputs and outputs that are sure to start on a 256-byte boundary.
    """

    platform: str
    device: str
    gpu: Gpu | None = None
    is_partitioned: bool = False
    is_export: bool = False
    doubt: str | None = None
    obstacle: str | None = None
    donated: frozenset[Node] = frozenset()
    aligned: frozenset[Node | Output] = frozenset()


@dataclasses.dataclass(frozen=True)
class Choice:
    backend: str
    reason: str
    plan: Any = None


def _unreachable(backend: str, target: Target) -> str | None:
    if target.platform not in _PLATFORMS[backend]:
        return f"it needs {_NEEDS[backend]}, and the platform is {target.platform}"
    if target.is_export and backend != "mosaic":
        return "its kernels cannot be exported"
    if target.gpu and target.gpu.compute_capability < (8, 0):
        return f"{target.gpu.name} is older than Ampere"
    if backend == "mosaic" and target.obstacle:
        return target.obstacle
    return _KERNELS[backend].unavailable()


def _setting_objection(backend: str, problem: Problem, target: Target) -> str | None:
    """What rules a back end out whatever the program computes."""
    if reason := _unreachable(backend, target):
        return reason
    if target.is_partitioned:
        return (
            "XLA partitions this call over Auto mesh axes. Kernels run on Explicit axes, inside a"
            " shard_map over all axes, or where a back end is named under jax.set_mesh with only"
            " Auto axes"
        )
    return "the shape is symbolic" if any(map(jax.export.is_symbolic_dim, problem.shape)) else None


def _graph_objection(backend: str, graph: Graph, size: int) -> str | None:
    reason = machine.objection(graph)
    return reason or (triton.objection(graph, size) if backend == "triton" else None)


def objection(backend: str, problem: Problem, target: Target) -> str | None:
    """Why a back end cannot serve the call."""
    if backend == "xla":
        return None
    if reason := _setting_objection(backend, problem, target):
        return reason
    problem = problem.collapsed()
    for x, shape in zip(problem.graph.inputs, problem.operands, strict=True):
        if dtypes.bits(x.dtype) < 8 and (problem.is_columnar or shape[-1] % 2):
            return f"{x.dtype.name} operands need an even length along a reduced last axis"
    return _graph_objection(backend, problem.graph, problem.size)


def _whole_objection(backend: str, problem: Problem, whole: Graph, target: Target) -> str | None:
    """Why "auto" leaves every part of a program to XLA. All parts get the same answer."""
    if reason := _setting_objection(backend, problem, target):
        return reason
    if any(dtypes.bits(x.dtype) < 8 for x in whole.inputs):
        return "it may not serve all kernels of this program, which has 4-bit operands"
    if backend == "llvm" and (function := llvm.slow_function(whole)):
        return f"'{function}' has no vector code"
    return _graph_objection(backend, whole, problem.size)


def is_matrix_product(problem: Problem) -> bool:
    most = THRESHOLDS.shared_vectors if problem.is_sum_of_products else 1
    return problem.reuse > most and bool(problem.is_sum_of_products or problem.summed_rows)


def _preference_for_xla(backend: str, problem: Problem) -> str | None:
    if backend != "llvm":
        return None
    if xla.is_float32_dot(problem.graph):
        return "it reads several rows of a float32 dot product at once"
    if cpu.is_plain_column_sum(problem.collapsed()):
        return "both would read these long float32 columns twice"
    function = llvm.slow_function(problem.graph)
    return function and f"'{function}' has no vector code"


def planned(problem: Problem, target: Target, settings: tables.Settings, reason: str) -> Choice:
    """Raises ValueError if the settings make no valid plan."""
    backend, options = settings["backend"], {k: v for k, v in settings.items() if k != "backend"}
    if backend == "xla":
        return Choice(backend, reason)
    problem = dataclasses.replace(problem.collapsed(), donated=target.donated)
    if backend == "mosaic":
        assert target.gpu
        return Choice(backend, reason, plan_for_gpu(problem, target.gpu, options))
    plan = cpu.plan_for_cpu if backend == "llvm" else triton_plan.plan_for_triton
    return Choice(backend, reason, plan(problem, options))


def _tuned(problem: Problem, requested: str, target: Target) -> Choice | None:
    entry = tables.look_up(tables.key_of(problem.collapsed(), target.device), OPTIONS)
    if entry is None or requested not in ("auto", entry.settings["backend"]):
        return None
    if objection(entry.settings["backend"], problem, target):
        return None
    try:
        return planned(problem, target, entry.settings, f"tuned, from {entry.path}")
    except ValueError as error:
        tables.warn(entry.path, f"its plan for {problem.graph.name} is invalid: {error}")
        return None


def choose(problem: Problem, requested: str, target: Target, *, tuned: bool = True) -> Choice:
    """Raises ValueError if a back end that was asked for by name cannot serve the call."""
    if requested == "xla":
        return Choice("xla", "chosen by name")
    if any(isinstance(size, int) and size == 0 for size in problem.shape):
        return Choice("xla", "the array is empty, so there is nothing to launch")
    if requested == "auto":
        return _choose_freely(problem, target, tuned=tuned)
    if reason := objection(requested, problem, target):
        raise ValueError(
            f"{problem.graph.name}: the {requested!r} back end cannot serve this call: {reason}."
            " The 'auto' back end would find one that can."
        )
    found = _tuned(problem, requested, target) if tuned else None
    return found or planned(problem, target, {"backend": requested}, "chosen by name")


def _choose_freely(problem: Problem, target: Target, *, tuned: bool) -> Choice:
    here = [name for name, platforms in _PLATFORMS.items() if target.platform in platforms]
    if not here:
        return Choice("xla", f"there are no kernels for {target.platform}")
    if target.doubt:
        return Choice("xla", f"no kernel is sure to suit the GPU: {target.doubt}")
    backend = next((name for name in here if not _unreachable(name, target)), here[0])
    if problem.graph.whole:
        return _choose_for_all_parts(backend, problem, problem.graph.whole, target, tuned=tuned)
    if reason := objection(backend, problem, target):
        return Choice("xla", f"not {backend}: {reason}")
    if is_matrix_product(problem):
        return Choice("xla", "XLA is faster here: it is a matrix product")
    if tuned and (found := _tuned(problem, "auto", target)):
        return found
    if preference := _preference_for_xla(backend, problem):
        return Choice("xla", f"XLA is faster here: {preference}")
    return planned(problem, target, {"backend": backend}, f"the default for {target.device}")


def _choose_for_all_parts(
    backend: str, problem: Problem, whole: Graph, target: Target, *, tuned: bool
) -> Choice:
    """For kernels that must agree on the bits of a function, as two back ends would not."""
    if reason := _whole_objection(backend, problem, whole, target):
        return Choice("xla", f"not {backend}: {reason}")
    if reason := objection(backend, problem, target):  # Only a custom rule can bring this about.
        raise ValueError(
            f"{problem.graph.name}: the rest of this program runs on the {backend!r} back end,"
            f" which cannot serve this derivative: {reason}. Use pr.use_backend('xla')."
        )
    found = _tuned(problem, backend, target) if tuned else None
    return found or planned(
        problem, target, {"backend": backend}, f"the default for {target.device}"
    )


def _on_a_boundary(array: Array, value: Node | Output, target: Target) -> Array:
    """The barrier makes XLA copy a slice, in place of handing a GPU kernel its address."""
    is_safe = target.platform == "cpu" or value in target.aligned
    return array if is_safe else lax.optimization_barrier(array)


def execute(
    problem: Problem, choice: Choice, target: Target, operands: Sequence[Array]
) -> list[Array]:
    if choice.backend == "xla":
        return xla.run(problem, operands)
    graph = problem.graph
    run = functools.partial(_KERNELS[choice.backend].run, plan=choice.plan)
    operands = [_on_a_boundary(*pair, target) for pair in zip(operands, graph.inputs, strict=True)]
    results = pieces.run_collapsed(
        run, dataclasses.replace(problem, donated=target.donated), operands
    )
    return [_on_a_boundary(*pair, target) for pair in zip(results, graph.outputs, strict=True)]


def run(problem: Problem, operands: Sequence[Array], requested: str, target: Target) -> list[Array]:
    chosen = choose(problem, requested, target)
    if chosen.backend == "mosaic" and target.gpu and target.doubt:
        warnings.warn(
            f"pallas_reduce: this program's mosaic kernels are tied to {target.gpu.architecture}"
            f" ({target.gpu.name}). Compiling them for another architecture aborts the process. The"
            " 'auto' back end gives a program that runs on any GPU.",
            stacklevel=2,
        )
    return execute(problem, chosen, target, operands)
