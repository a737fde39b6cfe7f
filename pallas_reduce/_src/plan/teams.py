"""The team for a row: its vector width, threads, cluster and pieces.

These fix the order of a reduction. For rows along the last axis they depend on the program, the
row's length and the GPU, and never on the number of rows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from pallas_reduce._src import dtypes
from pallas_reduce._src.plan.hardware import Gpu
from pallas_reduce._src.plan.problem import Problem, cdiv, next_power_of_two
from pallas_reduce._src.plan.schedules import WARP, Kernel
from pallas_reduce._src.plan.thresholds import THRESHOLDS as T


def shared_capacity(gpu: Gpu) -> int:
    return gpu.shared_bytes - T.reserved_shared_bytes


def summing_block(problem: Problem, vector: int) -> int:
    """Columns and realigned rows need the registers that only a smaller block's threads get."""
    return T.block if problem.is_columnar or problem.length % vector else T.largest_block


def _narrowest_bits(problem: Problem) -> int:
    graph = problem.graph
    arrays = [(x.is_row, x.dtype) for x in graph.inputs]
    arrays += [(y.is_row, y.dtype) for y in graph.outputs]
    rows = [dtype for is_row, dtype in arrays if is_row] or [dtype for _, dtype in arrays]
    # A mask follows the width of the values: more of them per thread would cost registers.
    return min(map(dtypes.bits, [dtype for dtype in rows if dtype != dtypes.BOOL] or rows))


def _sums(problem: Problem) -> int:
    """Rows of accumulators. A backward pass has them even for one row, which needs none."""
    graph = problem.graph
    rows = sum(y.is_row for y in graph.outputs)
    return max(len(problem.summed_rows) if problem.looped else 0, (rows - 1) * graph.is_backward)


def _reread_bytes(problem: Problem) -> int:
    return problem.length * sum(dtypes.bits(x.dtype) for x in problem.graph.reread) // 8


def _row_vector(problem: Problem) -> int:
    bits = _narrowest_bits(problem)
    widest = 8 * T.vector_bytes // bits
    aligned = math.gcd(problem.shape[-1], widest)
    can_realign = problem.has_contiguous_rows and problem.length >= T.realigned_length and bits >= 8
    return widest if can_realign and (len(problem.axes) == 1 or aligned * 4 <= widest) else aligned


def _dot_bundle(problem: Problem) -> tuple[int, ...]:
    """Rows that read the same part of a matrix, or the same vector, go to one team."""
    bundle = [1] * len(problem.shape)
    rows = [s for x, s in zip(problem.graph.inputs, problem.operands, strict=True) if x.is_row]
    matrix = max(rows, key=math.prod)
    batch = [d for d in problem.kept if matrix[d] == 1]
    if math.prod(problem.shape[d] for d in batch) <= T.shared_vectors:
        for d in batch:
            bundle[d] = problem.shape[d]
    shared = [d for d in problem.kept if matrix[d] > 1 and any(shape[d] == 1 for shape in rows)]
    if shared:
        most = T.shared_rows if math.prod(bundle) <= T.shared_vectors // 2 else T.shared_rows // 2
        bundle[shared[-1]] = math.gcd(problem.shape[shared[-1]], most)
    return tuple(bundle)


