"""Triton's planner. A program holds a tile of rows by positions, and Triton places its threads."""

from __future__ import annotations

import dataclasses

from pallas_reduce._src.backends.base import Request, Split
from pallas_reduce._src.backends.gpu_buffers import result_buffers
from pallas_reduce._src.plan.plan import Buffer, Role
from pallas_reduce._src.plan.problem import Problem, cdiv, next_power_of_two
from pallas_reduce._src.plan.tuning_files import Options


@dataclasses.dataclass(frozen=True)
class _Lengths:
    """Estimates: none has been timed on a GPU.

    Attributes:
      one_tile: the longest row that one tile holds.
      one_summing_tile: the same, where rows of accumulators take registers too.
      tile: the width of the tiles that a longer row is swept in.
      one_program: the longest row that one program sweeps.
      piece: what a still longer row is cut into.
    """

    one_tile: int
    one_summing_tile: int
    tile: int
    one_program: int
    piece: int


_ROWS = _Lengths(16384, 8192, tile=4096, one_program=131072, piece=32768)
_COLUMNS = _Lengths(256, 256, tile=128, one_program=1024, piece=1024)
_COLUMNS_IN_A_TILE = 32
_SMALLEST_TILE = 1024
_LARGEST_TILE = 16384
_VALUES_PER_WARP = 1024
_FEWEST_WARPS = 4
_MOST_WARPS = 16
# Programs that share a sum over rows: about two for each multiprocessor of a large GPU.
_PARTS = 256
# The most tiles that a program adds up one after another, which bounds the rounding error.
_SUMMED_STEPS = 512
OPTIONS: Options = {"warps": (1, 2, 4, 8, 16), "rows": (1, 2, 4, 8, 16, 32, 64)}


@dataclasses.dataclass(frozen=True)
class TritonKernel:
    """A program sweeps `piece` positions, or the whole row if that is 0, `width` at a time.

    With `per_piece`, scalar results have one value for each piece, along the last row axis.
    """

    problem: Problem
    rows: int
    width: int
    warps: int
    piece: int
    per_piece: bool

    @property
    def pieces(self) -> int:
        return cdiv(self.problem.length, self.piece) if self.piece else 1

    @property
    def tiles(self) -> int:
        """In one sweep of a program."""
        return cdiv(self.piece or self.problem.length, self.width)

    @property
    def schedule(self) -> str:
        if self.piece:
            return "split"
        if self.problem.is_columnar:
            return "column"
        return "stream" if self.tiles > 1 else "row"

    @property
    def reads(self) -> int:
        return len(self.problem.graph.sweeps) if self.tiles > 1 else 1

    @property
    def fixed_rows(self) -> int:
        """The rows that the grid covers, as opposed to a program's loop."""
        problem = self.problem
        return problem.size // problem.length // problem.count(problem.looped)

    @property
    def parts(self) -> int:
        """The partial sums over the looped dimensions."""
        tiles = cdiv(self.problem.count(self.problem.looped), self.rows)
        for_the_chip = _PARTS // (self.fixed_rows * self.pieces)
        return min(max(for_the_chip, cdiv(tiles, _SUMMED_STEPS)), tiles)

    @property
    def grid(self) -> int:
        if self.problem.looped:
            return self.fixed_rows * self.parts * self.pieces
        # In a grid of one, the program's number is a constant, and the layout would change with it.
        return max(cdiv(self.fixed_rows, self.rows) * self.pieces, 2)

    @property
    def buffers(self) -> list[Buffer]:
        return result_buffers(self.problem, self.parts, self.pieces if self.per_piece else 1)

    def __str__(self) -> str:
        return f"tiles of {self.rows} x {self.width} on {self.warps} warps"


def _tile_rows(problem: Problem) -> int:
    if problem.is_columnar:
        return min(_COLUMNS_IN_A_TILE, next_power_of_two(problem.size // problem.length))
    return max(_SMALLEST_TILE // next_power_of_two(problem.length), 1)


def _kernel(request: Request, width: int, piece: int = 0) -> TritonKernel:
    rows = request.settings.get("rows", _tile_rows(request.problem))
    if rows * width > _LARGEST_TILE:
        raise ValueError(f"a tile of {rows} x {width} values does not fit the registers")
    warps = min(max(rows * width // _VALUES_PER_WARP, _FEWEST_WARPS), _MOST_WARPS)
    warps = request.settings.get("warps", warps)
    return TritonKernel(request.problem, rows, width, warps, piece, request.role is Role.PARTIAL)


def configure(request: Request) -> TritonKernel | Split:
    problem = request.problem
    graph = problem.graph
    lengths = _COLUMNS if problem.is_columnar else _ROWS
    if request.role is Role.PARTIAL:
        return _kernel(request, lengths.tile, lengths.piece)
    # A backward pass has room for sums even for one row, so that any batch gets the same order.
    has_sums = problem.looped or (graph.is_backward and sum(y.is_row for y in graph.outputs) > 1)
    if problem.length <= (lengths.one_summing_tile if has_sums else lengths.one_tile):
        return _kernel(request, next_power_of_two(problem.length))
    if not graph.stages:
        return _kernel(request, lengths.tile, lengths.tile)
    if has_sums or problem.length > lengths.one_program:  # Accumulators cover only one tile.
        return Split(lengths.piece)
    return _kernel(request, lengths.tile)
