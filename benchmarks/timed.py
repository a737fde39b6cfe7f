"""Times each operation beside a copy, plain JAX and other peers, taking turns in one run."""

from __future__ import annotations

import dataclasses
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import pallas_reduce as pr
from benchmarks import peers
from benchmarks.workloads import WORKLOADS, Shape, nbytes, rows_of, with_gradients
from pallas_reduce._src.plan.hardware import processor

Thunk = Callable[[], Any]
MAIN_OPS = ("softmax", "layer_norm", "rms_norm", "cross_entropy")
CPU_SHAPES = ((4096, 1024), (512, 8192), (64, 50257), (262144, 16))
_GPU_LENGTHS = (128, 1024, 4096, 4097, 16384, 32768, 50257, 131072, 262144)


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    dtype: str
    axis: int = -1

    def __str__(self) -> str:
        return f"{self.op} {self.dtype}{list(self.shape)}" + f" axis {self.axis}" * (
            self.axis != -1
        )


def gpu_cases(size: int = 256 * 2**20) -> Iterator[Case]:
    """Far larger than the L2 cache. Each operation comes up early, in case time runs out."""
    for op in WORKLOADS:
        yield Case(op, rows_of(4096, jnp.bfloat16, size * (4 if "int" in op else 1)), "bfloat16")
    for op in MAIN_OPS:
        yield Case(op, (max(size // 2**21, 1), 256, 4096), "bfloat16", 1)
        yield Case(op, rows_of(4096, jnp.float32, size), "float32")
    for length in _GPU_LENGTHS:
        ops = MAIN_OPS if length != 4096 else ()
        yield from (Case(op, rows_of(length, jnp.bfloat16, size), "bfloat16") for op in ops)
    yield from (Case(op, (1, size), "bfloat16") for op in ("sum", "softmax"))


def cpu_cases() -> Iterator[Case]:
    for dtype in ("float32", "bfloat16"):
        for op in WORKLOADS:
            if "gemv" in op:
                yield Case(op, (4096, 4096), dtype)
                continue
            yield from (Case(op, s, dtype) for s in CPU_SHAPES[:: 1 if op in MAIN_OPS else 3])
            yield Case(op, CPU_SHAPES[0], dtype, 0)


def _seconds(thunks: dict[str, Thunk], budget: float, calls: int) -> dict[str, float]:
    """Median seconds per call. Calls are queued `calls` at a time, to hide the dispatch."""
    names, samples = list(thunks), {name: list[float]() for name in thunks}
    order, deadline = random.Random(0), time.perf_counter() + budget
    while len(samples[names[0]]) < 6 or time.perf_counter() < deadline:
        for name in order.sample(names, len(names)):
            start = time.perf_counter()
            for _ in range(calls):
                result = thunks[name]()
            peers.wait(result)
            samples[name].append((time.perf_counter() - start) / calls)
            del result
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


@jax.jit
def _disagreement(ours: Any, theirs: Any) -> jax.Array:
    """The largest difference in norm, over what two roundings and two orders of summing allow."""

    def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
        unit = 2**-6 if a.dtype.itemsize == 2 else 1e-4
        a, b = a.astype("float32").ravel(), b.astype("float32").ravel()
        return jnp.linalg.norm(a - b) / (unit * jnp.linalg.norm(b) + 1e-30)

    return jnp.stack(list(map(ratio, jax.tree.leaves(ours), jax.tree.leaves(theirs)))).max()


def measure(case: Case, budget: float) -> Iterator[dict[str, Any]]:
    """One row of results for the forward pass, and one for forward + backward."""
    workload, is_cpu = WORKLOADS[case.op], jax.default_backend() == "cpu"
    operands = workload.random(case.shape, case.axis, jnp.dtype(case.dtype))
    ours, plain = (functools.partial(fn, case.axis) for fn in (workload.ours, workload.plain))
    result = jax.eval_shape(ours, *operands)
    floor = nbytes((operands, result))
    for backward in (False, True)[: 1 + workload.has_gradient]:
        args = operands
        if backward:
            ours, plain = with_gradients(ours), with_gradients(plain)
            cotangent = jax.tree.map(
                lambda y: jax.random.normal(jax.random.key(9), y.shape, y.dtype), result
            )
            # The backward pass reads the cotangent and one saved array, and writes one gradient.
            args, floor = [cotangent, *operands], floor + nbytes(result) + 2 * nbytes(operands[0])
        half = jax.random.bits(jax.random.key(0), (floor // 8,), "uint32")
        thunks: dict[str, Thunk] = {
            "ours": functools.partial(jax.jit(ours), *args),
            "xla": functools.partial(jax.jit(plain), *args),
            "copy": functools.partial(jax.jit(jnp.invert), half),
        }
        disagreement = float(_disagreement(thunks["ours"](), thunks["xla"]()))
        if not disagreement <= 1:
            raise AssertionError(
                f"the results differ from plain JAX's, by {disagreement:.3g} bounds"
            )
        thunks |= peers.contenders(case.op, case.axis, args, backward)
        if (
            "hand-written" in thunks
            and not _disagreement(thunks["hand-written"](), thunks["xla"]()) <= 1
        ):
            raise AssertionError("the hand-written kernel's results differ from plain JAX's")
        records = pr.explain(ours, *args)
        yield dataclasses.asdict(case) | {
            "direction": "forward + backward" if backward else "forward",
            "ran_as": [f"{r.backend} {r.schedule or ''}".strip() for r in records],
            "floor_bytes": floor,
            "seconds": _seconds(thunks, budget, calls=1 if is_cpu else 10),
        }


def run(
    cases: Sequence[Case], budget: float, limit: float, save: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """Saves after each case, and starts none after `limit` seconds."""
    device, start = jax.devices()[0], time.monotonic()
    hardware = processor() if device.platform == "cpu" else device.device_kind
    report: dict[str, Any] = {
        "hardware": hardware,
        "jax": jax.__version__,
        "rows": [],
        "failed": [],
        "not_run": [],
    }
    for i, case in enumerate(cases, 1):
        if time.monotonic() - start > limit:
            report["not_run"].append(str(case))
            continue
        try:
            for row in measure(case, budget):
                report["rows"].append(row)
                ours = row["seconds"]["ours"]
                ratios = (
                    f"{t / ours:.2f}x {name}"
                    for name, t in row["seconds"].items()
                    if name != "ours"
                )
                speed = f"{row['floor_bytes'] / ours / 1e9:.1f} GB/s"
                print(
                    f"[{i}/{len(cases)}] {case}, {row['direction']}: {speed}",
                    *ratios,
                    sep=", ",
                    flush=True,
                )
        except Exception as error:  # One broken case must not cost the others.
            report["failed"].append(f"{case}: {type(error).__name__}: {error}")
            print(f"[{i}/{len(cases)}] FAILED {report['failed'][-1]}", file=sys.stderr, flush=True)
        save(report)
    save(report)
    return report
