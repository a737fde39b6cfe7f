"""From a flat jaxpr of one row to a graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jax.extend.core import Literal, Var
from jax.typing import ArrayLike

from pallas_reduce._src import compat, dtypes
from pallas_reduce._src.ir import monoids, nodes, vocabulary
from pallas_reduce._src.ir.graph import Graph, Output
from pallas_reduce._src.ir.nodes import Node
from pallas_reduce._src.program import tracing
from pallas_reduce._src.program.fold import fits_int32, is_row


def _output(value: Node, aval: compat.Aval) -> Output:
    """A last rounding to 16 bits is left to the store, which comes after any sum over rows."""
    if value.op == "convert" and value.args[0].dtype == dtypes.widen_float(value.dtype):
        value = value.args[0]
    return Output(value, aval.dtype, is_row(aval))


def _state_of_one_value(monoid: monoids.Monoid, args: Sequence[Node]) -> Sequence[Node]:
    def without_folds(x: Node, new: list[Node]) -> Node:
        return new[0] if x.op in ("fold", "field") else nodes.rebuild(x, new)

    state = monoid.state_of(monoids.EVERY, *args)
    return nodes.rewrite(state, without_folds, {arg: arg for arg in args})


def _positions(aval: compat.Aval) -> Node:
    if not is_row(aval):
        return nodes.constant(0, aval.dtype)
    index = nodes.node("iota", dtypes.INT32 if fits_int32(aval) else dtypes.INT64, is_row=True)
    return nodes.convert(index, aval.dtype)


def _size(size: compat.Size, dtype: np.dtype) -> Node:
    if isinstance(size, int):
        return nodes.constant(size, dtype)
    return nodes.convert(nodes.node("dimension", dtypes.INT32, (), size), dtype)


def _translate(eqn: compat.Equation, args: list[Node]) -> Sequence[Node]:
    name = eqn.primitive.name
    result = eqn.outvars[0].aval
    if name in tracing.RELABELS:
        return args[:1]
    if name in ("fold", "reduce_sum"):
        monoid = eqn.params.get("monoid", monoids.SUM)
        fold = monoids.fold if is_row(eqn.invars[0].aval) else _state_of_one_value
        return fold(monoid, args)
    if name == "iota":
        return [_positions(result)]
    if name == "dim_as_value":
        return [_size(eqn.params["dim"], result.dtype)]
    return [vocabulary.translate(name, vocabulary.Applied(args, result.dtype, eqn.params))]


def to_graph(name: str, flat: compat.Jaxpr) -> tuple[Graph, list[ArrayLike]]:
    """The graph, and the constant rows that it takes after the jaxpr's own arguments."""
    values: dict[Var, Node] = {}
    arguments = list(flat.jaxpr.invars)
    constant_rows = []
    for v, value in zip(flat.jaxpr.constvars, flat.consts, strict=True):
        if is_row(v.aval):
            arguments.append(v)
            constant_rows.append(value)
        else:
            values[v] = nodes.constant(value, v.aval.dtype)
    for i, v in enumerate(arguments):
        values[v] = nodes.placeholder(i, v.aval.dtype, is_row=is_row(v.aval))

    def read(atom: compat.Atom) -> Node:
        dtype = atom.aval.dtype
        return nodes.constant(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for eqn in flat.jaxpr.eqns:
        results = _translate(eqn, [read(atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    inputs = tuple(values[v] for v in arguments)
    outputs = tuple(_output(read(atom), atom.aval) for atom in flat.jaxpr.outvars)
    return Graph(name, inputs, outputs), constant_rows
