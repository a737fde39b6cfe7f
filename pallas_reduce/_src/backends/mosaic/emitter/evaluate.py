"""Evaluating graph nodes on the elements that one thread holds."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from pallas_reduce._src.backends.mosaic.emitter import values, words
from pallas_reduce._src.backends.mosaic.emitter.values import Value
from pallas_reduce._src.ir import monoids, nodes
from pallas_reduce._src.ir.nodes import Node

# A scalar is a list of one value.
Environment = dict[Node, list[Value]]
State = list[Value]


def _elementwise(x: Node, *args: Value) -> Value:
    match x.op:
        case "select":
            return values.select(*args)
        case "convert":
            return values.convert(args[0], x.dtype)
        case "bitcast":
            return values.bitcast(args[0], x.dtype)
        case "narrow":
            return values.narrow(args[0], x.param)
        case "mul" if x.param == "unrounded":
            return values.product(*args)
        case "div" if x.is_row and x.dtype.kind == "f":
            return values.quick_quotient(*args)
    return values.apply(x.op, *args)


def broadcast(elements: list[Value], size: int) -> list[Value]:
    return elements * size if len(elements) == 1 else elements


def _fold_groups(group: nodes.Group, elements: list[Value], vector: int) -> list[Value]:
    """A group is part of one vector, or the vectors of some adjacent lanes."""
    combine = functools.partial(values.apply, group.combine)
    own = min(group.size, vector)
    folded = []
    for at in range(0, len(elements), own):
        total = functools.reduce(combine, map(values.rounded, elements[at : at + own]))
        for bit in range((group.size // own).bit_length() - 1):
            total = combine(total, words.butterfly(total, 1 << bit))
        folded += [total] * own
    return folded


def scaled_sum(terms: list[Value], scales: list[Value], vector: int) -> Value:
    """The sum of their products, where each vector of terms has one scale."""

    def total(parts: Iterable[Value]) -> Value:
        first, *rest = parts
        return functools.reduce(operator.add, rest, values.rounded(first))

    starts = range(0, len(terms), vector)
    return total(values.product(total(terms[at : at + vector]), scales[at]) for at in starts)


def evaluate(
    roots: Sequence[Node],
    env: Environment,
    size: int = 1,
    masks: Sequence[int] = (),
    vector: int = 1,
) -> list[list[Value]]:
    """Adds `roots`, and all that they need, to `env`.

    A fold covers this thread's `size` elements, and then those of the lanes that `masks` reach.
    Each `vector` of the elements are neighbours.
    """
    for x in nodes.walk(roots, env):
        if x in env:
            continue
        args = [env[arg] for arg in x.args]
        if x.op == "constant":
            env[x] = [values.constant(x.param, x.dtype)]
        elif x.op in ("field", "lookup"):
            env[x] = args[0]
        elif x.op == "fold":
            combine = functools.partial(values.apply, x.param.combine)
            first, *rest = broadcast(args[0], size)
            total = functools.reduce(combine, rest, values.rounded(first))
            for mask in masks:
                total = combine(total, words.butterfly(total, mask))
            env[x] = [total]
        elif x.op == "group":
            env[x] = _fold_groups(x.param, broadcast(args[0], size), vector)
        else:
            columns = zip(*(broadcast(arg, size if x.is_row else 1) for arg in args), strict=True)
            env[x] = [_elementwise(x, *column) for column in columns]
    return [env[root] for root in roots]


def identity(stage: Sequence[Node]) -> State:
    return [values.constant(x.param, x.dtype) for x in monoids.identity_of(stage)]


def merge(stage: Sequence[Node], states: Sequence[State], masks: Sequence[int] = ()) -> State:
    """The joint state of `states`, in this thread and in the lanes that `masks` reach."""
    if len(states) == 1 and not masks:
        return states[0]
    rows, roots = monoids.merge_of(stage)
    env = {row: [state[i] for state in states] for i, row in enumerate(rows)}
    return [value for (value,) in evaluate(roots, env, len(states), masks)]
