"""The `fuse` decorator."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_reduce._src import arguments, compat, config, dtypes
from pallas_reduce._src.arguments import Axis, AxisName, Operand
from pallas_reduce._src.head.logits import Logits
from pallas_reduce._src.map_logits import has_logits, map_logits
from pallas_reduce._src.map_rows import map_rows, widen
from pallas_reduce._src.program.fold import is_row
from pallas_reduce._src.program.jaxprs import negate, those_where

# One dtype for all float results, or a tree like theirs, in which None keeps a result's dtype.
OutDtype = DTypeLike | Sequence[Any] | dict[Any, Any] | None


def _default_dtype(operands: Sequence[Operand]) -> np.dtype | None:
    """That of the first `Logits`, or else of the first array of floats."""
    logits = (x for x in operands if isinstance(x, Logits))
    floats = (x for x in operands if dtypes.is_float(x.dtype) and not jax.typeof(x).weak_type)
    return next((x.dtype for x in itertools.chain(logits, floats)), None)


def _is_one_dtype(entry: object) -> bool:
    return not isinstance(entry, tuple | list | dict)


def _check_out_dtype(out_dtype: OutDtype) -> None:
    for entry in jax.tree.leaves(out_dtype, is_leaf=_is_one_dtype):
        if entry is not None and not dtypes.is_float(jnp.dtype(entry)):
            raise ValueError(
                f"fuse: out_dtype must be a float dtype, but is {jnp.dtype(entry)}. In a tuple or"
                " a dict, None keeps a result's own dtype."
            )


def _for_each_result(name: str, out_dtype: OutDtype, results: Any) -> list[DTypeLike | None]:
    """An entry stands for all the results under it."""
    tree: Any
    entries, tree = jax.tree.flatten(out_dtype, is_leaf=_is_one_dtype)
    try:
        branches = tree.flatten_up_to(results)
    except ValueError:
        raise ValueError(
            f"{name}: out_dtype has the structure {tree}, which does not match that of the results,"
            f" {jax.tree.structure(results)}."
        ) from None
    pairs = zip(entries, branches, strict=True)
    return [entry for entry, branch in pairs for _ in jax.tree.leaves(branch)]


def _rounded(y: Array, dtype: DTypeLike | None) -> Array:
    return y.astype(dtype) if dtype is not None and dtypes.is_float(y.dtype) else y


def _with_first(tree: Any, first: Array) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [first, *leaves[1:]])


def _asks_for_a_wide_scalar(
    fn: Callable[..., Any], rows: Sequence[compat.Aval], results: Any, is_rounded: Sequence[bool]
) -> bool:
    """Whether `fn` gives a float32 scalar even for 16-bit rows. A loss does; a sum does not."""

    def is_wide_scalar(y: compat.Aval) -> bool:
        is_wide = dtypes.is_float(y.dtype) and y.dtype.itemsize >= 4 and not y.weak_type
        return is_wide and not is_row(y)

    if not any(
        is_wide_scalar(jax.typeof(y)) for y in those_where(is_rounded, jax.tree.leaves(results))
    ):
        return False
    try:
        narrow = jax.eval_shape(lambda *xs: fn(*xs), *rows)
    except Exception:  # It only has to work on widened rows, and this is only for a warning.
        return False
    return any(map(is_wide_scalar, those_where(is_rounded, jax.tree.leaves(narrow))))


@dataclasses.dataclass
class _Fused:
    """A row function with `fuse`'s options, and what tracing it has shown."""

    fn: Callable[..., Any]
    axis: Axis
    keepdims: bool
    out_dtype: OutDtype
    axis_name: AxisName
    total: bool
    rounds_a_loss: bool = False
    has_warned: bool = False

    @property
    def name(self) -> str:
        named = getattr(self.fn, "func", self.fn)  # A `functools.partial` has no name of its own.
        return getattr(named, "__name__", "fuse").replace("<lambda>", "fuse")

    def _operands(self, leaves: Sequence[Any]) -> list[Operand]:
        if not leaves:
            raise TypeError(f"{self.name}: a fused function needs at least one array operand.")
        return [
            arguments.checked_logits(self.name, x) if isinstance(x, Logits) else jnp.asarray(x)
            for x in leaves
        ]

    def _summand(self, results: Any) -> Array:
        """The result that `total` adds up."""
        first = results[0] if isinstance(results, tuple | list) and results else results
        if not isinstance(first, Array | np.ndarray | numbers.Number):
            raise TypeError(
                f"{self.name}: with total=True the function must return a scalar, or a tuple that"
                f" starts with one, but that is a {type(first).__name__}."
            )
        summand = jnp.asarray(first)
        if is_row(summand) or not dtypes.is_float(summand.dtype):
            raise TypeError(
                f"{self.name}: with total=True the first result must be a float scalar, but has"
                f" dtype {summand.dtype} and shape {summand.shape}."
            )
        return widen(summand).reshape(())

    def trace(self, backend: str, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=lambda x: isinstance(x, Logits))
        operands = self._operands(leaves)
        is_default = self.out_dtype is None
        default = _default_dtype(operands) if is_default else None
        may_warn = not self.total and default is not None and default.itemsize < 4
        seen: list[compat.Aval] = []

        def apply(*rows: Array) -> Any:
            row_args, row_kwargs = jax.tree.unflatten(tree, rows)
            return self.fn(*row_args, **row_kwargs)

        def of_row(*rows: Array) -> Any:
            seen.extend(map(jax.typeof, rows))
            return apply(*map(widen, rows))

        def finish(results: Any, quantized: list[bool]) -> Any:
            if may_warn and not self.rounds_a_loss:
                is_rounded = negate(quantized)
                self.rounds_a_loss = _asks_for_a_wide_scalar(apply, seen, results, is_rounded)
            wanted = _for_each_result(self.name, default if is_default else self.out_dtype, results)
            leaves, structure = jax.tree.flatten(results)
            each = zip(leaves, wanted, quantized, strict=True)
            stored = jax.tree.unflatten(
                structure, [y if keeps else _rounded(y, t) for y, t, keeps in each]
            )
            return _with_first(stored, self._summand(results)) if self.total else stored

        axes = arguments.row_axes(self.name, self.axis, max(x.ndim for x in operands))
        mapper: Callable[..., Any] = map_rows
        if has_logits(operands):
            mapper = functools.partial(map_logits, is_total=self.total)
        with config.use_backend(backend):
            results = mapper(
                self.name,
                of_row,
                operands,
                axes,
                axis_name=self.axis_name,
                drop_axes=not self.keepdims,
                finish=finish,
            )
        if not self.total:
            return results
        total = jax.tree.leaves(results)[0].sum()
        dtype = _for_each_result(self.name, self.out_dtype, results)[0]
        return _with_first(lax.stop_gradient(results), _rounded(total, dtype))


