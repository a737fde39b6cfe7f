"""A row program: a jaxpr of one row, whose values are all rows or scalars.

Batch shapes, broadcasting and shardings never enter it, so `vmap` leaves it untouched, and JAX's
own differentiation applies to it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Literal

from pallas_reduce._src import compat, dtypes
from pallas_reduce._src.program import monoids, nodes, powers, strictness, tracing
from pallas_reduce._src.program.fold import fits_int32, is_row
from pallas_reduce._src.program.graph import Graph, Output, Strictness, length_as
from pallas_reduce._src.program.nodes import Node


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A jaxpr of one row.

    Attributes:
      tangents: for a whole JVP, how many of its last operands are tangents.
      origins: the whole JVPs that this program was cut from, the first derivative's first.
    """

    name: str
    closed: compat.Jaxpr
    length: Any
    is_backward: bool = False
    tangents: int = 0
    origins: tuple[Program, ...] = ()
    # Programs derived from this one, so that equal requests hit JAX's caches.
    derived: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def _has_64_bits(self) -> bool:
        return tracing.has_64_bits(self.closed)

    def precision(self) -> AbstractContextManager[Any]:
        """JAX runs a call's rules later, outside any `jax.enable_x64` block that it was made in."""
        return tracing.precision(self._has_64_bits)

    @functools.cached_property
    def flattened(self) -> tuple[Graph, list[Any]]:
        """The graph, and the constant rows that it takes after the program's operands."""
        flat = tracing.inline(self.closed, self.name, self.length, keep_rules=False)
        env: dict[Any, Node] = {}
        arguments, tables = list(flat.jaxpr.invars), []
        for v, value in zip(flat.jaxpr.constvars, flat.consts, strict=True):
            if is_row(v.aval):
                arguments.append(v)
                tables.append(value)
            else:
                env[v] = nodes.constant(value, v.aval.dtype)
        for i, v in enumerate(arguments):
            env[v] = nodes.placeholder(i, v.aval.dtype, is_row=is_row(v.aval))

        def read(atom: Any) -> Node:
            dtype = atom.aval.dtype
            if isinstance(atom, Literal):
                return nodes.constant(atom.val, dtype)
            return env[atom]

        for eqn in flat.jaxpr.eqns:
            values = _translate(eqn, [read(atom) for atom in eqn.invars])
            env.update(zip(eqn.outvars, values, strict=True))
        outputs = tuple(_output(read(atom), atom.aval) for atom in flat.jaxpr.outvars)
        inputs = tuple(env[v] for v in arguments)
        return self._with_strictness(Graph(self.name, inputs, outputs, self.is_backward)), tables

    def _with_strictness(self, graph: Graph) -> Graph:
        if not self.origins:
            count = len(self.closed.in_avals)
            tangents = graph.inputs[count - self.tangents : count]
            return dataclasses.replace(graph, strictness=strictness.strictness_of(graph, tangents))
        # Among equals this takes the first, which the lower derivatives have taken too.
        whole = max((origin.flattened[0] for origin in self.origins), key=lambda g: g.strictness)
        shares_backend = whole.strictness is Strictness.FUNCTIONS
        return dataclasses.replace(
            graph, strictness=whole.strictness, whole=whole if shares_backend else None
        )


def _output(value: Node, aval: compat.Aval) -> Output:
    if value.op == "convert" and value.args[0].dtype == dtypes.widen_float(value.dtype):
        value = value.args[0]
    return Output(value, aval.dtype, is_row(aval))


def _power(x: Node, exponent: int) -> Node:
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent < 2:
        return x if exponent else nodes.constant(1, x.dtype)
    half = _power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _fold(monoid: monoids.Monoid, args: Sequence[Node], over_row: bool) -> Sequence[Node]:
    if over_row:
        return monoids.fold(monoid, args)

    def of_one_value(x: Node, new: list[Node]) -> Node:
        return new[0] if x.op in ("fold", "field") else nodes.rebuild(x, new)

    state = monoid.tile(monoids.EVERY, *args)
    return nodes.rewrite(state, of_one_value, {arg: arg for arg in args})


def _translate(eqn: compat.Equation, args: list[Node]) -> Sequence[Node]:
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if name in tracing.RELABELS:
        return args[:1]
    if name in ("fold", "reduce_sum"):
        return _fold(eqn.params.get("monoid", monoids.SUM), args, is_row(eqn.invars[0].aval))
    if name == "iota" and not is_row(result):
        return [nodes.constant(0, result.dtype)]
    if name == "iota":
        index = nodes.node(
            "iota", dtypes.INT32 if fits_int32(result) else dtypes.INT64, is_row=True
        )
        return [nodes.convert(index, result.dtype)]
    if name == "dim_as_value":
        return [length_as(eqn.params["dim"], result.dtype)]
    return [_elementwise(name, args, result.dtype, eqn.params)]


def _is_log_of_two(x: Node) -> bool:
    wanted = math.log(2)
    if x.op == "log":
        x, wanted = x.args[0], 2
    while x.op == "convert":
        (x,) = x.args
    return x.op == "constant" and bool(x.param == np.asarray(wanted).astype(x.dtype))


def _elementwise(name: str, args: list[Node], dtype: np.dtype, params: Any) -> Node:
    match name:
        case "convert_element_type":
            return nodes.convert(args[0], dtype)
        case "select_n" if args[0].dtype == dtypes.BOOL and len(args) == 3:
            return nodes.select(args[0], args[2], args[1])
        case "select_n":
            which, chosen, *cases = args
            for i, case in enumerate(cases, 1):
                chosen = nodes.select(nodes.apply("ge", which, i), case, chosen)
            return chosen
        case "square" | "integer_pow":
            return _power(args[0], params.get("y", 2))
        case "one_minus_square":
            return (1 - args[0]) * (args[0] + 1)
        case "polynomial":
            return nodes.polynomial(args[0], args[1:])
        case "fma" | "fmuladd":
            return args[0] * args[1] + args[2]
        case "log2":
            return powers.log2(args[0])
        case "div" if args[0].op == "log" and _is_log_of_two(args[1]):  # Older JAX's `log2`.
            return powers.log2(args[0].args[0])
        case "nan_unless_zero":
            return nodes.select(nodes.apply("eq", args[0], 0), args[0], np.nan)
        case "clamp":
            return nodes.apply("min", nodes.apply("max", args[1], args[0]), args[2])
        case "round" if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            name = "round_even"
        case "mul" | "pow":
            args = [nodes.convert(arg, dtype) for arg in args]
    name = {"add_any": "add", "bitcast_convert_type": "bitcast"}.get(name, name)
    return nodes.apply(name, *args, dtype=dtype)
