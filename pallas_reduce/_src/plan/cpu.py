"""The CPU planner: vector widths, pieces and chunks.

What fixes the order of a reduction depends on the program and the row alone. How rows are dealt
out depends on the shape alone, and never on the number of threads.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from pallas_reduce._src import dtypes
from pallas_reduce._src.plan.chunks import Chunks, deal
from pallas_reduce._src.plan.problem import Problem, Shape, cdiv, next_power_of_two, squashed
from pallas_reduce._src.program import monoids

# Several registers wide on any host, which is all the unrolling that the loops need.
_LANES = 32
_LANES_WITH_MANY_FOLDS = 16
# A longer row would leave the L2 cache between sweeps, and a lone one would use one core.
_LONGEST_ROW, _ROW_PIECE = 2**17, 2**15
# Columns are folded in tiles whose states stay on the stack. Their sums are not blocked, so this
# length also bounds the rounding error.
_LONGEST_COLUMN, _COLUMN_PIECE, _COLUMN_TILE = 256, 64, 2048
_STACK_BYTES = 2**18
# Handing work to another thread costs about as much as this many elements.
_CHUNK_ELEMENTS = 2**16
# What a tuned plan may set. `lanes` is the unroll factor, and `chunk` is in elements.
OPTIONS: dict[str, tuple[Any, ...]] = {
    "lanes": (16, 32, 64, 8),
    "chunk": (2**18, 2**14, 2**20, 2**16, 2**22),
    "keep": (False, True),
}


@dataclasses.dataclass(frozen=True)
class CpuPlan:
    """An item of work is a row, or a tile of columns, or one piece of either.

    Attributes:
      tile: the adjacent columns in an item, or 0 for rows along the last axis.
      axis: the reduced dimension that pieces cut.
      piece: their extent along it, or 0 if rows are whole.
      boxes: how items are dealt out to the chunks that threads claim.
      keeps: whether costly rows wait in the cache between sweeps, or are computed again.
    """

    lanes: int
    tile: int
    axis: int
    piece: int
    pieces: int
    boxes: Chunks
    passes: int
    keeps: bool

    @property
    def chunks(self) -> int:
        return math.prod(self.boxes.runs)

    @property
    def schedule(self) -> str:
        return "split" if self.piece else "column" if self.tile else "row"

    def __str__(self) -> str:
        pieces = f", {self.pieces} pieces" * (self.pieces > 1)
        return f"vectors of {self.lanes}, {self.chunks} chunks{pieces}"


def is_plain_column_sum(problem: Problem) -> bool:
    """One sum down long float32 columns, applied back to them: a kernel has nothing to save."""
    graph = problem.graph
    folds = [x.param for stage in graph.stages for x in stage]
    is_plain = all(x.dtype == dtypes.FLOAT32 and x.op != "exp" for x in graph.nodes if x.is_row)
    is_long = problem.is_columnar and problem.length > _LONGEST_COLUMN
    return (
        is_long
        and is_plain
        and folds == [monoids.SUM]
        and bool(graph.reread)
        and not graph.is_backward
    )


def _item(problem: Problem, tile: int, axis: int, piece: int) -> Shape:
    extents = list(squashed(problem.shape, problem.kept))
    if tile:
        extents[-1] = tile
    if piece:
        extents[axis] = piece
    return tuple(extents)


def plan_for_cpu(problem: Problem, settings: Mapping[str, Any]) -> CpuPlan:
    """Plans a collapsed problem that is not empty."""
    graph, shape, length = problem.graph, problem.shape, problem.length
    tile = 0
    if problem.is_columnar:
        scalars = sum(x.dtype.itemsize for x in graph.nodes if not x.is_row and x.op != "constant")
        tile = min(shape[-1], _COLUMN_TILE, next_power_of_two(_STACK_BYTES // 4 // (scalars + 4)))
    crowded = any(len(stage) > 2 for stage in graph.stages) or graph.is_backward
    lanes = settings.get("lanes", _LANES_WITH_MANY_FOLDS if crowded or tile else _LANES)
    lanes = min(lanes, next_power_of_two(tile or shape[-1]))

    axis = max(problem.axes, key=shape.__getitem__, default=0)
    longest, target = (_LONGEST_COLUMN, _COLUMN_PIECE) if tile else (_LONGEST_ROW, _ROW_PIECE)
    if tile and len(graph.passes) == 1 and all(x.param.combine for s in graph.stages for x in s):
        target = longest  # Nothing is read twice, so a piece need not fit the cache.
    piece = max(target * shape[axis] // length, 1) if length > longest else 0
    if axis == len(shape) - 1 and any(dtypes.bits(x.dtype) < 8 for x in graph.inputs):
        piece += piece % 2  # Two values share a byte, and a piece must start at one.
    pieces = cdiv(shape[axis], piece) if piece else 1
    passes = len(graph.passes) if piece else 1
    if settings and piece and graph.stages:
        raise ValueError("the kernels of a split row have no settings")
    boxes = deal(
        problem, _item(problem, tile, axis, piece), lanes, settings.get("chunk", _CHUNK_ELEMENTS)
    )
    keeps = settings.get("keep", True) or len(graph.passes) < 2 or tile > 0
    return CpuPlan(lanes, tile, axis, piece, pieces, boxes, passes, keeps)
