"""What one planned GPU kernel moves and issues. These are counts, not times.

The kernel is compiled at full size, and a sample of its blocks runs in the PTX emulator.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from pallas_reduce._src.backends.mosaic.planner.kernel import Finish, GpuKernel
from pallas_reduce._src.plan.hardware import GPUS, KIB, Gpu
from tools.ptx import emulator, harness, machine_code, offline
from tools.ptx.memory import Buffer

# A multiprocessor's L1 cache and shared memory are one store.
_L1_AND_SHARED = 256 * KIB
_SPECIAL_FUNCTIONS = ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "div", "tanh", "sin", "cos")
_CONVERSIONS = ("F2F", "F2I", "I2F", "FRND")


@dataclasses.dataclass(frozen=True)
class Counts:
    """Of a whole launch, or of several in turn. Instructions count once for each thread.

    Attributes:
      moved, loaded, wide: bytes to and from main memory; those read; those in 16-byte accesses.
      through_l2: `moved`, and the weights that do not stay in the L1 cache.
      in_flight: the bytes that a multiprocessor requests before it uses one.
      fences, awaited_loads: in each step of a persistent loop.
    """

    moved: float
    loaded: float
    wide: float
    through_l2: float
    instructions: float
    special_functions: float
    conversions: float
    spill_bytes: int
    bank_conflicts: int
    fences: int
    awaited_loads: int
    registers: int
    in_flight: int


def in_turn(parts: Sequence[Counts]) -> Counts:
    sums = Counts(*map(sum, zip(*map(dataclasses.astuple, parts), strict=True)))
    registers = max(part.registers for part in parts)
    return dataclasses.replace(sums, registers=registers, in_flight=parts[0].in_flight)


def _resident_blocks(report: offline.Report, gpu: Gpu) -> int:
    threads = report.launch.threads
    registers = -(-report.registers // 8) * 8 * threads
    shared = (gpu.shared_bytes + KIB) // (report.launch.shared_bytes + KIB)
    launched = -(-report.launch.blocks // gpu.multiprocessors)
    return min(65536 // registers, shared, 2048 // threads, 32, launched)


def _loop_length(launch: emulator.Launch) -> int:
    """The instructions in the PTX's outermost loop."""
    module = launch.module
    end = next(i for i, x in enumerate(module.code) if x.op == "ret")
    return max(i + 1 - module.target(x) for i, x in enumerate(module.code[:end]) if x.op == "bra")


def _bytes(
    kernel: GpuKernel, buffers: Sequence[Buffer], scale: float, l1_bytes: int
) -> dict[str, float]:
    """`scale` leads from the sample's traffic to the launch's."""
    problem = kernel.problem
    moved = loaded = wide = cached = reread = 0.0
    largest = max(buffer.data.size for buffer in buffers)
    summed = [False] * len(problem.operands) + [bool(dims) for dims in problem.summed]
    for i, (buffer, is_summed) in enumerate(zip(buffers, summed, strict=True)):
        traffic = buffer.loaded + buffer.stored
        is_operand = i < len(problem.operands)
        # Smaller arrays stay in the cache and count once. Partial sums are also read back.
        size = traffic.total() * scale
        if is_summed or buffer.data.size * 4 < largest:
            if is_operand and problem.operands[i].is_row:
                cached += buffer.data.size
                reread += max(size - buffer.data.size, 0)
            size = buffer.data.size * (2 if is_summed else 1)
        moved += size
        loaded += size if is_operand else 0
        wide += size * traffic[16] / max(traffic.total(), 1)
    through_l2 = moved + (reread if cached > l1_bytes else 0)
    return {"moved": moved, "loaded": loaded, "wide": wide, "through_l2": through_l2}


@functools.cache
def of_kernel(kernel: GpuKernel, gpu: str = "h100") -> Counts:
    problem = kernel.problem
    report = harness.report_kernel(kernel, gpu)
    role = "total" if kernel.finish is Finish.ATOMIC else "output"
    buffers = [harness.blank(x.shape, x.dtype, "input") for x in problem.operands]
    buffers += [harness.blank(t.shape, t.dtype, role) for t in kernel.stored_buffers]
    # Odd rows take each of their alignments in turn.
    rows = kernel.vector if kernel.is_odd else 1 if problem.looped else 2
    sample = range(min(kernel.grid, kernel.pieces * rows, 16))
    ran = emulator.run(report.launch, buffers, sample)
    # The first thread group of a loop may take one more step than the average.
    steps = kernel.bundles(problem.looped) / kernel.parts / kernel.steps
    scale = kernel.grid / len(sample) * steps

    ptx = report.launch.module.code
    # Most of PTX's conversions become moves and shifts.
    conversions = sum(x.op.startswith(_CONVERSIONS) for x in report.code)
    converting_share = conversions / max(sum(x.op == "cvt" for x in ptx), 1)
    loop = machine_code.outermost_loop(report.code) if kernel.steps > 1 else ()
    # A persistent kernel spends its time in the loop, so the code around it should not count.
    expansion = len(loop) / _loop_length(report.launch) if loop else len(report.code) / len(ptx)
    resident = _resident_blocks(report, GPUS[gpu])
    return Counts(
        **_bytes(kernel, buffers, scale, _L1_AND_SHARED - resident * report.launch.shared_bytes),
        instructions=ran.warp_instructions * 32 * scale * expansion,
        special_functions=sum(ran.lanes[op] for op in _SPECIAL_FUNCTIONS) * scale,
        conversions=ran.lanes["cvt"] * scale * converting_share,
        spill_bytes=report.spill_bytes,
        bank_conflicts=ran.bank_conflicts,
        fences=machine_code.fences(loop),
        awaited_loads=machine_code.awaited_loads(loop),
        registers=report.registers,
        in_flight=ran.bytes_in_flight * resident,
    )