def _row_team(problem: Problem, gpu: Gpu, piece: int) -> Kernel | int:
    graph, length, sums = problem.graph, piece or problem.length, _sums(problem)
    vector, is_dot = _row_vector(problem), problem.is_sum_of_products
    values = min(T.values_when_summing, T.sum_registers // 2 // sums) if sums else T.values
    tile = min(max(values // vector, 2 if is_dot else 1), T.tile_vectors)
    share = T.values_in_dot // vector if is_dot else tile
    vectors = cdiv(length, vector)
    team = next_power_of_two(cdiv(vectors, max(int(share * T.stretch), 1)))
    lanes = T.lanes if any(y.is_row for y in graph.outputs) else T.lanes_when_reading
    team = max(team, min(lanes, next_power_of_two(vectors + 1) // 2))
    if problem.length % vector:
        team = max(team, WARP)

    inner = 1
    if not problem.has_contiguous_rows:  # Neighbouring rows complete a short run's half line.
        run_bytes = next_power_of_two(problem.shape[-1] * _narrowest_bits(problem) // 8)
        inner = min(max(T.line_bytes // 2 // run_bytes, 1), next_power_of_two(problem.shape[-2]))
    block = summing_block(problem, vector) if sums else T.block
    length_cut = _pieces_of(T.piece, problem)
    if not graph.stages:
        cluster, piece = 1, min(team, block // inner) * tile * vector * (team * inner > block)
    elif piece:
        cluster = 1
    elif sums:
        cluster = min(max(team * inner // block, 1), gpu.cluster)
        held = cdiv(vectors, min(team, block // inner) * cluster) * vector * sums
        if held > T.sum_registers * T.largest_block // block:
            return length_cut
    elif not graph.reread:
        if length * inner > T.single_pass_length * max(gpu.cluster, 2):
            return length_cut
        cluster = min(next_power_of_two(cdiv(length * inner, T.single_pass_length)), gpu.cluster)
    else:
        held = _reread_bytes(problem) * inner
        cluster = min(next_power_of_two(cdiv(held, T.cluster_block_bytes)), gpu.cluster)
        cluster = cluster if held > T.block_bytes else 1
        if held > shared_capacity(gpu) * cluster and length * inner > T.stream_length * cluster:
            return length_cut
        block = T.largest_block if held > T.block_bytes * cluster else block

    threads = min(team, block // inner)
    count = cdiv(cdiv(piece, vector) or vectors, threads * cluster)
    unroll = count if count <= tile * T.stretch else tile
    bundle = _dot_bundle(problem) if is_dot else (1,) * len(problem.shape)
    return Kernel(problem, vector, threads, unroll, bundle, inner, cluster=cluster, piece=piece)


def _pieces_of(piece: int, problem: Problem) -> int:
    return max(piece, next_power_of_two(cdiv(problem.length, T.most_pieces)))


def _column_shape(problem: Problem, line_bytes: int, cluster: int = 1, piece: int = 0) -> Kernel:
    """A kernel whose adjacent lanes cover `line_bytes` of each position along the row."""
    bits = _narrowest_bits(problem)
    vector = math.gcd(problem.shape[-1], min(8 * T.vector_bytes // bits, T.columns))
    bundles = next_power_of_two(problem.size // problem.length // vector)
    team = next_power_of_two(cdiv(problem.length, T.column_tile_vectors))
    inner = min(max(8 * line_bytes // (vector * bits), WARP // team), WARP, bundles)
    threads = min(team, T.block // inner)
    unroll = min(cdiv(problem.length, threads * cluster), T.column_tile_vectors)
    bundle = (*[1] * (len(problem.shape) - 1), vector)
    piece = piece and max(piece, threads * unroll)
    return Kernel(problem, vector, threads, unroll, bundle, inner, cluster=cluster, piece=piece)


def _holds_columns(kernel: Kernel, capacity: int, most_vectors: int) -> bool:
    problem = kernel.problem
    held = _reread_bytes(problem) * max(kernel.vector, 2) * kernel.inner // kernel.cluster
    if not problem.looped:
        return held <= capacity
    width = 1 if problem.kept[-1] in problem.looped else kernel.vector
    sums = kernel.vectors * width * len(problem.summed_rows)
    return held <= capacity and kernel.vectors <= most_vectors and sums <= T.sum_registers


def _column_team(problem: Problem, gpu: Gpu, piece: int) -> Kernel | int:
    graph, plain = problem.graph, _column_shape(problem, T.line_bytes, piece=piece)
    if not graph.stages:
        unroll = min(plain.unroll, T.column_tile_vectors // max(_sums(problem), 1)) or 1
        span = plain.threads * unroll
        return dataclasses.replace(plain, unroll=unroll, piece=span * (problem.length > span))
    if piece:
        return plain
    if len(graph.passes) > 1:
        clusters = [size for size in (1, 2, 4, 8) if size <= gpu.cluster]
        shapes = [plain] + [_column_shape(problem, T.line_bytes // 2, size) for size in clusters]
        narrow = [_column_shape(problem, T.line_bytes // 4, clusters[-1])]
        for choices, capacity, most_vectors in (
            (shapes, T.block_bytes, T.column_tile_vectors),
            (shapes + narrow, shared_capacity(gpu), 2 * T.column_tile_vectors),
        ):
            for kernel in choices:
                if _holds_columns(kernel, capacity, most_vectors):
                    return kernel
    blocks = cdiv(plain.bundles(problem.kept), plain.inner)
    wanted = cdiv(T.blocks_to_fill * gpu.multiprocessors, blocks)
    share = next_power_of_two(cdiv(problem.length, wanted))
    piece = _pieces_of(max(share, T.column_piece, plain.threads * plain.unroll), problem)
    return piece if piece < problem.length or problem.looped else plain


def team_for(problem: Problem, gpu: Gpu, piece: int = 0) -> Kernel | int:
    """The kernel's shape, or the length of the pieces if the row has to be split."""
    return (_column_team if problem.is_columnar else _row_team)(problem, gpu, piece)


def reshaped(team: Kernel, gpu: Gpu, settings: Mapping[str, Any]) -> Kernel:
    """A team with tuned settings. Raises ValueError where no kernel can have them."""
    changes = {k: settings[k] for k in ("threads", "cluster", "vector", "unroll") if k in settings}
    if not changes:
        return team
    problem, new = team.problem, dataclasses.replace(team, **changes)
    if problem.is_columnar:
        new = dataclasses.replace(new, bundle=(*new.bundle[:-1], new.vector))
    if not problem.graph.stages:
        span = new.threads * new.unroll * new.run
        new = dataclasses.replace(new, piece=span * (problem.length > span))
    sums, values = _sums(problem), new.vectors * new.vector
    too_narrow = new.vector * _narrowest_bits(problem) < 8
    too_many = (new.threads * new.cluster - 1) * new.run >= 2 * problem.length
    for is_wrong, cause in (
        (new.vector > team.vector or too_narrow, "the vector does not suit the operands"),
        (new.threads * new.inner > T.largest_block or too_many, "it has too many threads"),
        (new.is_odd and new.threads < WARP, "an odd row needs a whole warp"),
        (new.cluster > min(gpu.cluster, new.threads), "the cluster is too large"),
        (new.cluster > 1 and not problem.graph.stages, "a cluster has nothing to exchange"),
        (new.unroll * new.vector > T.row_registers, "a tile does not fit the registers"),
        (sums * values > 2 * T.sum_registers, "the sums do not fit the registers"),
    ):
        if is_wrong:
            raise ValueError(cause)
    return new
