"""Times and H100 counts for the programs of `row_programs.py`, each beside its best plain form."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pallas_reduce as pr
from benchmarks import programs, traffic
from benchmarks import row_programs as forms
from benchmarks.row_programs import Function
from benchmarks.workloads import Struct
from tools.ptx import harness, offline

_VOCABULARY = 128256
_KEY = jax.eval_shape(jax.random.key, 0)


@dataclasses.dataclass(frozen=True)
class Case:
    """The goals are a speed-up on a CPU, and the most bytes over the floor on an H100.

    Attributes:
      trained: if it is not 0, the case is forward and backward, with the gradients of that many of
        the first operands.
      saved: how many of the first operands the backward pass has to read again.
    """

    name: str
    ours: Function
    plain: dict[str, Function]
    types: Sequence[Struct]
    speedup: float | None
    most_bytes: float = 1.05
    trained: int = 0
    saved: int = 0
    most_registers: int = 255

    def step(self, fn: Function) -> Function:
        def both(cotangents: Any, *args: Array) -> Any:
            fixed = args[self.trained :]
            results, pull = jax.vjp(lambda *xs: fn(*xs, *fixed), *args[: self.trained])
            return results, pull(cotangents)

        return both if self.trained else fn

    @property
    def arguments(self) -> list[Any]:
        return (
            [jax.eval_shape(self.ours, *self.types), *self.types] if self.trained else [*self.types]
        )

    @property
    def floor(self) -> int:
        results = jax.eval_shape(self.step(self.ours), *self.arguments)
        arrays = jax.tree.leaves([self.arguments, results, self.types[: self.saved]])
        return sum(x.size * x.dtype.itemsize for x in arrays)


def _sampling(rows: int) -> Iterator[Case]:
    k = Struct((rows,), jnp.int32)
    p = Struct((rows,), jnp.float32)
    masks = {"sort": forms.masked_by_sorting, "bisection": forms.masked_by_bisection}
    for dtype, classes in (
        ("bfloat16", _VOCABULARY),
        ("float32", _VOCABULARY),
        ("bfloat16", 262144),
    ):
        yield Case(
            f"top-p mask, {classes} {dtype}",
            lambda x, p: pr.mask_logits(x, top_p=p),
            {name: lambda x, p, mask=mask: mask(x, None, p) for name, mask in masks.items()},
            [Struct((rows, classes), dtype), p],
            speedup=3,
        )
    logits = Struct((rows, _VOCABULARY), jnp.bfloat16)
    yield Case(
        "sample, k and p for each row",
        lambda key, x, k, p: pr.sample(key, x, top_k=k, top_p=p),
        {
            name: lambda key, *xs, mask=mask: forms.drawn(key, mask(*xs))
            for name, mask in masks.items()
        },
        [_KEY, logits, k, p],
        speedup=5,
        most_registers=128,
    )
    yield Case("sample, no filter", pr.sample, {"categorical": forms.drawn}, [_KEY, logits], 8)
    yield Case(
        "sample, k = 50 and p",
        lambda key, x, p: pr.sample(key, x, top_k=50, top_p=p),
        {"lax.top_k": forms.drawn_from_50},
        [_KEY, logits, p],
        speedup=2,
    )


def cases(*, on_cpu: bool) -> Iterator[Case]:
    rows = 1024 if on_cpu else 16384
    yield from _sampling(8 if on_cpu else 64)
    top_8 = {
        "lax.top_k": lambda x: lax.top_k(x, 8),
        "in float32": lambda x: lax.top_k(x.astype(jnp.float32), 8),
    }
    for dtype, goal in (("bfloat16", 4), ("float32", 1)):
        scores = Struct((4 * rows, 256), dtype)
        yield Case(
            f"router, 8 of 256 {dtype}", functools.partial(pr.top_k, k=8), top_8, [scores], goal
        )
    logits = Struct((8 if on_cpu else 64, _VOCABULARY), jnp.bfloat16)
    yield Case(f"top 8 of {_VOCABULARY}", functools.partial(pr.top_k, k=8), top_8, [logits], None)

    angles = Struct((rows, 1, 64), jnp.float32)
    heads = [Struct((rows, 32, 128), jnp.bfloat16), Struct((128,), jnp.bfloat16), angles, angles]
    rotary = Case("QK-norm + RoPE", forms.rotary, {"plain": forms.plain_rotary}, heads, 3)
    yield rotary
    training = {"most_bytes": 1.10, "trained": 2, "saved": 1}
    yield dataclasses.replace(rotary, name="QK-norm + RoPE, training", speedup=8, **training)

    x = Struct((rows, 4096), jnp.bfloat16)
    weight = Struct((4096,), jnp.bfloat16)
    for name, dtype, size, goal in (
        ("e4m3 per 128", jnp.float8_e4m3fn, 128, 2.5),
        ("int8 per row", jnp.int8, None, 3),
    ):
        ours, plain = forms.norm_and_quantize(dtype, size)
        yield Case(f"RMS norm to {name}", ours, {"plain": plain}, [x, weight], goal)
    yield Case(
        "packed SwiGLU to e4m3 per 128",
        forms.quantized_swiglu,
        {"plain": forms.plain_quantized_swiglu},
        [Struct((rows, 8192), jnp.bfloat16)],
        speedup=None,
    )
    yield Case(
        "dropout + residual + layer norm, training",
        forms.dropout,
        {"plain": forms.plain_dropout},
        [x, x, weight, _KEY],
        speedup=4,
        most_bytes=1.10,
        trained=3,
        saved=2,
    )


def _chosen(patterns: Sequence[str], *, on_cpu: bool) -> list[Case]:
    return [
        case
        for case in cases(on_cpu=on_cpu)
        if any(re.search(pattern, f"rows: {case.name}") for pattern in patterns or [""])
    ]


@dataclasses.dataclass(frozen=True)
class Figures:
    """`kernels` are this library's, and `moved` are the bytes of the whole program."""

    kernels: int
    moved: float
    registers: int
    spill_bytes: int

    def is_within(self, case: Case) -> bool:
        is_small = self.registers <= case.most_registers and not self.spill_bytes
        return is_small and self.moved <= case.most_bytes and self.kernels == 1 + bool(case.trained)


