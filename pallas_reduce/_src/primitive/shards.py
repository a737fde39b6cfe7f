"""One device's share of a call, and the collectives that tie the shares together."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends import pieces, xla
from pallas_reduce._src.backends.pieces import Runner
from pallas_reduce._src.plan.problem import Problem, Shape
from pallas_reduce._src.primitive.call import Call
from pallas_reduce._src.program import nodes
from pallas_reduce._src.program.graph import Graph, Strictness
from pallas_reduce._src.program.nodes import Node

Names = tuple[Any, ...]


def mesh_axes(spec: Sequence[Any], rank: int) -> list[Names]:
    """For each dimension, the mesh axes that it is cut over."""
    entries = [*spec, *[None] * (rank - len(spec))]
    return [() if e is None else e if isinstance(e, tuple) else (e,) for e in entries]


def _run_trimmed(problem: Problem, known: Mapping[Node, Array], run: Runner) -> list[Array]:
    """Runs a problem without its unread operands, and writes equal results once."""
    graph = problem.graph
    needed = set(graph.nodes)
    inputs = tuple(x for x in graph.inputs if x in needed)
    wanted = list(zip(graph.outputs, problem.results, strict=True))
    distinct = list(dict.fromkeys(wanted))
    trimmed = dataclasses.replace(
        problem,
        graph=dataclasses.replace(graph, inputs=inputs, outputs=tuple(y for y, _ in distinct)),
        operands=tuple(known[x].shape for x in inputs),
        results=tuple(shape for _, shape in distinct),
    )
    results = run(trimmed, [known[x] for x in inputs])
    return [results[distinct.index(result)] for result in wanted]


def _with_global_positions(
    problem: Problem, known: dict[Node, Array], names: Sequence[Names]
) -> Graph:
    """Makes `iota` count along the whole row, not along this device's part of it."""
    graph, shape = problem.graph, problem.shape
    for iota in [x for x in graph.nodes if x.op == "iota"]:
        origin = nodes.placeholder("origin", iota.dtype, is_row=False)
        position, rest, stride, start = origin, iota, 1, jnp.zeros((), iota.dtype)
        for d in reversed(problem.axes):
            is_first = d == problem.axes[0]
            position += (rest if is_first else nodes.apply("rem", rest, shape[d])) * stride
            rest = rest / shape[d]
            if names[d]:
                start += lax.axis_index(names[d]).astype(iota.dtype) * (shape[d] * stride)
            stride *= shape[d] * math.prod(map(lax.axis_size, names[d]))
        known[origin] = start.reshape((1,) * len(shape))
        graph = graph.rewritten(replace={iota: position})
        graph = dataclasses.replace(graph, inputs=(*graph.inputs, origin))
    return graph


def _gather(states: Sequence[Array], names: Names, axis: int) -> list[Array]:
    """Every device's states, in one collective for each width of number among them."""
    words = [x.astype(dtypes.widen(x.dtype) if x.dtype != bool else "int32") for x in states]
    gathered = {}
    for size in sorted({x.dtype.itemsize for x in words}):
        group = [i for i, x in enumerate(words) if x.dtype.itemsize == size]
        packed = jnp.stack([words[i].view(words[group[0]].dtype) for i in group])
        parts = lax.all_gather(packed, names, axis=axis + 1, tiled=True)
        for i, part in zip(group, parts, strict=True):
            gathered[i] = part.view(words[i].dtype).astype(states[i].dtype)
    return [gathered[i] for i in range(len(states))]


def _run_sharded_rows(
    problem: Problem, known: dict[Node, Array], names: Sequence[Names], run: Runner
) -> list[Array]:
    """Each device folds its part of the row. Only per-row states cross between devices."""
    across = tuple(name for d in problem.axes for name in names[d])
    graph = _with_global_positions(problem, known, names)
    merge: Runner = xla.run
    if graph.strictness is Strictness.FUNCTIONS:  # Every step must then take the same back end.
        graph = dataclasses.replace(graph, whole=graph.whole or graph)
        merge = run

    def partial(part: Problem, operands: Sequence[Array]) -> list[Array]:
        return _gather(run(part, operands), across, problem.axes[-1])

    operands = [known[x] for x in graph.inputs]
    return pieces.run_in_pieces(
        dataclasses.replace(problem, graph=graph), operands, partial, merge, run
    )


def run_shard(call: Call, spec: Sequence[Any], run: Runner, *operands: Array) -> list[Array]:
    """Runs this device's share of a call whose space is cut over mesh axes as `spec` says."""
    cuts = mesh_axes(spec, call.space.ndim)

    def local(shape: Shape) -> Shape:
        sizes = zip(shape, cuts, strict=True)
        return tuple(n if n == 1 else n // math.prod(map(lax.axis_size, cut)) for n, cut in sizes)

    names = list(cuts)
    if call.across:
        names[call.axes[0]] = (*call.across, *names[call.axes[0]])
    row_is_cut = any(names[d] for d in call.axes)
    graph, tables = call.program.flattened
    shape, results = local(call.space.shape), tuple(local(t.shape) for t in call.result_types)
    if tables and row_is_cut:
        raise NotImplementedError(
            f"{graph.name}: a custom_jvp function closes over a row-sized array, and the row is"
            " sharded. Pass that array as an argument."
        )
    row = [size if d in call.axes else 1 for d, size in enumerate(shape)]
    known = dict(
        zip(graph.inputs, [*operands, *(jnp.reshape(t, row) for t in tables)], strict=True)
    )

    # Sums over devices come before the one rounding.
    over = [tuple(name for d in dims for name in cuts[d]) for dims in call.summed]
    outputs = tuple(
        dataclasses.replace(y, dtype=dtypes.widen_float(y.dtype)) if axes else y
        for y, axes in zip(graph.outputs, over, strict=True)
    )
    problem = Problem(dataclasses.replace(graph, outputs=outputs), shape, call.axes, (), results)
    if row_is_cut:
        values = _run_sharded_rows(problem, known, names, run)
    else:
        values = _run_trimmed(problem, known, run)
    return [
        lax.psum(value, axes).astype(y.dtype) if axes else value
        for value, axes, y in zip(values, over, graph.outputs, strict=True)
    ]
