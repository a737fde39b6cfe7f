"""The closed set of reductions. Each may be cut anywhere along the row and put together again.

An elementary monoid is one binary operation, which back ends implement. The others are formulas
over elementary ones, so a thread, a warp, a cluster and a mesh all share one definition.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from pallas_reduce._src.ir import dtypes
from pallas_reduce._src.ir.nodes import (
    Node,
    apply,
    compare,
    constant,
    convert,
    node,
    placeholder,
    product,
    select,
)

State = tuple[Node, ...]
EVERY = constant(True, dtypes.BOOL)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Monoid:
    """A reduction whose partial states can be merged.

    Attributes:
      identity: maps the dtypes of the state's fields to the state of no values.
      state_of: maps a row that says which positions count, and the operands, to their state.
      merge: maps a row of states to their joint state.
      combine: the binary operation of an elementary monoid.
      folds_its_states: whether states are operands too, and their fold is their merge. The identity
        is then an operand that does not count. Without this, `Logits` are folded in whole rows.
      is_idempotent: whether a value may be folded twice, so that pieces of a row may overlap.
    """

    name: str
    identity: Callable[..., tuple[float, ...]]
    state_of: Callable[..., State]
    merge: Callable[..., State]
    combine: str | None = None
    folds_its_states: bool = False
    is_idempotent: bool = False

    def __repr__(self) -> str:
        return self.name


def fields(folded: Node) -> State:
    """The parts of a fold's state."""
    monoid = folded.param
    like = folded.args if monoid.combine else monoid.state_of(EVERY, *folded.args)
    return tuple(node("field", x.dtype, (folded,), i) for i, x in enumerate(like))


def fold(monoid: Monoid, args: Sequence[Node]) -> State:
    return fields(node("fold", args[0].dtype, args, monoid))


def over(monoid: Monoid, x: Node) -> Node:
    return fold(monoid, [x])[0]


def _elementary(name: str, combine: str, identity: Callable[[np.dtype], float]) -> Monoid:
    monoid: Monoid = Monoid(
        name,
        identity=lambda dtype: (identity(dtype),),
        state_of=lambda counts, x: (over(monoid, select(counts, x, identity(x.dtype))),),
        merge=lambda x: (over(monoid, x),),
        combine=combine,
        folds_its_states=True,
        is_idempotent=combine in ("max", "min", "and", "or"),
    )
    return monoid


SUM = _elementary("sum", "add", lambda _: 0)
PROD = _elementary("prod", "mul", lambda _: 1)
MAX = _elementary("max", "max", dtypes.lowest)
MIN = _elementary("min", "min", dtypes.highest)
ALL = _elementary("all", "and", lambda _: True)
ANY = _elementary("any", "or", lambda _: False)
# A maximum that only serves as a shift, so it may miss a NaN or the sign of a zero.
PEAK = _elementary("peak", "max", dtypes.lowest)


def shift(peak: Node) -> Node:
    """The nearest finite number: subtracting -inf from a run of -inf would make NaN.

    A select would do too, but keeps XLA's CPU compiler from fusing a softmax.
    """
    largest = float(np.finfo(peak.dtype).max)
    return apply("min", apply("max", peak, -largest), largest)


def _sumexp_merge(x: Node, weight: Node | None) -> State:
    real = apply("real", x, dtype=dtypes.real(x.dtype)) if dtypes.is_complex(x.dtype) else x
    peak = over(PEAK, real)
    terms = apply("exp", x - convert(shift(peak), x.dtype))
    if weight is not None:
        terms = product(convert(terms, weight.dtype), weight)
    return peak, over(SUM, terms)


def _sumexp_state(counts: Node, x: Node, weight: Node | None = None) -> State:
    if weight is not None:
        weight = select(counts, weight, 0)
        counts = compare("ne", weight, 0)
    return _sumexp_merge(select(counts, x, -np.inf), weight)


# (peak, sum of weight * exp(x - peak)), with the peak clamped to finite numbers in the exponent.
SUMEXP = Monoid(
    "max_sumexp", lambda *_: (-np.inf, 0), _sumexp_state, _sumexp_merge, folds_its_states=True
)


def _share(count: Node) -> Node:
    return 1 / apply("max", count, 1)


def _moments_state(counts: Node, x: Node, mask: Node = EVERY) -> State:
    counts = select(counts, mask, False) if mask is not EVERY else counts
    count = over(SUM, convert(counts, x.dtype))
    mean = over(SUM, select(counts, x, 0)) * _share(count)
    deviation = select(counts, x - mean, 0)
    return count, mean, over(SUM, product(deviation, deviation))


def _moments_merge(counts: Node, means: Node, squares: Node) -> State:
    count = over(SUM, counts)
    mean = over(SUM, product(counts, means)) * _share(count)
    gap = means - mean
    # In this order an empty part adds 0, even where the square of its gap would overflow.
    return count, mean, over(SUM, product(counts * gap, gap) + squares)


# (count, mean, sum of squared deviations) of the values that an optional mask keeps.
MOMENTS = Monoid("moments", lambda *_: (0, 0, 0), _moments_state, _moments_merge)


def _shifted_moments_state(counts: Node, x: Node, mask: Node = EVERY) -> State:
    pivot = over(PEAK, select(counts, select(mask, x, -np.inf), -np.inf))
    return pivot, *_moments_state(counts, x - shift(pivot), mask)


def _shifted_moments_merge(pivots: Node, counts: Node, means: Node, squares: Node) -> State:
    pivot = over(PEAK, pivots)
    moved = select(counts > 0, (shift(pivots) - shift(pivot)) + means, 0)
    return pivot, *_moments_merge(counts, moved, squares)


# (peak, moments of x - peak). Rounding the mean then costs nothing however large it is, and the
# squared deviations of a constant row are exactly zero.
SHIFTED_MOMENTS = Monoid(
    "shifted_moments", lambda *_: (-np.inf, 0, 0, 0), _shifted_moments_state, _shifted_moments_merge
)


def _first_extreme(name: str, extreme: Monoid) -> Monoid:
    def merge(x: Node, index: Node) -> State:
        best = over(extreme, x)
        wins = compare("eq", x, best)
        if dtypes.is_float(x.dtype):
            wins = wins | compare("ne", x, x)
        return best, over(MIN, select(wins, index, dtypes.highest(index.dtype)))

    def identity(value: np.dtype, index: np.dtype) -> tuple[float, ...]:
        return *extreme.identity(value), dtypes.highest(index)

    def state_of(counts: Node, x: Node, index: Node) -> State:
        worst, last = identity(x.dtype, index.dtype)
        return merge(select(counts, x, worst), select(counts, index, last))

    return Monoid(name, identity, state_of, merge, folds_its_states=True, is_idempotent=True)


# (extreme, its first index), from the values and their indices.
ARGMAX = _first_extreme("argmax", MAX)
ARGMIN = _first_extreme("argmin", MIN)


def identity_of(stage: Sequence[Node]) -> list[Node]:
    """The state of no values, for several folds."""
    state: list[Node] = []
    for folded in stage:
        types = [field.dtype for field in fields(folded)]
        state += map(constant, folded.param.identity(*types), types)
    return state


def merge_of(stage: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Placeholders for a row of the folds' states, and the joint state in terms of them."""
    rows: list[Node] = []
    joint: list[Node] = []
    for folded in stage:
        state = enumerate(fields(folded), len(rows))
        own = [placeholder(("state", i), field.dtype, is_row=True) for i, field in state]
        rows = rows + own
        joint = [*joint, *folded.param.merge(*own)]
    return rows, joint
