"""`jax.random` inside a row program: keys become pairs of words, and draws become hashes.

JAX hashes the flat index of each value in the array that is drawn. Here that array has the call's
shape, less the dimensions along which the key varies. So one key draws what it would draw for the
whole array, and a key for each row draws what `vmap` would. A row learns its place from further
operands, which count along the other dimensions. `vmap` and sharding then need no rule.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Primitive

from pallas_reduce._src import compat
from pallas_reduce._src.compat import randomness
from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.ir.dtypes import UINT32
from pallas_reduce._src.jaxprs import evaluation
from pallas_reduce._src.program import picks, planes, refusals, tracing

Words = tuple[Any, Any]
Dims = frozenset[int]

# From two words of a key and two of a counter to two words. With `is_draw`, the counter is a
# position in an array, and is counted anew if the program becomes part of another. `plane` is
# None unless the draw is one of those that `planes.py` makes.
threefry_p = Primitive("threefry")
threefry_p.multiple_results = True


@threefry_p.def_abstract_eval
def _word_types(*words: compat.Aval, is_draw: bool, plane: int | None) -> list[compat.Aval]:
    return [jax.core.ShapedArray(jnp.broadcast_shapes(*(x.shape for x in words)), UINT32)] * 2


@dataclasses.dataclass(frozen=True)
class Grid:
    """The array of all rows. `shape` has the row's whole length, even if devices share it."""

    shape: tuple[compat.Size, ...]
    axes: tuple[int, ...]

    @property
    def counted(self) -> list[int]:
        """The dimensions that get an operand with the row's coordinate."""
        return [d for d, size in enumerate(self.shape) if d not in self.axes and size != 1]


@dataclasses.dataclass(frozen=True)
class _Keys:
    words: Words


def _word(x: Any) -> Array:
    return jnp.asarray(np.uint32(x) if isinstance(x, int) else x).astype(UINT32)


def _hashed(key: Words, counter: Words, *, is_draw: bool, plane: int | None = None) -> Words:
    first, second = threefry_p.bind(*key, *counter, is_draw=is_draw, plane=plane)
    return first, second


def _high_product(a: Array, b: Array) -> Array:
    """The upper word of a product of two words, from products of half words."""
    (a_high, a_low), (b_high, b_low) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def _flat_index(digits: Sequence[tuple[Array, compat.Size]]) -> Words:
    """From coordinates with the sizes of their dimensions. JAX may be without 64-bit types."""
    total = math.prod(size for _, size in digits)
    is_long = not isinstance(total, int) or total > 2**32
    high = _word(0)
    low = digits[0][0] if digits else _word(0)
    for coordinate, size in digits[1:]:
        factor = _word(size)
        following = low * factor + coordinate
        if is_long:
            high = high * factor + _high_product(low, factor) + _word(following < coordinate)
        low = following
    return high, low


def can_draw_with(key: compat.Aval) -> bool:
    """Whether a kernel can draw what JAX draws with this key."""
    return randomness.generator_of(key) == "threefry2x32" and randomness.is_threefry_partitionable()


def _check_generator(name: str, aval: compat.Aval) -> None:
    if dtypes.is_key(aval.dtype) and (generator := randomness.generator_of(aval)) != "threefry2x32":
        raise NotImplementedError(
            f"{name}: a key has the generator {generator!r}, and kernels have only"
            " 'threefry2x32'. Make it with jax.random.key(seed, impl='threefry2x32'), or draw"
            " outside the fused function and pass the numbers in."
        )


