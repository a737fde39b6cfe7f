"""One device's share of a call, and the collectives that tie the shares together."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from pallas_reduce._src import dtypes
from pallas_reduce._src.backends import execute
from pallas_reduce._src.ir import nodes
from pallas_reduce._src.ir.graph import Output, Strictness
from pallas_reduce._src.plan import split
from pallas_reduce._src.plan.plan import Role
from pallas_reduce._src.plan.problem import Problem, Shape
from pallas_reduce._src.primitive.call import Call

Names = tuple[Hashable, ...]
# The entries of a PartitionSpec.
Spec = Sequence[Hashable | Names | None]
Runner = Callable[[Problem, Sequence[Array]], list[Array]]


def mesh_axes(spec: Spec, rank: int) -> list[Names]:
    """For each dimension, the mesh axes that it is cut over."""
    entries = [*spec, *[None] * (rank - len(spec))]
    return [() if e is None else e if isinstance(e, tuple) else (e,) for e in entries]


def _run_trimmed(problem: Problem, operands: Sequence[Array], run: Runner) -> list[Array]:
    """Runs a problem without its unread operands, and writes equal results once."""
    graph = problem.graph
    needed = set(graph.nodes)
    is_read = [x in needed for x in graph.inputs]
    distinct = list(dict.fromkeys(problem.results))
    trimmed_graph = dataclasses.replace(
        graph,
        inputs=tuple(itertools.compress(graph.inputs, is_read)),
        outputs=tuple(Output(y.node, y.dtype, y.is_row) for y in distinct),
    )
    trimmed = dataclasses.replace(
        problem,
        graph=trimmed_graph,
        operands=tuple(itertools.compress(problem.operands, is_read)),
        results=tuple(distinct),
    )
    results = run(trimmed, list(itertools.compress(operands, is_read)))
    return [results[distinct.index(y)] for y in problem.results]


def _with_global_positions(
    problem: Problem, operands: Sequence[Array], names: Sequence[Names]
) -> tuple[Problem, Sequence[Array]]:
    """Makes `iota` count along the whole row, with this device's first position as an operand."""
    graph = problem.graph
    shape = problem.shape
    iota = next((x for x in graph.nodes if x.op == "iota"), None)
    if iota is None:
        return problem, operands
    origin = nodes.placeholder("origin", iota.dtype, is_row=False)
    position = origin
    rest = iota
    stride = 1
    start = jnp.zeros((), iota.dtype)
    for d in reversed(problem.axes):
        coordinate = rest if d == problem.axes[0] else nodes.apply("rem", rest, shape[d])
        position += coordinate * stride
        rest = rest / shape[d]
        if names[d]:
            start += lax.axis_index(names[d]).astype(iota.dtype) * (shape[d] * stride)
        stride *= shape[d] * math.prod(map(lax.axis_size, names[d]))
    graph = graph.rewritten(replace={iota: position})
    graph = dataclasses.replace(graph, inputs=(*graph.inputs, origin))
    operands = [*operands, start.reshape((1,) * len(shape))]
    result_shapes = [y.shape for y in problem.results]
    return Problem.of(
        graph, shape, problem.axes, [x.shape for x in operands], result_shapes
    ), operands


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
    problem: Problem, operands: Sequence[Array], names: Sequence[Names], run: Runner
) -> list[Array]:
    """Each device folds its piece of the row. Only per-row states cross between devices."""
    across = tuple(name for d in problem.axes for name in names[d])
    problem, operands = _with_global_positions(problem, operands, names)
    graph = problem.graph
    shares_backend = graph.strictness is Strictness.FUNCTIONS
    if shares_backend:
        problem = problem.with_graph(dataclasses.replace(graph, whole=graph.whole or graph))

    def run_phase(role: Role, phase: Problem, arrays: Sequence[Array]) -> list[Array]:
        if role is Role.MERGE and not shares_backend:  # A few values for each row need no kernel.
            return execute.run_without_kernels(phase, arrays)
        results = run(phase, arrays)
        return _gather(results, across, problem.axes[-1]) if role is Role.PARTIAL else results

    return split.in_pieces(problem, operands, run_phase)


def run_shard(call: Call, spec: Spec, run: Runner, *operands: Array) -> list[Array]:
    """Runs this device's share of a call whose space is cut over mesh axes as `spec` says."""
    cuts = mesh_axes(spec, call.space.ndim)

    def local(shape: Shape) -> Shape:
        sizes = zip(shape, cuts, strict=True)
        return tuple(n if n == 1 else n // math.prod(map(lax.axis_size, cut)) for n, cut in sizes)

    names = list(cuts)
    if call.across:
        names[call.axes[0]] = (*call.across, *names[call.axes[0]])
    row_is_cut = any(names[d] for d in call.axes)
    graph, constant_rows = call.program.flattened
    shape = local(call.space.shape)
    results = tuple(local(t.shape) for t in call.result_types)
    if constant_rows and row_is_cut:
        raise NotImplementedError(
            f"{graph.name}: a custom_jvp function closes over a row-sized array, and the row is"
            " sharded. Pass that array as an argument."
        )
    row = [size if d in call.axes else 1 for d, size in enumerate(shape)]
    arrays = [*operands, *(jnp.reshape(values, row) for values in constant_rows)]

    # Sums over devices come before the one rounding.
    over = [tuple(name for d in dims for name in cuts[d]) for dims in call.summed]
    outputs = tuple(
        dataclasses.replace(y, dtype=dtypes.widen_float(y.dtype)) if axes else y
        for y, axes in zip(graph.outputs, over, strict=True)
    )
    wide = dataclasses.replace(graph, outputs=outputs)
    problem = Problem.of(wide, shape, call.axes, [x.shape for x in arrays], results)
    if row_is_cut:
        values = _run_sharded_rows(problem, arrays, names, run)
    else:
        values = _run_trimmed(problem, arrays, run)
    return [
        lax.psum(value, axes).astype(y.dtype) if axes else value
        for value, axes, y in zip(values, over, graph.outputs, strict=True)
    ]
