"""What the program around a call means for the call's buffers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from pallas_reduce._src import compat
from pallas_reduce._src.primitive import alignment, dataflow, donation
from pallas_reduce._src.primitive.call import Call
from pallas_reduce._src.primitive.dataflow import Body, Buffer, Use


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """Indices of operands and results. The default knows nothing, which costs only copies."""

    overwritten: frozenset[int] = frozenset()
    aligned_operands: frozenset[int] = frozenset()
    aligned_results: frozenset[int] = frozenset()

    def shared_with(self, other: Surroundings) -> Surroundings:
        return Surroundings(
            self.overwritten & other.overwritten,
            self.aligned_operands & other.aligned_operands,
            self.aligned_results & other.aligned_results,
        )


def _of_each_use(body: Body, *, on_gpu: bool, is_whole: bool) -> Iterator[tuple[Use, Surroundings]]:
    """The arguments and results of a part of the program may be slices."""
    sources: set[Buffer] = set() if is_whole else set(body.arguments)
    targets: set[Buffer] = set() if is_whole else set(body.results)
    if on_gpu:
        alignment.unaligned_sources(body, sources)
        alignment.unaligned_targets(body, targets)
    for use, index in donation.overwritten_operands(body):
        surroundings = Surroundings(
            overwritten=frozenset(() if index is None else [index]),
            aligned_operands=frozenset(i for i, x in enumerate(use.operands) if x not in sources),
            aligned_results=frozenset(i for i, y in enumerate(use.results) if y not in targets),
        )
        yield use, surroundings


def _of_calls_in(
    ctx: compat.LoweringContext, jaxpr: compat.Jaxpr, *, is_whole: bool
) -> dict[Call, Surroundings]:
    """JAX lowers equal calls once, so each gets what holds wherever it is used."""
    try:
        body = dataflow.body_of(jaxpr, compat.donated_arguments(ctx, jaxpr) if is_whole else {})
        uses = list(_of_each_use(body, on_gpu=compat.platforms(ctx) != ("cpu",), is_whole=is_whole))
    except (AttributeError, KeyError):  # A new JAX has renamed a parameter of some primitive.
        return {}
    found: dict[Call, Surroundings] = {}
    for use, surroundings in uses:
        call = Call(**use.eqn.params)
        found[call] = surroundings.shared_with(found.get(call, surroundings))
    return found


def _of_each_call(ctx: compat.LoweringContext) -> dict[Call, Surroundings]:
    jaxpr = compat.program_being_lowered()
    return {} if jaxpr is None else _of_calls_in(ctx, jaxpr, is_whole=True)


def add_calls_of(ctx: compat.LoweringContext, jaxpr: compat.Jaxpr) -> None:
    """Learns about calls that a lowering rule has just made, and that are used nowhere else."""
    if not compat.is_export(ctx):
        compat.once_per_module(ctx, _of_each_call).update(_of_calls_in(ctx, jaxpr, is_whole=False))


def surroundings_of(ctx: compat.LoweringContext, call: Call) -> Surroundings:
    if compat.is_export(ctx):  # It will become part of a program that does not exist yet.
        return Surroundings()
    return compat.once_per_module(ctx, _of_each_call).get(call, Surroundings())
