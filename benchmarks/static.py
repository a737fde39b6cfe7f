"""What kernels compiled for an H100 move and issue. These are counts, not times.

Each kernel is compiled at full size, and a sample of its blocks runs in the PTX emulator.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import pallas_reduce as pr
from benchmarks.traffic import hlo_traffic
from benchmarks.workloads import WORKLOADS, Function, Shape, nbytes, rows_of
from pallas_reduce._src.backends import mosaic
from pallas_reduce._src.backends.mosaic.planner.kernel import Finish, GpuKernel
from pallas_reduce._src.plan.hardware import GPUS, KIB
from tools.ptx import emulator, harness, offline

SIZE = 256 * 2**20


@dataclasses.dataclass(frozen=True)
class Case:
    """`budget` is "all" for aligned rows, "reads" for rows read again, and else "bytes"."""

    op: str
    shape: Shape
    dtype: str = "bfloat16"
    axis: int = -1
    backward: bool = True
    budget: str = "all"

    def __str__(self) -> str:
        where = "" if self.axis == -1 else f" axis {self.axis}"
        return f"{self.op} {self.dtype}{list(self.shape)}{where}"


def rows(op: str, length: int, dtype: str = "bfloat16", **options: Any) -> Case:
    return Case(op, rows_of(length, jnp.dtype(dtype), SIZE), dtype, **options)


def cases() -> Iterator[Case]:
    first = "softmax log_softmax logsumexp standardize mean_normalize center layer_norm rms_norm"
    for op in first.split():
        for dtype in ("bfloat16", "float32"):
            yield from (rows(op, length, dtype) for length in (128, 768, 4096, 8192))
            yield rows(op, 16384, dtype, backward=False)
    for op in ("softmax", "layer_norm"):
        yield from (rows(op, length) for length in (32768, 131072))
        yield rows(op, 262144, backward=False)
        yield from (rows(op, length, budget="bytes") for length in (4097, 50257))
        columns = (64, 256, 4096), (32, 1024, 4096)
        yield from (Case(op, shape, axis=1, budget="bytes") for shape in columns)
        yield from (rows(op, length, budget="reads") for length in (2**20, 2**24))
    for op in ("add_layer_norm", "add_rms_norm", "sum", "max", "var", "argmax"):
        yield rows(op, 4096, budget="bytes")
    yield from (rows("cross_entropy", length, budget="bytes") for length in (50257, 128256))
    for op in ("entropy", "kl_divergence", "js_divergence"):
        yield from (rows(op, length, budget="bytes") for length in (32000, 128256))
    yield Case("sum", (1, 2**28), backward=False, budget="bytes")
    yield Case("sum", (32768, 4096), axis=0, backward=False, budget="bytes")


@dataclasses.dataclass(frozen=True)
class Figures:
    """One direction of one case. `reread` are the bytes of its plan's further reads."""

    schedule: str
    kernels: int
    floor: int
    reread: int
    moved: float
    wide_share: float
    spill_bytes: int
    registers: int
    in_flight: int
    instructions: float
    bank_conflicts: int
    has_weight_gradient: bool

    def misses(self, budget: str) -> list[str]:
        margin = 1.10 if self.has_weight_gradient else 1.05
        limits = {
            "bytes": self.moved / self.floor <= margin,
            "reads": self.moved / (self.floor + self.reread) <= margin,
            "spills": self.spill_bytes == 0,
            "conflicts": self.bank_conflicts == 0,
            "width": self.wide_share >= 0.95,
            "in flight": self.in_flight >= 32 * KIB,
            "instructions": self.instructions / self.floor <= 5,
        }
        always = ["spills", "conflicts"]
        checked = {"all": list(limits), "bytes": ["bytes", *always], "reads": ["reads", *always]}
        return [name for name in checked[budget] if not limits[name]]


