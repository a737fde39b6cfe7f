"""A cluster as a function of one row. It is plain data, so equal clusters are traced once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from pallas_reduce._src.accelerate import checks
from pallas_reduce._src.frontend.map_rows import widen
from pallas_reduce._src.ir import dtypes, vocabulary
from pallas_reduce._src.jaxprs import evaluation
from pallas_reduce._src.program import keys, picks
from pallas_reduce._src.program.program import Program

_TESTS = vocabulary.COMPARISONS | set("ceil floor is_finite rem round sign".split())


@dataclasses.dataclass(frozen=True)
class Operand:
    index: int


@dataclasses.dataclass(frozen=True)
class Constant:
    """As bytes, which tell -0.0 from 0.0 and match NaN with itself."""

    value: bytes


@dataclasses.dataclass(frozen=True)
class Positions:
    size: int


@dataclasses.dataclass(frozen=True)
class Slice:
    """Of an array of `size` values."""

    size: int
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Join:
    sizes: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Draw:
    """Random words, as the key draws them for the whole array."""

    size: int


@dataclasses.dataclass(frozen=True)
class Cast:
    """It always rounds. Other actions do so only where `_decisive_steps` says."""


@dataclasses.dataclass(frozen=True)
class Map:
    primitive: Primitive
    params: tuple[tuple[str, Hashable], ...] = ()


@dataclasses.dataclass(frozen=True)
class Reduce:
    """`name` is that of a function in `lax`."""

    name: str


@dataclasses.dataclass(frozen=True)
class Dot:
    pass


@dataclasses.dataclass(frozen=True)
class Pick:
    """One value of the row. `fill` is what an index out of range gives, in that mode."""

    mode: lax.GatherScatterMode
    fill: bytes | None


@dataclasses.dataclass(frozen=True)
class Inline:
    """A call of ours. Its value is the list of its results."""

    program: Program


@dataclasses.dataclass(frozen=True)
class Field:
    index: int


@dataclasses.dataclass(frozen=True)
class Rule:
    """A `custom_jvp` function. `jvp` maps its operands and their tangents to both results."""

    body: Recipe
    jvp: Recipe


@dataclasses.dataclass(frozen=True)
class Recursion:
    """A rule calls its own function. `depth` counts the rules that lie around that one."""

    depth: int


Action = (
    Operand
    | Constant
    | Positions
    | Slice
    | Join
    | Draw
    | Cast
    | Map
    | Reduce
    | Dot
    | Pick
    | Inline
    | Field
    | Rule
    | Recursion
)


@dataclasses.dataclass(frozen=True)
class Step:
    """`args` are earlier steps. The value may be float32 where `dtype` has 16 bits."""

    action: Action
    args: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Each result is a step, and how many values it has along the row, or 0 for a scalar."""

    length: int
    steps: tuple[Step, ...]
    results: tuple[tuple[int, int], ...]


def _scalar(value: bytes, dtype: np.dtype) -> Array:
    return jnp.asarray(np.frombuffer(value, dtype)[0])


def _reduce(name: str, row: Array, dtype: np.dtype) -> Array:
    if name in ("argmax", "argmin"):
        return getattr(lax, name)(row, 0, dtype)
    return getattr(lax, name)(row, (0,))


def _pick(how: Pick, row: Array, index: Array, dtype: np.dtype) -> Array:
    fill = None if how.fill is None else widen(_scalar(how.fill, dtype))
    return picks.gathered(row, checks.as_index(index, row.size), how.mode, fill)


