"""The matrix-vector product of decoding, with quantized weights, experts and an epilogue."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from pallas_reduce._src import arguments, dtypes, weak_cache
from pallas_reduce._src.map_rows import map_rows
from pallas_reduce._src.operation import operation
from pallas_reduce._src.ops.rows import Row, cast
from pallas_reduce._src.ops.weights import Layout
from pallas_reduce._src.program.jaxprs import interleave, negate, those_where
from pallas_reduce._src.program.tables import looked_up

Epilogue = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class _Product:
    """Its operands are w, x, the scales, the bias, the zero points and the index, or None."""

    name: str
    layout: Layout
    epilogue: Epilogue | None

    def _row(
        self,
        w: Row,
        x: Row,
        scale: Row | None,
        bias: Array | None,
        zero_point: Row | None,
        index: Array | None,
        *,
        looks_up: bool,
    ) -> Array:
        if index is not None and looks_up:
            number = lax.clamp(np.int32(0), index.reshape(()), np.int32(self.layout.experts - 1))
            w = looked_up(w, number)
            scale, bias, zero_point = (
                None if y is None else looked_up(y, number) for y in (scale, bias, zero_point)
            )
        wide = dtypes.FLOAT64 if dtypes.FLOAT64 in (w.dtype, x.dtype) else dtypes.FLOAT32
        is_grouped = self.layout.groups > 1
        w = jnp.atleast_1d(w).astype(wide)
        if zero_point is not None:
            w -= zero_point.astype(wide)
        if scale is not None and is_grouped:
            w *= cast(scale, wide)
        y = (w * x.astype(wide)).sum()
        if scale is not None and not is_grouped:
            y *= cast(scale, wide)
        if bias is not None:
            y += cast(bias, wide)
        y = y.reshape(())
        if self.epilogue is not None:
            y = jnp.asarray(self.epilogue(y))
            if y.shape:
                raise ValueError(
                    f"gemv: epilogue must map a scalar to a scalar, but gave shape {y.shape}."
                )
        y = cast(y, x.dtype)
        if index is None:
            return y
        index = index.reshape(())
        return jnp.where((index >= 0) & (index < self.layout.experts), y, np.nan)

    def run(self, operands: Sequence[Array | None], *, looks_up: bool = False) -> Array:
        """The operands have been laid out. With `looks_up`, only chosen experts are read."""
        row = functools.partial(self._row, looks_up=looks_up)
        axes = self.layout.axes
        y = map_rows(self.name, row, operands, axes, drop_axes=True, has_tables=looks_up)
        return y.reshape(self.layout.result_shape)

    def _run_on_copies(self, index: Array, w: Array, x: Array, *others: Array | None) -> Array:
        def chosen(table: Array | None) -> Array | None:
            return None if table is None else jnp.take_along_axis(table, index, 0, mode="clip")

        return self.run([chosen(w), x, *map(chosen, others), index])

    def run_with_experts(self, operands: Sequence[Array | None], index: Array) -> Array:
        """A derivative gathers the chosen experts first, and JAX scatters their gradients."""

        @jax.custom_jvp
        def product(operands: Sequence[Array | None], index: Array) -> Array:
            return self.run([*operands, index], looks_up=True)

        def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            given, index = primals
            moves = [t is not None and not isinstance(t, SymbolicZero) for t in tangents[0]]
            fixed = those_where(negate(moves), given)
            return jax.jvp(
                lambda *xs: self._run_on_copies(index, *interleave(moves, xs, fixed)),
                those_where(moves, given),
                those_where(moves, tangents[0]),
            )

        product.defjvp(jvp, symbolic_zeros=True)
        return product(list(operands), index)


def _as_int32(index: Array) -> Array:
    """What does not fit stays out of range."""
    if index.dtype.itemsize > 4:
        index = jnp.clip(index, -1 if dtypes.is_signed(index.dtype) else 0, 2**31 - 1)
    return index.astype(dtypes.INT32)


def _gemv(
    name: str,
    w: Array,
    x: Array,
    scales: Array | None,
    bias: Array | None,
    zero_points: Array | None,
    index: Array | None,
    *,
    transposed: bool,
    epilogue: Epilogue | None = None,
) -> Array:
    x = arguments.as_array(name, "x", x)
    layout = Layout.of(name, w, x, scales, zero_points, bias, index, transposed=transposed)
    operands = [
        layout.weights(w),
        layout.vectors(x),
        layout.per_block(scales),
        layout.per_result(bias),
        layout.per_block(zero_points),
    ]
    product = _Product(name, layout, epilogue)
    if index is None:
        return product.run([*operands, None])
    return product.run_with_experts(operands, layout.choices(_as_int32(index)))


_plain_gemv = operation(_gemv)


@weak_cache.per_function
def _gemv_with(epilogue: Epilogue) -> Callable[..., Array]:
    return operation(functools.partial(_gemv, epilogue=epilogue))


def gemv(
    w: ArrayLike,
    x: ArrayLike,
    *,
    scales: ArrayLike | None = None,
    zero_points: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epilogue: Epilogue | None = None,
    transposed: bool = False,
    index: ArrayLike | None = None,
) -> Array:
    """`epilogue(w[M, K] @ x[..., K] + bias)`, summed in float32 and returned in x's dtype.

    A weight stands for `(w - zero_points) * scales`, and is decoded in the kernel. Several vectors
    share one read of `w`. Quantized weights are never widened whole, however many there are.

    Args:
      w: floats, float8 and float4 too. Integers, such as int8 and uint4, need `scales`.
      scales: `()`, `[M]`, or `[M / a, K / b]` for blocks of `a` by `b` weights. Exponents that a
        checkpoint stores as uint8 must be viewed as `float8_e8m0fnu`.
      zero_points: integers or floats, with the shape of `scales`.
      bias: broadcasts to the result, `[..., M]`.
      epilogue: maps one scalar to one scalar, as `jax.nn.silu` does. Like a static argument of
        `jax.jit`, each new function object is compiled anew. No cache keeps it alive.
      transposed: whether `w` is `[K, M]`, as Flax stores a kernel. 2-D scales are then
        `[K / b, M / a]`.
      index: which expert each vector goes to. `w`, `scales`, `zero_points` and `bias` then have a
        leading axis of experts, and only the chosen ones are read. With shape `x.shape[:-1]` the
        result is `[..., M]`, and with one more axis J it is `[..., J, M]`. An index that is
        negative or too large gives NaN. A derivative copies the chosen experts.

    >>> w = jnp.array([[1, 2], [3, -4]], jnp.int8)
    >>> pr.gemv(w, jnp.ones(2), scales=jnp.array([0.5, 2.0]), epilogue=jax.nn.relu)
    Array([1.5, 0. ], dtype=float32)
    """
    if epilogue is not None and not callable(epilogue):
        raise TypeError(f"gemv: epilogue must be a function, but is a {type(epilogue).__name__}.")
    if not isinstance(transposed, bool | np.bool_):
        raise TypeError(f"gemv: transposed must be a bool, but is {transposed!r}.")
    compiled = _plain_gemv if epilogue is None else _gemv_with(epilogue)
    return compiled("gemv", w, x, scales, bias, zero_points, index, transposed=bool(transposed))