def _resident_blocks(kernel: GpuKernel, report: offline.Report) -> int:
    gpu = GPUS["h100"]
    threads = report.launch.threads
    registers = -(-report.registers // 8) * 8 * threads
    shared = (gpu.shared_bytes + KIB) // (report.launch.shared_bytes + KIB)
    launched = -(-report.launch.blocks // gpu.multiprocessors)
    return min(65536 // registers, shared, 2048 // threads, 32, launched)


def kernel_figures(kernel: GpuKernel) -> dict[str, Any]:
    problem = kernel.problem
    report = harness.report_kernel(kernel)
    role = "total" if kernel.finish is Finish.ATOMIC else "output"
    buffers = [harness.blank(x.shape, x.dtype, "input") for x in problem.operands]
    buffers += [harness.blank(t.shape, t.dtype, role) for t in kernel.stored_buffers]
    # Odd rows take each of their alignments in turn.
    rows = kernel.vector if kernel.is_odd else 1 if problem.looped else 2
    sample = range(min(kernel.grid, kernel.pieces * rows, 16))
    counts = emulator.run(report.launch, buffers, sample)
    # The first team of a loop may take one more step than the average.
    steps = kernel.bundles(problem.looped) / kernel.parts / kernel.steps
    scale = kernel.grid / len(sample) * steps

    moved = wide = 0.0
    largest = max(buffer.data.size for buffer in buffers)
    summed = [False] * len(problem.operands) + [bool(dims) for dims in problem.summed]
    for buffer, is_summed in zip(buffers, summed, strict=True):
        traffic = buffer.loaded + buffer.stored
        # Smaller arrays stay in the cache and count once. Partial sums are also read back.
        is_streamed = buffer.data.size * 4 >= largest and not is_summed
        size = (
            traffic.total() * scale if is_streamed else buffer.data.size * (2 if is_summed else 1)
        )
        moved = moved + size
        wide = wide + size * traffic[16] / max(traffic.total(), 1)
    sass_per_ptx = report.sass.total() / len(report.launch.module.code)
    return {
        "moved": moved,
        "wide": wide,
        "spills": report.spill_bytes,
        "registers": report.registers,
        "in_flight": counts.bytes_in_flight * _resident_blocks(kernel, report),
        "instructions": counts.warp_instructions * 32 * scale * sass_per_ptx,
        "conflicts": counts.bank_conflicts,
    }


def _figures(record: Any) -> Figures:
    assert record.backend == "mosaic", record.reason
    kernels = record.plan.kernels
    parts = [kernel_figures(kernel) for kernel in kernels]
    moved = sum(part["moved"] for part in parts)
    # The floor has only the arrays that a user sees, and no per-row statistics.
    arrays = {}
    for kernel in kernels:
        problem = kernel.problem
        if problem.shape == kernels[0].problem.shape:
            arrays |= {x.node: x for x in problem.operands}
    last = kernels[-1].problem
    row_operands = [x for x in arrays.values() if x.is_row]
    row_results = [y for y in last.results if y.is_row]
    return Figures(
        schedule=record.schedule,
        kernels=len(kernels) + (1 if last.summed_rows else 0),
        floor=nbytes([*row_operands, *row_results]),
        reread=(record.passes - 1) * nbytes(row_operands),
        moved=moved,
        wide_share=sum(part["wide"] for part in parts) / moved,
        spill_bytes=sum(part["spills"] for part in parts),
        registers=max(part["registers"] for part in parts),
        in_flight=parts[0]["in_flight"],
        instructions=sum(part["instructions"] for part in parts),
        bank_conflicts=sum(part["conflicts"] for part in parts),
        has_weight_gradient=bool(last.summed_rows),
    )


def _programs(case: Case, fn: Function) -> Iterator[tuple[Function, list[Any]]]:
    workload = WORKLOADS[case.op]
    operands = workload.operands(case.shape, case.axis, jnp.dtype(case.dtype))
    forward = functools.partial(fn, case.axis)
    yield forward, operands
    if case.backward and workload.has_gradient:
        yield workload.with_gradients(forward), [jax.eval_shape(forward, *operands), *operands]


def measure(case: Case) -> list[Figures]:
    """The forward pass, with its saved statistics if there is a backward pass, and then that."""
    *_, (fn, args) = _programs(case, WORKLOADS[case.op].ours)
    return [_figures(record) for record in pr.explain(fn, *args, target="h100")]


def baseline(case: Case) -> list[tuple[int, int]]:
    """XLA's kernels and bytes for plain JAX: forward, and then forward + backward."""
    plain = _programs(case, WORKLOADS[case.op].plain)
    return [hlo_traffic(offline.compile_for(fn, *args)) for fn, args in plain]


def _lines(case: Case) -> tuple[list[str], bool]:
    figures = measure(case)
    lines = []
    for i, (f, (kernels, moved)) in enumerate(zip(figures, baseline(case), strict=True)):
        floor = sum(part.floor for part in figures[: i + 1])
        cells = [
            str(case) if i == 0 else "+ backward",
            f.schedule,
            f"{f.moved / f.floor:.3f}",
            f"{f.wide_share:.0%}",
            f"{f.registers}, {f.spill_bytes}",
            f"{f.in_flight / KIB:.0f}",
            f"{f.instructions / f.floor:.1f}",
            f"{sum(part.kernels for part in figures[: i + 1])} / {kernels}",
            f"{sum(part.moved for part in figures[: i + 1]) / floor:.2f} / {moved / floor:.2f}",
            ", ".join(f.misses(case.budget))
            or {"all": "met", "bytes": "bytes met", "reads": "reads met"}[case.budget],
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines, not any(f.misses(case.budget) for f in figures)


def print_counts(patterns: Sequence[str]) -> bool:
    """Returns whether each case is within its budget."""
    if reason := offline.missing() or mosaic.unavailable():
        raise SystemExit(f"static: {reason}")
    columns = """Case; Schedule; Bytes / floor; 16-byte share; Registers, spills; KiB in flight;
    Instructions / byte; Kernels so far, ours / XLA; Bytes so far, ours / XLA; Budget"""
    header = [column.strip() for column in columns.split(";")]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    within = True
    for case in cases():
        if not patterns or any(re.search(pattern, str(case)) for pattern in patterns):
            lines, ok = _lines(case)
            print(*lines, sep="\n", flush=True)
            within &= ok
    return within