@overload
def fuse(
    fn: Callable[..., Any],
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    out_dtype: OutDtype = None,
    axis_name: AxisName = None,
    total: bool = False,
) -> Callable[..., Any]: ...


@overload
def fuse(
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    out_dtype: OutDtype = None,
    axis_name: AxisName = None,
    total: bool = False,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...


def fuse(
    fn: Callable[..., Any] | None = None,
    *,
    axis: Axis = -1,
    keepdims: bool = False,
    out_dtype: OutDtype = None,
    axis_name: AxisName = None,
    total: bool = False,
) -> Callable[..., Any]:
    """Turns a function of one row into one fused call over all rows, forward and backward.

    The function is written in jax.numpy, with elementwise operations, reductions, equal parts of
    the row, and `jax.random`. Operands broadcast as in NumPy. One that varies along `axis` arrives
    as a 1-D row, and any other as a scalar. Narrow floats arrive as float32. Like a jitted
    function, it is traced once per shape. Any operand may be `Logits`; the results must then be
    scalars or stacks of them, and are float32.

    Args:
      fn: maps rows and scalars to a row, a scalar, or any pytree of them.
      axis: the axes that make up a row, flattened in row-major order. None means all of them.
      keepdims: whether scalar results keep those axes, with size 1.
      out_dtype: what float results are rounded to. The default is the first float operand's dtype,
        with one warning if that rounds a float32 scalar, such as a loss. A tuple or a dict gives a
        dtype for each result, and None in it keeps that result's own. The results of `quantize`
        always keep theirs.
      axis_name: inside `shard_map`, the mesh axes that the first reduced axis is sharded over.
      total: whether to sum the first result over all rows, in at least float32. The other results
        then have no gradient. With `Logits`, training takes three matrix products in place of four,
        and holds the weight's gradient in float32.

    >>> @pr.fuse
    ... def l2_normalize(row):
    ...     return row * jax.lax.rsqrt(jnp.sum(row * row))
    >>> l2_normalize(jnp.array([[0.0, 4.0], [-2.0, 0.0]])).round().tolist()
    [[0.0, 1.0], [-1.0, 0.0]]
    """
    if fn is None:
        options = dict(axis=axis, keepdims=keepdims, out_dtype=out_dtype, axis_name=axis_name)
        return functools.partial(fuse, **options, total=total)
    if not callable(fn):
        raise TypeError(f"fuse: fn must be a function, but is a {type(fn).__name__}.")
    _check_out_dtype(out_dtype)
    fused = _Fused(
        fn, arguments.static_axis("fuse", axis), keepdims, out_dtype, axis_name, bool(total)
    )
    trace = compat.as_one_operation(
        lambda *args, **kwargs: fused.trace(*args, **kwargs), fused.name
    )
    compiled = jax.jit(trace, static_argnums=0)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, list) for x in (*args, *kwargs.values())):
            raise TypeError(f"{fused.name}: an operand is a list. Convert it with jnp.asarray.")
        results = compiled(config.current_backend(), *args, **kwargs)
        if fused.rounds_a_loss and not fused.has_warned:
            fused.has_warned = True
            warnings.warn(
                f"{fused.name}: a float32 scalar, such as a loss, is rounded to the dtype of the"
                " first float operand. Pass out_dtype=jnp.float32 to pr.fuse to keep it, or pass"
                " that operand's dtype to round it without this warning.",
                stacklevel=2,
            )
        return results

    return call
