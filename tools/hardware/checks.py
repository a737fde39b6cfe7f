"""What is checked on a card, in groups. Groups and their checks go from simple to hard."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import pallas_reduce as pr
from pallas_reduce._src.check.cases import Case, standard_cases
from pallas_reduce._src.check.oracle import Expected
from pallas_reduce._src.check.programs import WholeProgram, whole_programs

# An argument's dtype, and then its shape.
Described = tuple[str, *tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Check:
    """A program, and how to judge it.

    Attributes:
      draw: maps a seed to the arguments, as NumPy arrays.
      excess: maps a seed and the results to the worst error, as a multiple of its bound.
      draws: how many sets of arguments the one executable runs on.
      graph_kernels: how many of our kernels XLA must put into one CUDA graph.
    """

    name: str
    fn: Callable
    draw: Callable
    excess: Callable
    donated: tuple[int, ...] = ()
    draws: int = 1
    graph_kernels: int = 0


def of_case(case: Case, backward: bool = True) -> Check:
    if backward:
        return Check(
            str(case), case.compute, lambda _: case.arguments, lambda _, ys: case.excess(ys)
        )
    return Check(
        f"{case} forward",
        lambda mask, _, *operands: [case.call(mask, *operands)],
        lambda _: case.arguments,
        lambda _, ys: case.expected()[0].excess(ys[0]),
    )


def _random(rng: np.random.Generator, dtype: str, *shape: int) -> np.ndarray:
    """Integers suit both 4-bit weights and labels."""
    if "int" in dtype:
        return rng.integers(0 if dtype == "int32" else -8, 8, shape).astype(jnp.dtype(dtype))
    return rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def of_program(name: str, fn: Callable[..., Any], *types: Described, **options: Any) -> Check:
    """Judged against the same program in float64, on the CPU and with no kernel."""

    def draw(seed: int) -> list[np.ndarray]:
        rng = np.random.default_rng(seed)
        return [_random(rng, *described) for described in types]

    def excess(seed: int, results: Any) -> float:
        wide = [x.astype("f8") if jnp.issubdtype(x.dtype, jnp.floating) else x for x in draw(seed)]
        with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(), pr.use_backend("xla"):
            wanted = jax.tree.leaves(jax.device_get(jax.jit(fn)(*wide)))
        pairs = zip(wanted, jax.tree.leaves(results), strict=True)
        return max(Expected(want, np.abs(want).max()).excess(got) for want, got in pairs)

    return Check(name, fn, draw, excess, **options)


def _f32(*shape: int) -> Described:
    return "float32", *shape


def _gemv(dtype: str, rows: int, length: int, *batch: int) -> Check:
    return of_program(
        f"gemv {dtype}[{rows}, {length}] by {list(batch)} vectors",
        lambda w, x, scales: pr.gemv(w, x, scales=scales),
        (dtype, rows, length),
        _f32(*batch, length),
        _f32(rows, length // 32),
    )


def _chain(x: Array, scale: Array) -> Array:
    for _ in range(3):
        x = x + pr.softmax(pr.rms_norm(x, scale))
    return x


def _layers(x: Array, weights: Array, scales: Array) -> Array:
    def layer(x: Array, given: tuple[Array, Array]) -> tuple[Array, None]:
        return pr.rms_norm(x + pr.gemv(given[0], x, scales=given[1]) / 64), None

    return lax.scan(layer, x, (weights, scales))[0]


def _top_1(x: Array) -> Array:
    def route(row: Array) -> Array:
        p = jax.nn.softmax(row)
        return jnp.where(p == p.max(), p, 0)

    return jax.grad(lambda x: pr.fuse(route)(x).sum())(x)


@pr.fuse
def _rotary(x: Array, scale: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(pr.rms_norm(x, scale), 2)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin])


@pr.fuse
def _dropout(x: Array, scale: Array) -> Array:
    is_kept = jax.random.bernoulli(jax.random.key(0), np.float32(0.9), x.shape)
    return pr.layer_norm(jnp.where(is_kept, x, 0), scale)


def _trained(fn: Callable[..., Array]) -> Callable[..., Any]:
    return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))


def _cast_every_value(source: str, target: str) -> Check:
    """The result must be that of NumPy's cast, which no bound would show."""
    size = jnp.dtype(source).itemsize
    values = np.arange(256**size, dtype=f"u{size}").view(jnp.dtype(source)).reshape(-1, 256)

    def excess(_: int, got: Array) -> float:
        with np.errstate(all="ignore"):
            pair = (np.asarray(x).astype("f8") for x in (got, values.astype(jnp.dtype(target))))
            return 0.0 if np.array_equal(*pair, equal_nan=True) else np.inf

    cast = pr.fuse(lambda x: x, out_dtype=target)
    return Check(f"every {source} as {target}", cast, lambda _: [values], excess)