def _with_rule(rule: Rule, around: Sequence[Callable[..., Array]]) -> Callable[..., Array]:
    @jax.custom_jvp
    def function(*args: Array) -> Array:
        return run(rule.body, args, around)[0]

    @function.defjvp
    def jvp(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        moving = [t for x, t in zip(args, tangents, strict=True) if dtypes.is_float(x.dtype)]
        value, tangent = run(rule.jvp, [*args, *moving], [*around, function])
        return value, tangent

    return function


def _decides(step: Step) -> bool:
    """Whether the last bit of an argument, or its overflow, can change the result altogether."""
    match step.action:
        case Map(primitive):
            return primitive.name in _TESTS
        case Reduce(name):
            return name not in ("reduce_sum", "reduce_prod")
        case Cast():
            return not dtypes.is_float(step.dtype)
        case Rule(body):
            return any(map(_decides, body.steps))
    return False


def _decisive_steps(recipe: Recipe) -> set[int]:
    """The steps that lead to a comparison, a test or an extreme. They round as they are written.

    In float32, a 16-bit row would differ from its own rounded maximum, and a value that overflows
    when it is stored would pass `isfinite`.
    """
    found: set[int] = set()
    for i, step in reversed(list(enumerate(recipe.steps))):
        if i in found or _decides(step):
            found.update(step.args)
    return found


class _Run:
    def __init__(
        self, recipe: Recipe, operands: Sequence[Array], around: Sequence[Callable[..., Array]]
    ) -> None:
        self.recipe = recipe
        self.operands = operands
        self.around = around
        self.values: list[Any] = []
        self.widened: dict[int, Array] = {}

    def wide(self, i: int) -> Array:
        """Each value is widened once, so that its cotangents add up in float32."""
        if i not in self.widened:
            self.widened[i] = widen(self.values[i])
        return self.widened[i]

    def row(self, i: int, size: int = 0) -> Array:
        return jnp.broadcast_to(self.wide(i), (size or self.recipe.length,))

    def exact(self, i: int) -> Array:
        return self.values[i].astype(self.recipe.steps[i].dtype)

    def call(self, action: Inline | Rule | Recursion, args: Sequence[int]) -> Any:
        given = [self.exact(i) for i in args]
        if isinstance(action, Rule):
            return _with_rule(action, self.around)(*given)
        if isinstance(action, Recursion):
            return self.around[action.depth](*given)
        closed = action.program.closed
        pairs = zip(given, closed.in_avals, strict=True)
        given = [
            jnp.broadcast_to(x, (a.size,) if a.shape else ()).reshape(a.shape) for x, a in pairs
        ]
        results = evaluation.call(closed, checks.entering(given), keys.with_fixed_counters)
        return [jnp.squeeze(y) for y in checks.leaving(results)]

    def made(self, action: Positions | Slice | Join | Draw, step: Step) -> Array:
        match action:
            case Slice(size, start, stop):
                return self.row(step.args[0], size)[start:stop]
            case Join(sizes):
                return jnp.concatenate(list(map(self.row, step.args, sizes)))
            case Draw(size):
                return jax.random.bits(self.values[step.args[0]], (size,), step.dtype)
        return lax.iota(step.dtype, action.size)

    def compute(self, step: Step) -> Any:
        args = step.args
        match step.action:
            case Operand(index):
                return self.operands[index]
            case Constant(value):
                return _scalar(value, step.dtype)
            case Positions() | Slice() | Join() | Draw():
                return self.made(step.action, step)
            case Cast():
                is_same = self.values[args[0]].dtype == step.dtype
                return self.values[args[0]] if is_same else self.wide(args[0]).astype(step.dtype)
            case Map(primitive, params):
                return primitive.bind(*jnp.broadcast_arrays(*map(self.wide, args)), **dict(params))
            case Reduce(name):
                return _reduce(name, self.row(args[0]), step.dtype)
            case Dot():
                return jnp.sum(self.row(args[0]) * self.row(args[1]))
            case Pick():
                return _pick(step.action, self.row(args[0]), self.values[args[1]], step.dtype)
            case Field(index):
                return self.values[args[0]][index]
        return self.call(step.action, args)


def run(
    recipe: Recipe, operands: Sequence[Array], around: Sequence[Callable[..., Array]] = ()
) -> list[Array]:
    """The results for one row. `around` are the functions whose rules are running."""
    state = _Run(recipe, operands, around)
    decisive = _decisive_steps(recipe)
    for i, step in enumerate(recipe.steps):
        value = state.compute(step)
        is_too_exact = dtypes.widen_float(step.dtype) != step.dtype and i in decisive
        state.values.append(value.astype(step.dtype) if is_too_exact else value)
    return [jnp.broadcast_to(state.exact(i), (size,) if size else ()) for i, size in recipe.results]
