"""Tracing a function of one row to a flat jaxpr, and refusing what cannot run on part of a row."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from pallas_reduce._src import compat, dtypes
from pallas_reduce._src.ir import monoids, vocabulary
from pallas_reduce._src.program import jaxprs
from pallas_reduce._src.program.fold import fold, is_row, positions

# Operations that change a value's shape or label, but not what it holds.
RELABELS = frozenset(
    "broadcast_in_dim copy copy_p name reshape squeeze stop_gradient transpose".split()
)
_REDUCTIONS = {
    "reduce_max": monoids.MAX,
    "reduce_min": monoids.MIN,
    "reduce_prod": monoids.PROD,
    "reduce_and": monoids.ALL,
    "reduce_or": monoids.ANY,
    "argmax": monoids.ARGMAX,
    "argmin": monoids.ARGMIN,
}
# With the elementwise operations, this is all that a row function may use. Anything else, such as
# `cumsum` or a slice, would be silently wrong on a tile of the row.
_ALLOWED = {*RELABELS, *_REDUCTIONS}
_ALLOWED |= {"dim_as_value", "dot_general", "fold", "iota", "reduce_sum"}
# Compiling takes minutes from here on.
_TOO_MANY_OPERATIONS = 50_000
_OF_64_BITS = frozenset(map(jnp.dtype, ("float64", "int64", "uint64", "complex128")))
_CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "eval_jaxpr", "jit", "remat2"}


def _callee(eqn: compat.Equation) -> compat.Jaxpr | None:
    if eqn.primitive.name == "row_map":
        return eqn.params["program"].closed
    if eqn.primitive.name not in _CALLS:
        return None
    inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return inner if hasattr(inner, "consts") else ClosedJaxpr(inner, ())


def has_custom_rule(eqn: compat.Equation) -> bool:
    return eqn.primitive.name == "custom_jvp_call" or compat.is_high(eqn)


def _why_refused(eqn: compat.Equation, length: compat.Size) -> str | None:
    name = eqn.primitive.name
    is_allowed = name in _ALLOWED or vocabulary.is_elementwise(name)
    if not is_allowed and _callee(eqn) is None and not compat.is_high(eqn):
        return "cannot run in a row program"
    if name in ("reduce_and", "reduce_or") and eqn.outvars[0].aval.dtype != bool:
        return "needs bool values in a row program"
    if name == "row_map" and not eqn.params["axes"] and is_row(eqn.params["space"]):
        return "must reduce over the whole row"
    for v in eqn.outvars:
        if v.aval.shape not in ((), (1,), (length,)):
            return f"makes shape {v.aval.shape}, neither a row of {length} values nor a scalar"
    return None


def _check(
    closed: compat.Jaxpr, name: str, length: compat.Size, call: compat.Equation = None
) -> None:
    for eqn in closed.jaxpr.eqns:
        if (inner := _callee(eqn)) is not None:
            _check(inner, name, length, call or eqn)
        if reason := _why_refused(eqn, length):
            raise NotImplementedError(
                f"{name}: '{eqn.primitive.name}' ({compat.user_line(call or eqn)}) {reason}."
                " Move it outside the fused function."
            )


def _reduction(eqn: compat.Equation, args: Sequence[Array]) -> Array:
    """A JAX reduction in terms of `fold`, with 16-bit floats accumulated in float32."""
    name = eqn.primitive.name
    result = eqn.outvars[0].aval
    x = jnp.asarray(args[0])
    if name == "dot_general" and result.dtype == dtypes.BOOL:
        name = "reduce_or"
        x = x & jnp.asarray(args[1])
        axes = eqn.params["dimension_numbers"][0][0]
    elif name == "dot_general":
        wide = dtypes.widen_float(result.dtype)
        x = x.astype(wide) * jnp.asarray(args[1]).astype(wide)
        axes = eqn.params["dimension_numbers"][0][0]
    else:
        x = x.astype(dtypes.widen_float(x.dtype))
        axes = eqn.params["axes"]
    if axes and name in ("reduce_sum", "dot_general"):
        x = lax.reduce_sum(x, (0,))
    elif axes and name in ("argmax", "argmin"):
        x = x.astype(dtypes.INT32) if x.dtype == dtypes.BOOL else x
        x = fold(_REDUCTIONS[name], x, positions(x))[1]
    elif axes:
        x = fold(_REDUCTIONS[name], x)[0]
    return x.astype(result.dtype)


def _inliner(with_rules: bool) -> jaxprs.Apply:
    def apply(eqn: compat.Equation, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        inner = _callee(eqn)
        if name in _REDUCTIONS or name in ("reduce_sum", "dot_general"):
            return [_reduction(eqn, args)]
        if inner is None or (with_rules and name == "custom_jvp_call"):
            return compat.rebind(eqn, args)
        if name != "row_map":
            return jaxprs.call(inner, args, apply)
        args = [jnp.reshape(x, a.shape) for x, a in zip(args, inner.in_avals, strict=True)]
        outs = zip(jaxprs.call(inner, args, apply), eqn.outvars, strict=True)
        return [jnp.reshape(y, v.aval.shape) for y, v in outs]

    return apply


def trace(fn: Callable[..., Any], avals: Sequence[compat.Aval]) -> compat.Jaxpr:
    """Traces outside any mesh: shardings belong to the primitive, never to the program."""
    structs = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    with compat.outside_mesh():
        return jax.make_jaxpr(fn)(*structs)


def trace_within_limit(
    fn: Callable[..., Any], avals: Sequence[compat.Aval], name: str
) -> compat.Jaxpr:
    """Like `trace`, for a user's function. A loop that unrolls without end is cut short."""
    count = itertools.count(1)

    def refuse_if_large(operations: int) -> None:
        if operations >= _TOO_MANY_OPERATIONS:
            raise ValueError(
                f"{name}: the function has {_TOO_MANY_OPERATIONS:,} operations or more, which is"
                " too many for one kernel. Python loops inside it are unrolled. Split it into"
                " several fused functions, or loop around it with jax.lax.scan."
            )

    def watched(*args: Any) -> Any:
        compat.watch_equations(lambda: refuse_if_large(next(count)))
        return fn(*args)

    closed = trace(watched, avals)
    refuse_if_large(_operations(closed, {}))
    return closed


