"""What each call in a function would run as, and why."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxprs_in_params

from pallas_reduce._src import compat
from pallas_reduce._src.backends.catalog import FALLBACK
from pallas_reduce._src.backends.choice import choose
from pallas_reduce._src.plan.hardware import GPUS
from pallas_reduce._src.plan.plan import Plan
from pallas_reduce._src.plan.problem import Problem
from pallas_reduce._src.plan.target import Target
from pallas_reduce._src.primitive import lowering
from pallas_reduce._src.primitive.call import Call
from pallas_reduce._src.primitive.row_map import PRIMITIVES


class Share(NamedTuple):
    """One device's share of a call, the back end that was asked for, and the target."""

    problem: Problem
    requested: str
    target: Target


@dataclasses.dataclass(frozen=True)
class Record:
    """One call. The fields `name`, `backend` and `reason` stay; the others may change.

    Attributes:
      name: the operation's, or the fused function's. A backward call's ends in `_bwd`.
      backend: "mosaic", "triton", "llvm" or "xla".
      reason: why it has that back end, in words.
      shape: one device's share of the call.
      schedule: how the kernels lay a row over threads, or None on XLA.
      passes: how often a row is read from main memory, or None on XLA.
      plan: every launch of the call, or None on XLA. It prints as one line for each.
    """

    name: str
    backend: str
    reason: str
    shape: tuple[int, ...]
    schedule: str | None
    passes: int | None
    plan: Plan | None


class Explanation(tuple[Record, ...]):
    """A tuple of records that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No pallas_reduce calls."
        rows = [["call", "shape", "back end", "schedule", "reads", "why"]]
        for r in self:
            first, *later = str(r.plan).split("\n")
            why = f"{r.reason}: {first}" if r.plan else r.reason
            cells = r.name, r.shape, r.backend, r.schedule or "-", r.passes or "-", why
            rows.append(list(map(str, cells)))
            rows += [[""] * 5 + [f"then {launch}"] for launch in later]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _equations(jaxpr: compat.Jaxpr) -> Iterator[compat.Equation]:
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


def _shares(eqn: compat.Equation, target: Target, devices: int) -> list[Share]:
    """Goes through the lowering's own partitioning, with back ends that only report."""
    call = Call(**eqn.params)
    found = []
    mesh = call.space.sharding.mesh
    target = dataclasses.replace(target, is_partitioned=lowering.is_partitioned(call, devices))

    def report(problem: Problem, _: Sequence[Array]) -> list[Array]:
        found.append(Share(problem, call.backend, target))
        return [jnp.zeros(y.shape, y.dtype) for y in problem.results]

    avals = [compat.with_varying_axes(v.aval, frozenset()) for v in eqn.invars]
    manual = [(name, mesh.shape[name]) for name in mesh.manual_axes]
    with jax.sharding.use_abstract_mesh(mesh), compat.unchecked_types(), call.program.precision():
        jax.make_jaxpr(functools.partial(lowering.partition, call, report), axis_env=manual)(*avals)
    return found


def calls_in(fn: Callable[..., Any], args: Sequence[Any], target: str | None) -> list[Share]:
    where = _target(target)
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(args))
    devices = max((s.num_devices for s in shardings if s is not None), default=1)
    # A fresh function, so that a stale trace cannot answer for another back end.
    jaxpr = compat.without_dead_code(jax.make_jaxpr(lambda *given: fn(*given))(*args))
    return [share for eqn in _equations(jaxpr) for share in _shares(eqn, where, devices)]


def _record(problem: Problem, requested: str, target: Target) -> Record:
    choice = choose(problem, requested, target)
    plan = choice.plan
    known = problem.graph.name, plan.backend, choice.reason, problem.shape
    if plan.backend == FALLBACK.name:
        return Record(*known, schedule=None, passes=None, plan=None)
    return Record(*known, schedule=str(plan.schedule), passes=plan.reads, plan=plan)


def explain(fn: Callable[..., Any], *args: Any, target: str | None = None) -> Explanation:
    """Lists the calls in `fn(*args)`, each with its back end, its plan and the reason.

    Nothing is compiled or run, and arguments may be `jax.ShapeDtypeStruct`s. Pass a gradient to see
    backward calls too. Each record's `name`, `backend` and `reason` fields are stable; plans and
    wording may change between releases.

    Args:
      target: None for the default device, "cpu", "rocm", "tpu", or one of "a100", "l4", "h100",
        "h200" and "b200". No such device is needed.

    >>> pr.explain(pr.softmax, jnp.zeros((8, 4096)), target="tpu")[0].backend
    'xla'
    """
    return Explanation(_record(*share) for share in calls_in(fn, args, target))
