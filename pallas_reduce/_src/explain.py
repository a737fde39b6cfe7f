"""What each call in a function would run as, and why."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxprs_in_params

from pallas_reduce._src import compat
from pallas_reduce._src.backends.choice import Target, choose
from pallas_reduce._src.plan.hardware import GPUS
from pallas_reduce._src.plan.problem import Problem
from pallas_reduce._src.primitive import lowering
from pallas_reduce._src.primitive.call import Call
from pallas_reduce._src.primitive.row_map import PRIMITIVES

# One device's share of a call, the back end that was asked for, and the target.
Request = tuple[Problem, str, Target]


@dataclasses.dataclass(frozen=True)
class Record:
    """One call. The fields `name`, `backend` and `reason` stay; the others may change."""

    name: str
    backend: str
    reason: str
    shape: tuple[int, ...]
    schedule: str | None
    passes: int | None
    plan: Any


class Explanation(tuple[Record, ...]):
    """A tuple of records that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No pallas_reduce calls."
        rows = [("call", "shape", "back end", "schedule", "passes", "why")]
        for r in self:
            why = f"{r.reason}: {r.plan}" if r.plan else r.reason
            cells = r.name, r.shape, r.backend, r.schedule or "-", r.passes or "-", why
            rows.append(tuple(map(str, cells)))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _equations(jaxpr: Any) -> Iterator[compat.Equation]:
    for eqn in jaxpr.eqns:
        if eqn.primitive in PRIMITIVES:
            yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _target(name: str | None) -> Target:
    if name is None:
        name = compat.default_platform()
    if name in GPUS:
        return Target("cuda", name, GPUS[name])
    if name not in ("cpu", "cuda", "rocm", "tpu"):
        known = ", ".join(map(repr, [*GPUS, "cpu", "rocm", "tpu"]))
        raise ValueError(f"explain: unknown target {name!r}. Choose one of {known}, or None.")
    target = lowering.target_on(name, jax.sharding.get_abstract_mesh())
    # A platform that is named here stands for a machine that has it.
    is_here = name == compat.default_platform()
    return target if is_here else dataclasses.replace(target, doubt=None, obstacle=None)


def _shares(eqn: compat.Equation, target: Target, devices: int) -> list[Request]:
    """Goes through the lowering's own partitioning, with back ends that only report."""
    call, found = Call(**eqn.params), []
    mesh = call.space.sharding.mesh
    target = dataclasses.replace(target, is_partitioned=lowering.is_partitioned(call, devices))

    def report(problem: Problem, _: Sequence[Array]) -> list[Array]:
        found.append((problem, call.backend, target))
        outputs = zip(problem.results, problem.graph.outputs, strict=True)
        return [jnp.zeros(shape, output.dtype) for shape, output in outputs]

    avals = [compat.with_varying_axes(v.aval, frozenset()) for v in eqn.invars]
    manual = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    with jax.sharding.use_abstract_mesh(mesh), compat.unchecked_types(), call.program.precision():
        jax.make_jaxpr(functools.partial(lowering.partition, call, report), axis_env=manual)(*avals)
    return found


def calls_in(fn: Callable[..., Any], args: Sequence[Any], target: str | None) -> list[Request]:
    where = _target(target)
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(args))
    devices = max((s.num_devices for s in shardings if s is not None), default=1)
    # A fresh function, so that a stale trace cannot answer for another back end.
    jaxpr = compat.without_dead_code(jax.make_jaxpr(lambda *given: fn(*given))(*args))
    return [share for eqn in _equations(jaxpr) for share in _shares(eqn, where, devices)]


def _record(problem: Problem, requested: str, target: Target) -> Record:
    choice = choose(problem, requested, target)
    plan = choice.plan
    schedule, passes = (str(plan.schedule), plan.passes) if plan else (None, None)
    return Record(
        problem.graph.name, choice.backend, choice.reason, problem.shape, schedule, passes, plan
    )


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None) -> Explanation:
    """Lists the calls in `fn(*args)`, each with its back end, schedule, passes and the reason.

    Nothing is compiled or run, and arguments may be `jax.ShapeDtypeStruct`s. Pass a gradient to see
    backward calls too. Each record's `name`, `backend` and `reason` fields are stable; plans and
    wording may change between releases.

    Args:
      target: None for the default device, "cpu", "rocm", "tpu", or one of "a100", "l4", "h100",
        "h200" and "b200". No such device is needed.

    >>> pr.explain(pr.softmax, jnp.zeros((8, 4096)), target="tpu")[0].backend
    'xla'
    """
    return Explanation(_record(*request) for request in calls_in(fn, args, target))