def _operations(closed: compat.Jaxpr, known: dict[compat.Jaxpr, int]) -> int:
    """How many there are once calls are inlined. A function that is called again is read once."""
    if closed.jaxpr not in known:
        callees = map(_callee, closed.jaxpr.eqns)
        known[closed.jaxpr] = sum(1 if f is None else _operations(f, known) for f in callees)
    return known[closed.jaxpr]


def has_64_bits(closed: compat.Jaxpr) -> bool:
    if any(getattr(v.aval, "dtype", None) in _OF_64_BITS for v in jaxprs.all_variables(closed)):
        return True
    return any(has_64_bits(f) for f in map(_callee, closed.jaxpr.eqns) if f is not None)


def precision(is_wide: bool) -> AbstractContextManager[object]:
    """For work on a program with 64-bit values, outside the `jax.enable_x64` block that made it."""
    return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


def inline(
    nested: compat.Jaxpr, name: str, length: compat.Size, *, with_rules: bool
) -> compat.Jaxpr:
    """Checks a jaxpr and inlines its calls, all but `custom_jvp` ones if `with_rules`."""
    if not with_rules:
        nested = compat.expand_high(nested)
    _check(nested, name, length)
    with precision(has_64_bits(nested)):
        return trace(lambda *args: jaxprs.call(nested, args, _inliner(with_rules)), nested.in_avals)


def extract(
    closed: compat.Jaxpr, given: Sequence[compat.Atom], wanted: Sequence[compat.Atom]
) -> compat.Jaxpr:
    """The part of a jaxpr that leads from the variables `given` to `wanted`."""

    def part(*args: Any) -> list[Any]:
        return jaxprs.evaluate(closed, dict(zip(given, args, strict=True)), wanted)

    with precision(has_64_bits(closed)):
        return trace(part, [v.aval for v in given])