class _Translator:
    def __init__(self, name: str, grid: Grid, coordinates: dict[int, Array]) -> None:
        self.name = name
        self.grid = grid
        self.coordinates = coordinates

    def _digits(self, varies: Dims, size: compat.Size) -> Iterator[tuple[Array, compat.Size]]:
        """The coordinates of the values that one row draws."""
        shape = self.grid.shape
        axes = self.grid.axes
        position = lax.iota(UINT32, size)
        is_whole = size == math.prod(shape[d] for d in axes)
        for is_row, run in itertools.groupby(range(len(shape)), axes.__contains__):
            dims = list(run)
            if not is_row:
                counted = (d for d in dims if d in self.coordinates and d not in varies)
                yield from ((self.coordinates[d], shape[d]) for d in counted)
            elif is_whole and size != 1:
                count = math.prod(shape[d] for d in dims)
                later = math.prod(shape[d] for d in axes if d > dims[-1])
                coordinate = position if later == 1 else position // _word(later)
                yield coordinate if axes[0] in dims else coordinate % _word(count), count
            elif size != 1 and axes[-1] in dims:
                yield position, size

    def draw(self, eqn: compat.Equation, key: Words, varies: Dims) -> Words:
        shape = eqn.outvars[0].aval.shape
        plane = eqn.params.get("plane")
        leading = [] if plane is None else [(_word(plane), planes.COUNT)]
        counter = _flat_index([*leading, *self._digits(varies, math.prod(shape))])
        first, second = _hashed(key, counter, is_draw=True, plane=plane)
        return first.reshape(shape), second.reshape(shape)

    def bits(self, eqn: compat.Equation, key: Words, varies: Dims) -> Array:
        first, second = self.draw(eqn, key, varies)
        dtype = eqn.outvars[0].aval.dtype
        if dtype == dtypes.UINT64:
            return first.astype(dtype) << 32 | second.astype(dtype)
        return (first ^ second).astype(dtype)

    def random(self, eqn: compat.Equation, args: list[Any], varies: Dims) -> Any:
        name = eqn.primitive.name
        shape = eqn.outvars[0].aval.shape
        if name == "random_seed":
            seed = jnp.asarray(args[0])
            high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
            return _Keys((_word(high), _word(seed)))
        if name == "random_wrap":
            first, second = picks.unstacked(args[0])
            return _Keys((first.reshape(shape), second.reshape(shape)))
        if name == "random_clone":
            return args[0]
        key = args[0].words
        if name == "random_unwrap":
            return picks.stacked(key).reshape(shape)
        if name == "random_fold_in":
            return _Keys(_hashed(key, (_word(0), _word(args[1])), is_draw=False))
        if key[0].shape:
            raise refusals.refusal(self.name, eqn, "takes several keys", "Write a Python loop.")
        if not randomness.is_threefry_partitionable():
            advice = "Leave jax_threefry_partitionable at its default, True."
            raise refusals.refusal(self.name, eqn, "needs the partitionable generator", advice)
        if name in ("random_bits", "random_plane"):
            return self.bits(eqn, key, varies)
        numbers = lax.iota(UINT32, math.prod(shape)).reshape(shape)
        return _Keys(_hashed(key, (_word(0), numbers), is_draw=False))

    def apply(self, eqn: compat.Equation, args: list[Any], varies: Dims) -> list[Any]:
        """`varies` are the dimensions along which the first two arguments differ."""
        for v in eqn.outvars:
            _check_generator(self.name, v.aval)
        if eqn.primitive.name in tracing.RANDOM:
            return [self.random(eqn, args, varies)]
        if _is_draw(eqn):
            key = jnp.asarray(args[0]), jnp.asarray(args[1])
            return list(self.draw(eqn, key, varies))
        if tracing.has_custom_rule(eqn) and any(map(_is_draw, tracing.equations_in(eqn))):
            raise refusals.refusal(self.name, eqn, "draws random numbers", tracing.DRAW_BEFORE)
        if not any(isinstance(x, _Keys) for x in args):
            return compat.rebind(eqn, args)
        halves = (
            compat.rebind(eqn, [x.words[i] if isinstance(x, _Keys) else x for x in args])
            for i in range(2)
        )
        return [_Keys(words) for words in zip(*halves, strict=True)]


def _is_draw(eqn: compat.Equation) -> bool:
    return eqn.primitive is threefry_p and eqn.params["is_draw"]


def are_in(closed: compat.Jaxpr) -> bool:
    """Whether a program has keys, or the draws of a program that it has taken in."""
    avals: list[compat.Aval] = [v.aval for v in evaluation.all_variables(closed)]
    if any(dtypes.is_key(aval.dtype) for aval in avals):
        return True
    return any(_is_draw(x) for eqn in closed.jaxpr.eqns for x in tracing.equations_in(eqn))


def _as_keys(data: Array, shape: tuple[int, ...]) -> _Keys:
    words = picks.unstacked(data)
    if not shape:
        return _Keys((words[0], words[1]))
    return _Keys((picks.stacked(words[::2]), picks.stacked(words[1::2])))


def translated(name: str, closed: compat.Jaxpr, grid: Grid, varies: Sequence[Dims]) -> compat.Jaxpr:
    """A flat program, with the words of each key operand in one array.

    After its own operands it takes the row's coordinate along each of `grid.counted`.

    Args:
      varies: for each operand, the dimensions along which it differs from row to row.
    """
    jaxpr = closed.jaxpr
    if any(dtypes.is_key(aval.dtype) for aval in closed.out_avals):
        raise TypeError(f"{name}: the function returns a random key. Split keys outside it.")
    dims = dict(zip(jaxpr.invars, varies, strict=True))

    def dims_of(atoms: Sequence[compat.Atom]) -> Dims:
        return frozenset().union(*(dims.get(x, ()) for x in atoms if not isinstance(x, Literal)))

    for eqn in jaxpr.eqns:
        dims.update(dict.fromkeys(eqn.outvars, dims_of(eqn.invars)))
    avals = []
    for aval in closed.in_avals:
        _check_generator(name, aval)
        is_key = dtypes.is_key(aval.dtype)
        avals.append(jax.core.ShapedArray((2 * aval.size,), UINT32) if is_key else aval)

    def run(*args: Array) -> list[Any]:
        coordinates = dict(zip(grid.counted, args[len(avals) :], strict=True))
        translator = _Translator(name, grid, coordinates)
        given = [
            _as_keys(x, aval.shape) if dtypes.is_key(aval.dtype) else x
            for x, aval in zip(args, closed.in_avals, strict=False)
        ]

        def apply(eqn: compat.Equation, values: list[Any]) -> list[Any]:
            return translator.apply(eqn, values, dims_of(eqn.invars[:2]))

        return evaluation.call(closed, given, evaluation.at_its_source(apply))

    coordinate = jax.core.ShapedArray((), UINT32)
    with tracing.precision(tracing.has_64_bits(closed)), compat.unchecked_types():
        return tracing.trace(run, [*avals, *[coordinate] * len(grid.counted)])


def with_fixed_counters(eqn: compat.Equation, args: list[Any]) -> list[Any]:
    """Applies an equation. A draw keeps the counters that its own call gave it."""
    if _is_draw(eqn):
        return threefry_p.bind(*args, is_draw=False, plane=None)
    return compat.rebind(eqn, args)
