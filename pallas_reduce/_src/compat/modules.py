"""What a lowering rule can learn about the module that it is a part of.

Where JAX no longer tells, each function gives the answer that is right for any program.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from pallas_reduce._src import compat
from pallas_reduce._src.compat import Device, Jaxpr, LoweringContext, or_else

T = TypeVar("T")


@or_else(1)
def device_count(ctx: LoweringContext) -> int:
    """How many devices XLA partitions over; 1 inside `shard_map`, whose mesh says the rest."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


@or_else(True)
def is_export(ctx: LoweringContext) -> bool:
    """Whether the module may run elsewhere. An export under "auto" gets no kernels."""
    return ctx.module_context.lowering_parameters.for_export


@or_else(("unknown",))
def platforms(ctx: LoweringContext) -> tuple[str, ...]:
    return tuple(ctx.module_context.platforms)


@or_else(None)
def client_of(ctx: LoweringContext) -> Any:
    """The client that will compile the module, if that is known."""
    return ctx.module_context.backend


def local_gpus(ctx: LoweringContext | None = None) -> list[Device]:
    """This process's GPUs: those of the client that will compile, or else the default device's."""
    default = compat.default_device()
    for client in (ctx and client_of(ctx), default.client):
        gpus = [device for device in client.devices() if device.platform == "gpu"] if client else []
        if gpus:
            return [device for device in gpus if device.process_index == default.process_index]
    return []


def once_per_module(ctx: LoweringContext, compute: Callable[[Any], T]) -> T:
    """`compute(ctx)`, remembered for as long as the module is being lowered."""
    cache = getattr(ctx.module_context, "cached_primitive_lowerings", {})
    if compute not in cache:
        cache[compute] = compute(ctx)
    return cache[compute]


def without_varying_axes(ctx: LoweringContext) -> Any:
    """A lowering context for plain per-device code. By then the types have been checked."""
    return ctx.replace(avals_in=[compat.with_varying_axes(a, frozenset()) for a in ctx.avals_in])


def program_being_lowered() -> Jaxpr | None:
    """The whole jaxpr that the running lowering rule is a part of, or None if it cannot be found.

    JAX shows a rule nothing but its own equation, and later readers of an operand are not in the
    module yet. So this reads a local variable of the function that called the rule.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "lower_jaxpr_to_module":
        frame = frame.f_back
    found = frame.f_locals.get("jaxpr") if frame else None
    found = getattr(found, "jaxpr", found)
    return found if hasattr(found, "eqns") else None


@or_else({})
def donated_arguments(ctx: LoweringContext, jaxpr: Jaxpr) -> dict[int, int | None]:
    """Maps the index of each donated argument to the result that JAX has paired it with, if any."""
    main = next(iter(ctx.module_context.module.body.operations), None)
    if main is None or "arg_attrs" not in main.attributes:
        return {}
    # Tokens and constants come before the jaxpr's own arguments and results.
    hidden_arguments = len(main.type.inputs) - len(jaxpr.invars)
    hidden_results = len(main.type.results) - len(jaxpr.outvars)
    donated: dict[int, int | None] = {}
    for i, marks in enumerate(main.arg_attrs, -hidden_arguments):
        if i >= 0 and "tf.aliasing_output" in marks:
            donated[i] = marks["tf.aliasing_output"].value - hidden_results
        elif i >= 0 and "jax.buffer_donor" in marks:
            donated[i] = None
    return donated


@or_else(True)
def is_lowering_a_part() -> bool:
    """Whether XLA will paste this module into another, as it does for `custom_partitioning`."""
    helper = inspect.unwrap(
        compat.private("jax._src.interpreters.mlir", "build_mlir_module_helper")
    )
    frame = inspect.currentframe()
    while frame and frame.f_code is not helper.__code__:
        frame = frame.f_back
    return frame is not None
