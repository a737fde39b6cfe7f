"""From a function of one row to a call of the primitive."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_reduce._src import arguments, compat, config, dtypes
from pallas_reduce._src.arguments import Axis, AxisName
from pallas_reduce._src.primitive.call import Call, common_space, conform
from pallas_reduce._src.primitive.row_map import row_map
from pallas_reduce._src.program import jaxprs, tracing
from pallas_reduce._src.program.fold import is_row
from pallas_reduce._src.program.program import Program


def _broadcast_shape(name: str, operands: Sequence[Array]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*(x.shape for x in operands))
    except (ValueError, TypeError):
        shapes = ", ".join(str(x.shape) for x in operands)
        raise ValueError(
            f"{name}: operands of shapes {shapes} do not broadcast together."
            " A per-row value needs size 1 along the reduced axes."
        ) from None


def _mesh_axes(name: str, axis_name: AxisName, axes: Sequence[int]) -> tuple[Any, ...]:
    names = () if axis_name is None else axis_name if isinstance(axis_name, tuple) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if names and not (axes and set(names) <= set(manual)):
        raise ValueError(
            f"{name}: axis_name {axis_name!r} must name axes of an enclosing shard_map, which here"
            f" are {manual}, and the call must reduce over an axis."
        )
    # Without those types, nothing tells a per-row cotangent from one device's share of it.
    if names and not compat.varying_axes(jax.typeof(lax.axis_index(names))):
        raise ValueError(f"{name}: axis_name needs a shard_map with check_vma=True, the default.")
    return names


def _trace_row(
    name: str, fn: Callable[..., Any], seen: Sequence[jax.ShapeDtypeStruct], length: Any
) -> tuple[Program, list[Any], Any]:
    """The program, the arrays that `fn` closes over, and the structure of its results.

    Closed-over arrays become the program's last operands, so they may be traced and have gradients.
    """
    trees = []

    def flat(*rows: Array) -> list[Array]:
        results, tree = jax.tree.flatten(fn(*rows))
        trees.append(tree)
        return [jnp.asarray(y) for y in results]

    nested = tracing.trace_within_limit(flat, seen, name)
    closed = tracing.inline(nested, name, length, keep_rules=True)
    jaxpr = closed.jaxpr
    for v in jaxpr.constvars:
        if v.aval.shape not in ((), (1,), (length,)):
            raise ValueError(
                f"{name}: the function closes over an array of shape {v.aval.shape}, which is"
                f" neither a row of {length} values nor a scalar. Pass it as an operand."
            )
    captured = list(closed.consts)
    if captured:
        closed = tracing.extract(closed, [*jaxpr.invars, *jaxpr.constvars], jaxpr.outvars)
    return Program(name, closed, length), captured, trees[0]


def map_rows(
    name: str,
    fn: Callable[..., Any],
    operands: Sequence[Array | None],
    axes: tuple[int, ...],
    *,
    axis_name: AxisName = None,
    drop_axes: bool = False,
) -> Any:
    """Maps `fn` over rows, as one call. `fn` gets operands as they are, and None for None.

    Results have the operands' rank, except that `drop_axes` drops `axes` from 0-d results of `fn`.
    """
    present = [x is not None for x in operands]
    arrays = [x for x in operands if x is not None]
    shape, across = _broadcast_shape(name, arrays), _mesh_axes(name, axis_name, axes)
    row_shape = [size if d in axes else 1 for d, size in enumerate(shape)]
    local = math.prod(row_shape)
    length = local * math.prod(map(lax.axis_size, across))

    def as_seen(x: Array) -> jax.ShapeDtypeStruct:
        sizes = [x.shape[d - len(shape)] for d in axes if len(shape) - d <= x.ndim]
        spans = any(size != 1 for size in sizes)
        if local == 1:
            varies = compat.varying_axes(jax.typeof(x)).intersection(across)
            spans = bool(varies) if across else bool(sizes)
        return jax.ShapeDtypeStruct((length,) * spans, x.dtype, weak_type=jax.typeof(x).weak_type)

    def row_fn(*rows: Array) -> Any:
        return fn(*jaxprs.interleave(present, rows, [None] * len(present)))

    program, captured, tree = _trace_row(name, row_fn, [as_seen(x) for x in arrays], length)
    for x in map(jnp.asarray, captured):
        if is_row(x) and across:
            x = lax.dynamic_slice_in_dim(x, lax.axis_index(across) * local, local)
        arrays.append(x.reshape(row_shape if x.size != 1 else ()))
    arrays = [lax.expand_dims(x, range(len(shape) - x.ndim)) for x in arrays]

    space = common_space(name, arrays)
    varying = compat.varying_axes(space).union(across)
    for i, seen in enumerate(program.closed.in_avals):
        if not is_row(seen) and compat.varying_axes(jax.typeof(arrays[i])).intersection(across):
            raise ValueError(f"{name}: a per-row operand must not vary along axis_name {across}.")
        arrays[i] = conform(arrays[i], space, varying if is_row(seen) else varying - set(across))
    results = program.closed.out_avals
    space = compat.with_varying_axes(space, varying)
    call = Call(program, axes, space, ((),) * len(results), config.current_backend(), across)
    mapped = zip(row_map(call, arrays), results, strict=True)
    return tree.unflatten(
        [lax.squeeze(y, axes) if drop_axes and not a.shape else y for y, a in mapped]
    )


def widen(x: Array) -> Array:
    """16-bit floats as float32, and everything else as it is."""
    wide = dtypes.widen_float(x.dtype)
    return x if wide == x.dtype else x.astype(wide)


def _first_float_dtype(operands: Sequence[Array]) -> np.dtype | None:
    floats = (x for x in operands if dtypes.is_float(x.dtype) and not jax.typeof(x).weak_type)
    return next((x.dtype for x in floats), None)


def _asks_for_a_wide_scalar(fn: Callable[..., Any], rows: Sequence[Array], results: Any) -> bool:
    """Whether `fn` gives a float32 scalar even for 16-bit rows. A loss does; a sum does not."""

    def is_wide_scalar(y: Any) -> bool:
        is_wide = dtypes.is_float(y.dtype) and y.dtype.itemsize >= 4 and not y.weak_type
        return is_wide and not is_row(y)

    if not any(is_wide_scalar(jax.typeof(y)) for y in jax.tree.leaves(results)):
        return False
    try:
        narrow = jax.eval_shape(lambda *xs: fn(*xs), *rows)
    except Exception:  # It only has to work on widened rows, and this is only for a warning.
        return False
    return any(map(is_wide_scalar, jax.tree.leaves(narrow)))


@overload
def fuse(
    fn: Callable[..., Any],
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    out_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
) -> Callable[..., Any]: ...


@overload
def fuse(
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    out_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...


def fuse(
    fn: Callable[..., Any] | None = None,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    out_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
) -> Callable[..., Any]:
    """Turns a function of one row into one kernel over all rows, forward and backward.

    The function is written in jax.numpy, with elementwise operations and reductions of the whole
    row. Operands broadcast as in NumPy. It sees those that span `axis` as 1-D rows and the others
    as scalars, with 16-bit floats as float32. Like a jitted function, it is traced once per shape.

    Args:
      fn: maps rows and scalars to a row, a scalar, or any pytree of them.
      axis: the axes that make up a row, flattened in row-major order. None means all of them.
      keepdims: whether scalar results keep those axes, with size 1.
      out_dtype: what float results are rounded to. The default is the first float operand's dtype,
        with one warning if that rounds a float32 scalar, such as a loss.
      axis_name: inside `shard_map`, the mesh axes over which the first of `axis` is sharded.

    >>> @pr.fuse
    ... def l2_normalize(row):
    ...     return row * jax.lax.rsqrt(jnp.sum(row * row))
    >>> l2_normalize(jnp.array([[0.0, 4.0], [-2.0, 0.0]])).round().tolist()
    [[0.0, 1.0], [-1.0, 0.0]]
    """
    if fn is None:
        return functools.partial(
            fuse, axis=axis, keepdims=keepdims, out_dtype=out_dtype, axis_name=axis_name
        )
    if not callable(fn):
        raise TypeError(f"fuse: fn must be a function, but is a {type(fn).__name__}.")
    if out_dtype is not None and not dtypes.is_float(jnp.dtype(out_dtype)):
        raise ValueError(f"fuse: out_dtype must be a float dtype, but is {jnp.dtype(out_dtype)}.")
    row_fn, static_axis = fn, arguments.static_axis("fuse", axis)
    name = getattr(getattr(fn, "func", fn), "__name__", "fuse").replace("<lambda>", "fuse")

    rounds_a_loss = has_warned = False

    def traced(backend: str, *args: Any, **kwargs: Any) -> Any:
        tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs))
        if not leaves:
            raise TypeError(f"{name}: a fused function needs at least one array operand.")
        operands = [jnp.asarray(x) for x in leaves]
        dtype = _first_float_dtype(operands) if out_dtype is None else jnp.dtype(out_dtype)

        def rounded(y: Any) -> Array:
            y = jnp.asarray(y)
            return y.astype(dtype) if dtype is not None and dtypes.is_float(y.dtype) else y

        def apply(*rows: Array) -> Any:
            row_args, row_kwargs = tree.unflatten(rows)
            return row_fn(*row_args, **row_kwargs)

        def of_row(*rows: Array) -> Any:
            nonlocal rounds_a_loss
            results = apply(*map(widen, rows))
            if out_dtype is None and dtype is not None and dtype.itemsize < 4 and not rounds_a_loss:
                rounds_a_loss = _asks_for_a_wide_scalar(apply, rows, results)
            return jax.tree.map(rounded, results)

        axes = arguments.row_axes(name, static_axis, max(x.ndim for x in operands))
        with config.use_backend(backend):
            return map_rows(
                name, of_row, operands, axes, axis_name=axis_name, drop_axes=not keepdims
            )

    compiled = jax.jit(compat.as_one_operation(traced, name), static_argnums=0)

    @functools.wraps(fn)
    def fused(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_warned
        if any(isinstance(x, list) for x in (*args, *kwargs.values())):
            raise TypeError(f"{name}: an operand is a list. Convert it with jnp.asarray.")
        results = compiled(config.current_backend(), *args, **kwargs)
        if rounds_a_loss and not has_warned:
            has_warned = True
            warnings.warn(
                f"{name}: a float32 scalar, such as a loss, is rounded to the dtype of the first"
                " float operand. Pass out_dtype=jnp.float32 to pr.fuse to keep it, or pass that"
                " operand's dtype to round it without this warning.",
                stacklevel=2,
            )
        return results

    return fused
