"""What `accelerate` does to whole blocks: their bytes on an H100, and their time on this device."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_reduce as pr
from benchmarks import traffic
from benchmarks.blocks import BLOCKS, Block
from tools.ptx import offline

Function = Callable[..., Any]
_NEVER_WORSE = 1.02


def training(fn: Function) -> Function:
    """Maps a cotangent and the arguments to the result and the gradients."""

    def step(cotangent: jax.Array, *args: Any) -> Any:
        result, pull = jax.vjp(fn, *args)
        # In a model, the other layers lie between the two passes.
        result, cotangent = jax.lax.optimization_barrier((result, cotangent))
        gradients = jax.tree.leaves(pull(cotangent))
        return result, [x for x in gradients if x.dtype != jax.dtypes.float0]

    return step


@dataclasses.dataclass(frozen=True)
class Bytes:
    outside: int  # Of all kernels but the matrix products.
    total: int
    kernels_of_ours: int

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> Bytes:
        found = traffic.kernels(compiled)
        outside = sum(x.moved for x in found if not x.is_matrix_product)
        return cls(outside, sum(x.moved for x in found), sum(x.is_ours for x in found))

    def over(self, plain: Bytes) -> tuple[float, float]:
        return self.outside / plain.outside, self.total / plain.total


def count(block: Block, *, backward: bool) -> tuple[Bytes, Bytes]:
    """Accelerated and plain, in bfloat16."""
    fn, types = block.build(block.gpu_sizes, "bfloat16")
    forms = [pr.accelerate(fn), fn]
    if backward:
        types = [jax.eval_shape(fn, *types), *types]
        forms = [training(form) for form in forms]
    ours, plain = (Bytes.of(offline.compile_for(form, *types)) for form in forms)
    return ours, plain


def print_header(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def print_bytes(patterns: Sequence[str]) -> bool:
    """Returns whether each block meets its goal."""
    names = [name for name in BLOCKS if any(re.search(p, name) for p in patterns or [""])]
    if names:
        ratios = "Training: outside products", "in all", "Forward: outside products", "in all"
        print_header("Block", "Plain training, MB outside products", *ratios, "Kernels", "Goal")
    within = True
    for name in names:
        ours, plain = count(BLOCKS[name], backward=True)
        forward = Bytes.over(*count(BLOCKS[name], backward=False))
        figures = *ours.over(plain), *forward
        goals = *BLOCKS[name].goal, _NEVER_WORSE, _NEVER_WORSE
        is_met = all(figure <= goal for figure, goal in zip(figures, goals, strict=True))
        cells = [name, f"{plain.outside / 1e6:.0f}", *(f"{x:.2f}" for x in figures)]
        cells += [str(ours.kernels_of_ours), "met" if is_met else "missed"]
        print(f"| {' | '.join(cells)} |", flush=True)
        within &= is_met
    return within


def random_like(types: Any) -> Any:
    rng = np.random.default_rng(0)

    def draw(path: Any, x: jax.ShapeDtypeStruct) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.asarray(rng.integers(0, 20, x.shape), x.dtype)
        scale = x.shape[-2] ** -0.5 if "kernel" in jax.tree_util.keystr(path) else 1
        return jnp.asarray(rng.standard_normal(x.shape, "float32") * scale, x.dtype)

    return jax.tree.map_with_path(draw, types)


def fastest(steps: Sequence[Function], args: Sequence[Any], seconds: float) -> list[float]:
    """Each one's shortest time. They take turns, at least five."""
    times: list[list[float]] = [[] for _ in steps]
    end = time.perf_counter() + seconds
    while len(times[0]) < 5 or time.perf_counter() < end:
        for step, log in zip(steps, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(step(*args))
            log.append(time.perf_counter() - start)
    return list(map(min, times))


def _timed_cells(block: Block, dtype: str, seconds: float) -> list[str]:
    sizes = block.cpu_sizes if jax.default_backend() == "cpu" else block.gpu_sizes
    fn, types = block.build(sizes, dtype)
    args = random_like([jax.eval_shape(fn, *types), *types])
    steps = [jax.jit(training(f)).lower(*args).compile() for f in (fn, pr.accelerate(fn))]
    plain, ours = fastest(steps, args, seconds)
    before, after = (step.memory_analysis().temp_size_in_bytes for step in steps)
    return [f"{plain / ours:.2f}", f"{after / max(before, 1):.2f}"]


def _rewriting_over_tracing(layers: int) -> float:
    """What `accelerate` adds to the tracing of a Llama with so many unrolled layers."""

    def deep(x: jax.Array) -> jax.Array:
        for _ in range(layers):
            x = BLOCKS["Llama"].fn(x)
        return x

    fn, types = dataclasses.replace(BLOCKS["Llama"], fn=deep).build((8, 512, 4096), "bfloat16")
    variants = [
        lambda f=f: jax.make_jaxpr(lambda *xs: f(*xs))(*types) for f in (fn, pr.accelerate(fn))
    ]
    plain, ours = fastest(variants, (), seconds=0)
    return (ours - plain) / plain


def print_times(pattern: str, seconds: float) -> None:
    dtypes = "float32", "bfloat16"
    columns = (text for dtype in dtypes for text in (f"{dtype}: speed-up", "temporaries"))
    print_header("Block, forward + backward", *columns)
    for name, block in BLOCKS.items():
        if re.search(pattern, name):
            cells = (cell for dtype in dtypes for cell in _timed_cells(block, dtype, seconds))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if re.search(pattern, "rewriting"):
        print_header("Unrolled layers", "Rewriting, over tracing")
        for layers in (1, 8, 32):
            print(f"| {layers} | {_rewriting_over_tracing(layers):.2f} |", flush=True)
