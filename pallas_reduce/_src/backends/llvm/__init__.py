"""The LLVM back end: vector code for this CPU, called on XLA's own thread pool.

llvmlite is imported only when a call is planned for a CPU.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence

from jax import Array

from pallas_reduce._src.plan.cpu import CpuPlan
from pallas_reduce._src.plan.problem import Problem
from pallas_reduce._src.program import machine
from pallas_reduce._src.program.graph import Graph


def register() -> None:
    """Registers the kernels' FFI target. Raises if this process cannot run generated code."""
    from pallas_reduce._src.backends.llvm import registry

    registry.register()


@functools.cache
def unavailable() -> str | None:
    """Why this process cannot run generated code. It warns about that once."""
    try:
        register()
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"pallas_reduce cannot use its CPU kernels, so calls will run on XLA ({reason})."
            " Install llvmlite 0.45 or later, or set PALLAS_REDUCE_BACKEND=xla to silence this.",
            RuntimeWarning,
            stacklevel=2,
        )
        return reason
    return None


def slow_function(graph: Graph) -> str | None:
    """A function of whole rows that has no vector code here."""
    from pallas_reduce._src.backends.llvm.vectors import is_vectorized

    rows = (x for x in machine.for_registers(graph).nodes if x.is_row)
    return next((x.op for x in rows if not is_vectorized(x)), None)


def run(problem: Problem, operands: Sequence[Array], plan: CpuPlan) -> list[Array]:
    from pallas_reduce._src.backends.llvm import launch

    return launch.run(problem, operands, plan)
