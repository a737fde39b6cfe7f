"""From a problem to a plan: the passes, the back end's planner, and any further launches."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pallas_reduce._src.backends.base import Backend, Request, Split
from pallas_reduce._src.backends.catalog import FALLBACK
from pallas_reduce._src.ir import monoids, nodes
from pallas_reduce._src.ir.graph import Graph, Output
from pallas_reduce._src.passes import pipeline
from pallas_reduce._src.plan import split
from pallas_reduce._src.plan.hardware import Gpu
from pallas_reduce._src.plan.plan import Buffer, Launch, Plan, Role
from pallas_reduce._src.plan.problem import Access, Problem, Shape
from pallas_reduce._src.plan.tuning_files import Settings


@dataclasses.dataclass(frozen=True)
class _Array:
    """An operand or a buffer of the plan, seen with some shape."""

    number: int
    shape: Shape


def _total_of(name: str, buffer: Buffer, result: Access) -> Problem:
    """Adds up the partial sums in a buffer. If there is one, this only rounds it."""
    shape = (1,) * (len(buffer.shape) - len(result.shape)) + result.shape
    axes = tuple(d for d, size in enumerate(shape) if size != buffer.shape[d])
    partial_sums = nodes.placeholder(0, buffer.dtype, is_row=bool(axes))
    total = monoids.fold(monoids.SUM, [partial_sums])[0] if axes else partial_sums
    graph = Graph(f"{name}_sum", (partial_sums,), (Output(total, result.dtype, is_row=False),))
    return Problem.of(graph, buffer.shape, axes, [buffer.shape], [shape])


def _with_own_parts(backend: Backend, problem: Problem) -> Problem:
    """With the parts that a kernel reads and writes in place. The executor copies the others."""
    if not (backend.has_parts and problem.axes and problem.shape[problem.axes[-1]] > 1):
        return problem.keeping_parts(lambda _: False)
    summed = [y for y, dims in zip(problem.results, problem.summed, strict=True) if dims]
    return problem.keeping_parts(lambda x: x not in summed)


class _Planner:
    """Each method adds the launches for a request, and returns the arrays with its results."""

    def __init__(self, operands: int, *, allows_atomics: bool) -> None:
        self.allows_atomics = allows_atomics
        self.launches: list[Launch] = []
        self.arrays = operands

    def plan(self, backend: Backend, request: Request, operands: Sequence[_Array]) -> list[_Array]:
        """The request's graph is as it was traced."""
        asked = request.problem
        request = dataclasses.replace(request, problem=_with_own_parts(backend, asked))
        # The phases of a split row keep its dimensions, so that their pieces line up.
        if backend is not FALLBACK and request.role not in (Role.PARTIAL, Role.FINISH):
            request = dataclasses.replace(request, problem=request.problem.collapsed())
        problem = request.problem
        lowered = problem.with_graph(pipeline.lower(problem.graph, backend.machine))
        found = backend.configure(dataclasses.replace(request, problem=lowered))
        if isinstance(found, Split):
            results = self._split(backend, dataclasses.replace(request, split=found), operands)
        else:
            launch = Launch(backend.name, request.role, found, tuple(x.number for x in operands))
            results = self._launch(backend, launch)
        if request.role is Role.PARTIAL:
            return results
        return [_Array(x.number, y.shape) for x, y in zip(results, asked.results, strict=True)]

    def _split(self, backend: Backend, whole: Request, operands: Sequence[_Array]) -> list[_Array]:
        has_atomics = backend.has_atomics and self.allows_atomics
        is_atomic = has_atomics and split.merges_in_any_order(whole.problem.graph)

        def plan_phase(role: Role, problem: Problem, arrays: Sequence[_Array]) -> list[_Array]:
            settings = whole.settings if role is Role.PARTIAL else {}
            request = Request(problem, whole.gpu, settings, role, whole.split, is_atomic)
            # Atomics leave one state for each row, and XLA can fuse the scalar work after that.
            return self.plan(
                FALLBACK if is_atomic and role is Role.MERGE else backend, request, arrays
            )

        return split.in_pieces(whole.problem, operands, plan_phase)

    def _launch(self, backend: Backend, launch: Launch) -> list[_Array]:
        problem = launch.kernel.problem
        buffers = launch.kernel.buffers
        arrays = [_Array(i, buffer.shape) for i, buffer in enumerate(buffers, self.arrays)]
        self.launches.append(launch)
        self.arrays += len(buffers)
        for i, (buffer, result) in enumerate(zip(buffers, problem.results, strict=True)):
            if problem.summed[i] and (buffer.size, buffer.dtype) != (result.size, result.dtype):
                total = _total_of(problem.graph.name, buffer, result)
                adder = backend if backend.adds_partial_sums and total.axes else FALLBACK
                (arrays[i],) = self.plan(adder, Request(total, None, role=Role.SUM), [arrays[i]])
        return arrays


def make_plan(
    backend: Backend,
    problem: Problem,
    gpu: Gpu | None = None,
    settings: Settings | None = None,
    *,
    allows_atomics: bool = True,
) -> Plan:
    """For a back end that can serve the problem. Raises ValueError for invalid settings."""
    operands = [_Array(i, x.shape) for i, x in enumerate(problem.operands)]
    planner = _Planner(len(operands), allows_atomics=allows_atomics)
    results = planner.plan(backend, Request(problem, gpu, settings or {}), operands)
    return Plan(problem, tuple(planner.launches), tuple(y.number for y in results))
