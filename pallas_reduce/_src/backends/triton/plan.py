"""Plans for Triton: a program holds a tile of rows by positions, and Triton places its threads."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from pallas_reduce._src.plan.problem import Problem, cdiv, next_power_of_two

# Estimates: none has been timed on a GPU.
_WIDEST_ROW, _WIDEST_SUMMING_ROW, _CHUNK, _PIECE = 16384, 8192, 4096, 32768
_LONGEST_STREAM = 131072
_COLUMNS, _TALLEST_TILE, _COLUMN_PIECE = 32, 256, 1024
_SMALLEST_TILE, _VALUES_PER_WARP, _MOST_WARPS = 1024, 1024, 16
# Programs that share a sum over rows: about two for each multiprocessor of a large GPU.
_PARTS = 256
# The most tiles that a program adds up one after another, which bounds the rounding error.
_SUMMED_STEPS = 512
OPTIONS = {"warps": (1, 2, 4, 8, 16), "rows": (1, 2, 4, 8, 16, 32, 64)}


@dataclasses.dataclass(frozen=True)
class TritonPlan:
    """A program sweeps `piece` positions, or the whole row if that is 0, `width` at a time."""

    schedule: str
    rows: int
    width: int
    warps: int
    piece: int
    passes: int

    def pieces(self, problem: Problem) -> int:
        return cdiv(problem.length, self.piece) if self.piece else 1

    def parts(self, problem: Problem) -> int:
        """The partial sums over the looped dimensions."""
        looped = problem.count(problem.looped)
        others = problem.size // problem.length // looped * self.pieces(problem)
        tiles = cdiv(looped, self.rows)
        return min(max(_PARTS // others, cdiv(tiles, _SUMMED_STEPS)), tiles)

    def __str__(self) -> str:
        return f"tiles of {self.rows} x {self.width} on {self.warps} warps"


def plan_for_triton(problem: Problem, settings: Mapping[str, Any]) -> TritonPlan:
    graph, length = problem.graph, problem.length
    sums = problem.looped or (graph.is_backward and sum(y.is_row for y in graph.outputs) > 1)
    if problem.is_columnar:
        rows = min(_COLUMNS, next_power_of_two(problem.size // length))
        widest, chunk, longest, piece = _TALLEST_TILE, _TALLEST_TILE // 2, *[_COLUMN_PIECE] * 2
    else:
        rows = max(_SMALLEST_TILE // next_power_of_two(length), 1)
        widest = _WIDEST_SUMMING_ROW if sums else _WIDEST_ROW
        chunk, longest, piece = _CHUNK, _LONGEST_STREAM, _PIECE
    if length <= widest:
        schedule, width, piece = "row", next_power_of_two(length), 0
    elif not graph.stages:
        schedule, width, piece = "split", chunk, chunk
    elif sums or length > longest:  # Accumulators cover one tile, so they cannot stream.
        schedule, width = "split", chunk
    else:
        schedule, width, piece = "stream", chunk, 0
    rows = settings.get("rows", rows)
    if rows * width > max(_WIDEST_ROW, _COLUMNS * _TALLEST_TILE):
        raise ValueError(f"a tile of {rows} x {width} values does not fit the registers")
    warps = settings.get("warps", min(max(rows * width // _VALUES_PER_WARP, 4), _MOST_WARPS))
    passes = 1 if schedule == "row" else len(graph.passes)
    schedule = "column" if problem.is_columnar and not piece else schedule
    return TritonPlan(schedule, rows, width, warps, piece, passes)
