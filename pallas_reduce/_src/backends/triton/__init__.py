"""The Triton back end, for AMD GPUs and for jax 0.10.

JAX has deprecated Pallas-Triton. All that depends on it is in this folder, and only `kernel.py`
imports it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jax import Array

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends import pieces
from pallas_reduce._src.backends.buffers import add_partials
from pallas_reduce._src.backends.triton.plan import TritonPlan, plan_for_triton
from pallas_reduce._src.plan.problem import Problem
from pallas_reduce._src.program.graph import Graph

# Pallas-Triton has no lowering for these.
_MISSING = frozenset({"erf", "erfc", "round_even"})
# Offsets have 32 bits. This leaves room for a tile's padding.
_MOST_ELEMENTS = 2**31 - 2**24


@functools.cache
def unavailable() -> str | None:
    try:
        from pallas_reduce._src.backends.triton import kernel  # noqa: F401
    except ImportError:
        return "this version of JAX has no Pallas-Triton"
    return None


def objection(graph: Graph, size: int) -> str | None:
    if size > _MOST_ELEMENTS:
        return "its 32-bit offsets cannot address so many elements"
    for x in graph.nodes:
        if x.op == "rem" and x.dtype == dtypes.FLOAT64:
            return "its remainder of float64 values is not exact"
        if x.op in _MISSING or dtypes.bits(x.dtype) < 8:
            return f"it has no '{x.op}' of {x.dtype.name} values"
    return None


def _run_kernel(
    problem: Problem,
    operands: Sequence[Array],
    plan: TritonPlan | None = None,
    *,
    per_piece: bool = False,
) -> list[Array]:
    from pallas_reduce._src.backends.triton import kernel

    planned = kernel.Kernel(problem, plan or plan_for_triton(problem, {}), per_piece)
    return add_partials(problem, kernel.launch(planned, operands))


def _plan_and_run(problem: Problem, operands: Sequence[Array]) -> list[Array]:
    return run(problem, operands, plan_for_triton(problem, {}))


def run(problem: Problem, operands: Sequence[Array], plan: TritonPlan) -> list[Array]:
    if not plan.piece or not problem.graph.stages:
        return _run_kernel(problem, operands, plan)
    partial = functools.partial(_run_kernel, plan=plan, per_piece=True)
    merge = functools.partial(pieces.run_collapsed, _plan_and_run)
    return pieces.run_in_pieces(problem, operands, partial, merge, _run_kernel)