def measure(case: Case) -> Figures:
    step = case.step(case.ours)
    records = pr.explain(step, *case.arguments, target="h100")
    assert all(r.backend == "mosaic" and r.passes == 1 for r in records), records
    reports = [harness.report_kernel(kernel) for r in records for kernel in r.plan.kernels]
    _, moved = traffic.hlo_traffic(offline.compile_for(step, *case.arguments))
    registers = max(report.registers for report in reports)
    return Figures(len(reports), moved / case.floor, registers, sum(r.spill_bytes for r in reports))


def print_counts(patterns: Sequence[str]) -> bool:
    """Returns whether each case meets its goal."""
    verdicts = []
    if chosen := _chosen(patterns, on_cpu=False):
        columns = "Kernels", "Bytes / floor", "Registers, spills", "XLA: kernels, bytes", "Goal"
        programs.print_header("Row program", *columns)
    for case in chosen:
        figures = measure(case)
        verdicts.append(figures.is_within(case))
        plain = case.step(next(iter(case.plain.values())))
        kernels, moved = traffic.hlo_traffic(offline.compile_for(plain, *case.arguments))
        cells = [
            case.name,
            str(figures.kernels),
            f"{figures.moved:.3f}",
            f"{figures.registers}, {figures.spill_bytes}",
            f"{kernels}, {moved / case.floor:.2f}",
            "met" if verdicts[-1] else "missed",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return all(verdicts)


def _filled(rng: np.random.Generator, x: Struct) -> Array:
    """Logits are 3 * normal, and each row has k = 50 and p = 0.9."""
    if x.dtype == _KEY.dtype:
        return jax.random.key(0)
    if x.dtype == jnp.int32 or (x.ndim == 1 and x.dtype == jnp.float32):
        return jnp.full(x.shape, 50 if x.dtype == jnp.int32 else 0.9, x.dtype)
    return jnp.asarray(3 * rng.standard_normal(x.shape, np.float32), x.dtype)


def print_times(pattern: str, seconds: float) -> None:
    on_cpu = jax.default_backend() == "cpu"
    if chosen := _chosen([pattern], on_cpu=on_cpu):
        programs.print_header("Row program", "ms", "Speed-up over each plain form", "Goal on a CPU")
    for case in chosen:
        args = jax.tree.map(functools.partial(_filled, np.random.default_rng(0)), case.arguments)
        functions = case.ours, *case.plain.values()
        steps = [jax.jit(case.step(fn)).lower(*args).compile() for fn in functions]
        ours, *others = programs.fastest(steps, args, seconds)
        gains = ", ".join(f"{n} {t / ours:.1f}" for n, t in zip(case.plain, others, strict=True))
        goal = "-"
        if on_cpu and case.speedup:
            goal = f"{case.speedup}: {'met' if min(others) / ours >= case.speedup else 'missed'}"
        print(f"| {case.name} | {ours * 1e3:.2f} | {gains} | {goal} |", flush=True)
