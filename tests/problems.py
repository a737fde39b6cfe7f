"""Graphs and problems for the tests that compile nothing."""

import dataclasses
import functools

import jax

from pallas_reduce._src.backends import catalog, planning
from pallas_reduce._src.check.cases import Case
from pallas_reduce._src.explain import report
from pallas_reduce._src.frontend.row_space import Rows
from pallas_reduce._src.frontend.trace_rows import trace_rows
from pallas_reduce._src.ir import nodes
from pallas_reduce._src.ir.graph import Graph, Output
from pallas_reduce._src.plan.hardware import GPUS

LENGTH = 8
_TRACED_SHAPE = (2, 3, 5, 7)


def program_of(fn, *dtypes):
    """`fn` of one row for each dtype, or of one float32 row."""
    rows = [jax.ShapeDtypeStruct((LENGTH,), dtype) for dtype in dtypes or ["float32"]]
    return trace_rows("f", fn, rows, rows, Rows((LENGTH,), (0,), ())).program


def graph_of(fn, *dtypes):
    return program_of(fn, *dtypes).graph


def graph_with(*values):
    """A graph that is built by hand."""
    inputs = tuple(x for x in nodes.walk(values) if x.op == "input")
    return Graph("f", inputs, tuple(Output(y, y.dtype, y.is_row) for y in values))


def operations(graph):
    """In order, without the inputs and the constants."""
    return [x.op for x in graph.nodes if x.op not in ("input", "constant")]


@functools.cache
def _traced(case):
    return [call.problem for call in report.calls_in(case.compute, case.types, "cpu")]


def problems_of(case: Case):
    """The forward and the backward problem. One trace serves every shape of the same rank."""

    def resized(shape):
        return tuple(1 if size == 1 else case.shape[d] for d, size in enumerate(shape))

    def with_sizes(accesses):
        return tuple(dataclasses.replace(x, shape=resized(x.shape)) for x in accesses)

    small = dataclasses.replace(case, shape=_TRACED_SHAPE[: len(case.shape)])
    return [
        dataclasses.replace(
            x, shape=case.shape, operands=with_sizes(x.operands), results=with_sizes(x.results)
        )
        for x in _traced(small)
    ]


def plans_of(case, backend="mosaic", gpu="h100"):
    return [
        planning.make_plan(catalog.BACKENDS[backend], problem, GPUS[gpu])
        for problem in problems_of(case)
    ]
