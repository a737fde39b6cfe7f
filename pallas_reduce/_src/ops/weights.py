"""Checking the operands of `gemv`, and reshaping them so that they broadcast together."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from jax import Array, lax

from pallas_reduce._src import arguments, dtypes

Shape = tuple[Any, ...]


def _check_dtypes(
    name: str, w: Array, x: Array, scales: Array | None, zero_points: Array | None
) -> None:
    if not dtypes.is_float(x.dtype):
        raise TypeError(f"{name}: x must hold floats, but has dtype {x.dtype}.")
    for argument, y in (("w", w), ("zero_points", zero_points)):
        if y is not None and not (dtypes.is_float(y.dtype) or dtypes.is_integer(y.dtype)):
            raise TypeError(
                f"{name}: {argument} must hold floats or integers, but has dtype {y.dtype}."
            )
    if scales is None and not dtypes.is_float(w.dtype):
        raise TypeError(f"{name}: w has dtype {w.dtype}, so it needs scales.")
    is_narrow_float = dtypes.is_float(w.dtype) and w.dtype.itemsize == 1
    if scales is not None and scales.dtype == np.uint8 and is_narrow_float:
        raise TypeError(
            f"{name}: scales has dtype uint8 beside {w.dtype} weights. Checkpoints store exponents"
            " that way: pass scales.view(jnp.float8_e8m0fnu). If they are plain factors, convert"
            " them to float32."
        )
    if zero_points is not None and (scales is None or zero_points.shape != scales.shape):
        theirs = "there are none" if scales is None else f"those have shape {scales.shape}"
        raise ValueError(
            f"{name}: zero_points has shape {zero_points.shape}."
            f" It needs that of scales, but {theirs}."
        )


def _choices(name: str, x: Array, index: Array) -> Shape:
    """The index's own last axis, if it has one."""
    if not dtypes.is_integer(index.dtype):
        raise TypeError(f"{name}: index must hold integers, but has dtype {index.dtype}.")
    batch = x.shape[:-1]
    if batch not in (index.shape, index.shape[:-1]):
        raise ValueError(
            f"{name}: index has shape {index.shape}, but needs that of x less its last axis,"
            f" {batch}, or one more axis after that."
        )
    return index.shape[len(batch) :]


def _of_one_expert(name: str, argument: str, x: Array, experts: Shape) -> Shape:
    if x.shape[: len(experts)] != experts:
        raise ValueError(
            f"{name}: {argument} has shape {x.shape}. With index, it needs a leading axis of"
            f" {experts[0]} experts, as w has."
        )
    return x.shape[len(experts) :]


def _blocks(
    name: str, shape: Shape, rows: int, length: int, *, transposed: bool
) -> tuple[int, int]:
    """How many blocks one expert's scales stand for, along M and along K."""
    if shape in ((), (rows,)):
        return (rows if shape else 1), 1
    wanted = "[K / b, M / a]" if transposed else "[M / a, K / b]"
    if len(shape) == 2:
        blocks, groups = shape[::-1] if transposed else shape
        if groups == 0 or length % groups:
            raise ValueError(
                f"{name}: scales has {groups} groups per row, which do not divide K = {length}."
                f" Its shape must be {wanted}."
            )
        if blocks == rows or (blocks and rows % blocks == 0):
            return blocks, groups
    raise ValueError(
        f"{name}: scales has shape {shape}, but needs (), ({rows},), or {wanted} with M = {rows}."
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """The call's dimensions are the experts, the batch, the choices, and then those of a matrix.

    A matrix is `[M / a, a, K / b, b]`, or with `transposed` `[K / b, b, M / a, a]`.

    Attributes:
      table: `(experts,)`, or empty if there is no index.
      own_choices: `(J,)`, or empty.
      blocks, groups: the scales along M and along K.
    """

    table: Shape
    batch: Shape
    own_choices: Shape
    rows: int
    length: int
    blocks: int
    groups: int
    transposed: bool

    @classmethod
    def of(
        cls,
        name: str,
        w: Array,
        x: Array,
        scales: Array | None,
        zero_points: Array | None,
        bias: Array | None,
        index: Array | None,
        *,
        transposed: bool,
    ) -> Layout:
        rank = 2 if index is None else 3
        if w.ndim != rank or x.ndim == 0 or x.shape[-1] != w.shape[-2 if transposed else -1]:
            wanted = ("" if index is None else "experts, ") + ("K, M" if transposed else "M, K")
            raise ValueError(
                f"{name}: w has shape {w.shape} and x has shape {x.shape}."
                f" They must be [{wanted}] and [..., K]."
            )
        _check_dtypes(name, w, x, scales, zero_points)
        table = w.shape[:-2]
        if table == (0,):
            raise ValueError(f"{name}: w has shape {w.shape}, so there is no expert to choose.")
        rows = w.shape[-1 if transposed else -2]
        length = x.shape[-1]
        choices = () if index is None else _choices(name, x, index)
        shape = () if scales is None else _of_one_expert(name, "scales", scales, table)
        blocks, groups = _blocks(name, shape, rows, length, transposed=transposed)
        layout = cls(table, x.shape[:-1], choices, rows, length, blocks, groups, transposed)
        if bias is not None:
            shape = _of_one_expert(name, "bias", bias, table)
            if not arguments.broadcasts_to(shape, layout.result_shape):
                raise ValueError(
                    f"{name}: bias has shape {bias.shape}, which does not broadcast to"
                    f" {(*table, *layout.result_shape)}."
                )
        return layout

    @property
    def experts(self) -> int:
        return self.table[0]

    @property
    def result_shape(self) -> Shape:
        return (*self.batch, *self.own_choices, self.rows)

    @property
    def _rows(self) -> Shape:
        """M, in blocks only if there are several of several rows."""
        return (
            (self.rows,)
            if self.blocks in (1, self.rows)
            else (self.blocks, self.rows // self.blocks)
        )

    @property
    def _length(self) -> Shape:
        return self.groups, self.length // self.groups

    @property
    def axes(self) -> tuple[int, int]:
        first = len(self.table) + len(self.result_shape) - 1
        first += 0 if self.transposed else len(self._rows)
        return first, first + 1

    def _placed(
        self, x: Array, table: Shape = (), outer: Shape = (), rows: Shape = (), length: Shape = ()
    ) -> Array:
        """Each of these is filled up with ones at its end."""

        def filled(sizes: Shape, like: Shape) -> Shape:
            return (*sizes, *(1,) * (len(like) - len(sizes)))

        matrix = [filled(rows, self._rows), filled(length, self._length)]
        first, second = matrix[::-1] if self.transposed else matrix
        return x.reshape(
            *filled(table, self.table), *filled(outer, self.result_shape[:-1]), *first, *second
        )

    def weights(self, w: Array) -> Array:
        return self._placed(w, self.table, rows=self._rows, length=self._length)

    def vectors(self, x: Array) -> Array:
        return self._placed(x, outer=self.batch, length=self._length)

    def per_block(self, x: Array | None) -> Array | None:
        if x is None:
            return None
        return self._placed(x, self.table, rows=(self.blocks,), length=(self.groups,))

    def per_result(self, x: Array | None) -> Array | None:
        if x is None:
            return None
        missing = len(self.table) + len(self.result_shape) - x.ndim
        x = lax.expand_dims(x, range(len(self.table), len(self.table) + missing))
        rows = () if x.shape[-1] == 1 else self._rows
        return self._placed(x, self.table, x.shape[len(self.table) : -1], rows)

    def choices(self, index: Array) -> Array:
        return self._placed(index, outer=index.shape)
