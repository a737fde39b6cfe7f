"""Graph nodes on tiles of (rows, positions), around what Pallas-Triton gets wrong or lacks."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from pallas_reduce._src.backends.xla import arrays
from pallas_reduce._src.ir import dtypes, monoids, nodes
from pallas_reduce._src.ir.nodes import Node

Environment = dict[Node, Array]


def constant(x: Node, shape: tuple[int, ...]) -> Array:
    if x.dtype == dtypes.UINT64:  # Pallas can only write a 64-bit constant that is signed.
        return lax.bitcast_convert_type(jnp.full(shape, x.param.view("i8").item(), "i8"), x.dtype)
    return jnp.full(shape, x.param.item(), x.dtype)


def _combine(op: str, a: Array, b: Array) -> Array:
    if op in ("max", "min") and dtypes.is_float(a.dtype):
        # Triton's own would drop a NaN.
        return jnp.where(a != a, a, jnp.where(b != b, b, getattr(lax, op)(a, b)))
    return arrays.elementwise(op, a, b)


def _reduce(monoid: monoids.Monoid, x: Array) -> Array:
    """Along the positions."""
    combine = monoid.combine
    if monoid is monoids.PROD:  # It has no lowering, so multiply the halves.
        while x.shape[1] > 1:
            x = jnp.multiply(*jnp.split(x, 2, axis=1))
        return x
    if x.dtype == bool:  # Nor have `all` and `any`.
        return _reduce(monoids.MIN if combine == "and" else monoids.MAX, x.astype("int32")) != 0
    if monoid in (monoids.MAX, monoids.MIN) and dtypes.is_float(x.dtype):
        return arrays.float_extreme(x, combine, (1,))[:, None]
    return arrays.REDUCERS[combine](x, (1,))[:, None]


def _elementwise(x: Node, args: Sequence[Array]) -> Array:
    match x.op:
        case "convert" if dtypes.is_float(args[0].dtype) and dtypes.is_integer(x.dtype):
            return jnp.where(args[0] != args[0], 0, args[0]).astype(x.dtype)
        case "convert":
            return args[0].astype(x.dtype)
        case "narrow":
            return args[0].astype(x.param).astype(x.dtype)
        case "bitcast":
            return lax.bitcast_convert_type(args[0], x.dtype)
        case "settle":
            return arrays.settled(args[0])
        case "max" | "min":
            return _combine(x.op, *args)
        case "neg":  # Triton subtracts from zero, which loses the sign of a zero.
            return args[0] * -1
    return arrays.elementwise(x.op, *args)


def evaluate(roots: Sequence[Node], env: Environment, shape: tuple[int, ...]) -> list[Array]:
    """Adds `roots`, and all that they need, to `env`. Folds are over a tile of `shape`."""
    for x in nodes.walk(roots, env):
        if x in env:
            continue
        args = [env[arg] for arg in x.args]
        if x.op == "constant":
            env[x] = constant(x, (1, 1))
        elif x.op == "fold":
            env[x] = _reduce(x.param, jnp.broadcast_to(args[0], shape))
        else:
            env[x] = args[0] if x.op == "field" else _elementwise(x, jnp.broadcast_arrays(*args))
    return [env[root] for root in roots]


def merge(stage: Sequence[Node], a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    """Evaluates each monoid's merge on a row of two states."""
    rows, roots = monoids.merge_of(stage)
    sides: list[Environment] = [dict(zip(rows, state, strict=True)) for state in (a, b)]
    for fold in (x for x in nodes.walk(roots) if x.op == "fold"):
        terms = (evaluate(fold.args, side, a[0].shape)[0] for side in sides)
        sides[0][fold] = sides[1][fold] = _combine(
            fold.param.combine, *jnp.broadcast_arrays(*terms)
        )
    return evaluate(roots, sides[0], a[0].shape)