_SCHEDULES = [
    Case("softmax", (200, 128), "bfloat16"),
    Case("softmax", (37, 4096), "bfloat16"),
    Case("softmax", (3, 256, 72), "bfloat16", (1,)),
    Case("softmax", (1, 1_000_000), "bfloat16"),
    Case("softmax", (1, 1_100_000), "bfloat16"),
    Case("softmax", (2, 131072), "bfloat16"),
]
# With so many rows, each block of the backward pass loops four times or more on an H100.
_LOOPS = [
    Case("layer_norm", (26_000, 64), "bfloat16"),
    Case("layer_norm", (800, 4096), "bfloat16"),
    Case("layer_norm", (800, 4097), "bfloat16"),
]
_CLUSTERS = [
    Case("softmax", (3, 50257), "bfloat16"),
    Case("cross_entropy", (3, 128256), "bfloat16"),
    Case("layer_norm", (2, 3000, 64), "float32", (1,)),
    Case("layer_norm", (230, 16384), "bfloat16"),
    Case("layer_norm", (45, 50257), "bfloat16"),
]
_QUANTIZED = [
    _gemv("int8", 96, 4096),
    _gemv("int4", 96, 4096),
    _gemv("int4", 70, 1056, 5),
    _gemv("int4", 70, 256, 11),
    _gemv("float8_e4m3fn", 96, 1024),
    _gemv("float4_e2m1fn", 96, 1024),
    of_program(
        "transposed gemv with zero points",
        lambda w, x, s, z: pr.gemv(w, x, scales=s, zero_points=z, transposed=True),
        ("int4", 512, 96),
        _f32(512),
        _f32(4, 96),
        ("int8", 4, 96),
    ),
    of_program(
        "gemv with a short last block",
        lambda w, x, s, z: pr.gemv(w, x, scales=s, zero_points=z, block_size=128),
        ("int4", 70, 4304),
        _f32(2, 4304),
        _f32(70, 34),
        ("int8", 70, 34),
    ),
    of_program(
        "scales of a short last group",
        lambda x: pr.quantize(x, "int8", group_size=256)[1],
        _f32(9, 1001),
    ),
    of_program(
        "gemv of experts",
        lambda w, x, s, index: pr.gemv(w, x, scales=s, index=index),
        ("int4", 8, 40, 512),
        _f32(3, 512),
        _f32(8, 40, 4),
        ("int32", 3, 2),
    ),
]
_PROGRAMS = [
    of_program(
        "sliced labels", lambda z, t: pr.cross_entropy(z, t[1:]), _f32(64, 3200), ("int32", 65)
    ),
    of_program("sliced rows", lambda x: pr.softmax(x[1:]), _f32(65, 1001)),
    of_program(
        "a result written into a slice",
        lambda y, x: y.at[1:].set(pr.softmax(x)),
        _f32(65, 1001),
        _f32(64, 1001),
    ),
    of_program("donated softmax", pr.softmax, _f32(37, 4097), donated=(0,)),
    of_program(
        "donated loss gradient",
        jax.grad(lambda z, t: pr.cross_entropy(z, t).sum()),
        _f32(5, 50257),
        ("int32", 5),
        donated=(0,),
    ),
    of_program("scan over int8 layers", _layers, _f32(256), ("int8", 3, 256, 256), _f32(3, 256)),
    of_program("float remainder", pr.fuse(lambda x: lax.rem(x * 2.0**40, 3.0)), _f32(9, 100)),
    of_program("top-1 routing", _top_1, _f32(300, 64)),
    of_program("a CUDA graph", _chain, _f32(64, 1024), _f32(1024), draws=4, graph_kernels=6),
]
_ROW_LANGUAGE = [
    *(_cast_every_value("bfloat16", dtype) for dtype in ("float8_e4m3fn", "float8_e5m2")),
    *(_cast_every_value(dtype, "float32") for dtype in ("float8_e4m3fn", "float8_e5m2")),
    of_program(
        "rotary, trained",
        _trained(_rotary),
        _f32(50, 4, 128),
        _f32(128),
        _f32(50, 1, 64),
        _f32(50, 1, 64),
    ),
    of_program("dropout, trained", _trained(_dropout), _f32(37, 1024), _f32(1024)),
    of_case(Case("mask_logits", (3, 128256), "bfloat16")),
]
_STANDARD = [case for case in standard_cases() if case not in _CLUSTERS]
_OPERATIONS = [case for case in _STANDARD if case.shape == (37, 1000)]
_LAYOUTS = [case for case in _STANDARD if case not in _OPERATIONS]
_TRITON = [Case("layer_norm", (1100, 768), "bfloat16"), *_SCHEDULES[2:], _LOOPS[0]]


@functools.cache
def groups() -> dict[str, list[Check] | list[WholeProgram]]:
    schedules = [of_case(case, backward=False) for case in _SCHEDULES]
    loops = list(map(of_case, _LOOPS))
    clusters = list(map(of_case, _CLUSTERS))
    # Between them, these use shuffles, shared memory, `cp.async`, clusters and 4-bit loads.
    sample = [*schedules[:3], schedules[-1], _QUANTIZED[1], loops[1], clusters[0], clusters[3]]
    return {
        "schedules": schedules,
        "loops": loops,
        "clusters": clusters,
        "barriers": clusters,
        "quantized": _QUANTIZED,
        "programs": _PROGRAMS,
        "language": _ROW_LANGUAGE,
        "operations": list(map(of_case, _OPERATIONS)),
        "layouts": list(map(of_case, _LAYOUTS)),
        "triton": list(map(of_case, _TRITON)),
        "memcheck": sample,
        "racecheck": sample,
        "emulator": sample,
        "steps": whole_programs(),
    }
