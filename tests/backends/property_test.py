"""Seeded draws of shapes, axes, dtypes, masks and row programs, against float64.

PALLAS_REDUCE_LONG=<count> runs that many draws, and both sides of every planner threshold.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.check.cases import OPS, Case
from pallas_reduce._src.check.oracle import Expected
from tests.helpers import (
    KERNEL_BACKENDS,
    LONG,
    check_case,
    f64,
    in_float64,
    on,
    one_multiprocessor,
    require_toolchain,
)
from tests.problems import plans_of

SEEDS = list(range(1, 1 + (LONG or 6)))
DTYPES = ("float32", "bfloat16", "bfloat16", "float16", "float64")


def draw_layout(rng):
    rank = rng.choice((1, 2, 2, 2, 3, 3, 4))
    axes = rng.choice([(rank - 1,), tuple(sorted(rng.sample(range(rank), rng.randint(1, rank))))])
    shape, room = [1] * rank, 2 ** rng.uniform(6, 19)
    for d in rng.sample(range(rank), rank):
        size = max(int(room ** rng.uniform(0.5 * (d in axes), 1)), 1 + (d in axes))
        shape[d] = rng.choice(
            [size, -(-size // 8) * 8, 2 ** size.bit_length() + rng.choice((-1, 0, 1))]
        )
        room = max(room / shape[d], 1)
    return tuple(shape), axes


def draw_case(seed):
    rng = random.Random(seed)
    shape, axes = draw_layout(rng)
    op = rng.choice(
        [name for name in OPS if OPS[name].is_general]
        + ["layer_norm"] * 6
        + ["cross_entropy", "argmax"]
    )
    is_general = OPS[op].is_general
    return Case(
        op,
        shape,
        rng.choice(DTYPES),
        axes if is_general else axes[-1:],
        is_general and rng.random() < 0.3,
        seed,
    )


def draw_program(rng):
    """A function of (xp, axes, x, y) whose values stay near 1, for NumPy and for jax.numpy."""
    steps = [(rng.randrange(9), rng.random(), rng.random()) for _ in range(rng.randint(2, 7))]

    def program(xp, axes, x, y):
        values, over = [x, y + 0 * x], dict(axis=axes, keepdims=True)
        for kind, *picks in steps:
            a, b = values[-1], values[int(picks[0] * len(values))]
            choices = (
                lambda a, b: (a + b) / 2,
                lambda a, b: xp.tanh(a * b),
                lambda a, b: xp.where(x > 0, a, -b),
                lambda a, b: a - xp.mean(b, **over),
                lambda a, b: a / xp.sqrt(1 + xp.mean(b * b, **over)),
                lambda a, b: b * xp.exp(a - xp.max(x, **over) / 4) / 4,
                lambda a, b: a + xp.min(y + 0 * x, **over) / 4,
                lambda a, b: a * xp.var(b, **over),
                lambda a, b: xp.log(1 + a * a),
            )
            values.append(choices[kind](a, b))
        return values[-1] + x, xp.mean(values[-1] * y, **over)

    return program


def with_gradients(fn, x, y):
    results, pull = jax.vjp(fn, x, y)
    return *results, *pull((x, jnp.ones_like(results[1])))


@functools.lru_cache(maxsize=8)
def draw_call(seed):
    """A fused program, its operands, and its results and gradients in float64.

    All back ends share these, so the reference is computed once.
    """
    rng, values = random.Random(seed), np.random.default_rng(seed)
    (shape, axes), program = draw_layout(rng), draw_program(rng)
    dtype = jnp.dtype(rng.choice(DTYPES[:2]))
    x = values.uniform(-1, 1, shape).astype(dtype)
    y = values.uniform(-1, 1, [rng.choice((1, size)) for size in shape]).astype(dtype)
    fused = pr.fuse(functools.partial(program, jnp, None), axis=axes, keepdims=True)
    plain = functools.partial(program, jnp, axes)
    gradients = in_float64(functools.partial(with_gradients, plain), x, y)[2:]
    return fused, (x, y), program(np, axes, f64(x), f64(y)), gradients


@functools.cache
def thresholds(op, axis):
    """The last length of each kind of plan, found by bisection."""

    def case(length):
        return Case(op, (2, length) if axis == -1 else (length, 64), "bfloat16", (axis,))

    def kind(length):
        firsts = ((plan.schedule, plan.kernels[0]) for plan in plans_of(case(length)))
        return [(s, k.threads, k.inner, k.cluster, k.staging, k.piece > 0) for s, k in firsts]

    def search(low, high):
        if kinds(low) == kinds(high):
            return []
        middle = (low + high) // 16 * 8
        return [low] if middle == low else search(low, middle) + search(middle, high)

    kinds = functools.cache(kind)
    return [case(n + step) for n in search(8, 2**21 if axis == -1 else 2**16) for step in (0, 1, 8)]


class PropertyTest(parameterized.TestCase):
    @parameterized.product(backend=[*KERNEL_BACKENDS, "triton"], seed=SEEDS)
    def test_operation(self, backend, seed):
        check_case(draw_case(seed), backend)

    @parameterized.parameters(SEEDS)
    def test_norm_on_one_multiprocessor(self, seed):
        rng = random.Random(seed)
        shape, axes = draw_layout(rng)
        op = rng.choice(["layer_norm", "rms_norm"])
        axes = tuple(d + 1 for d in axes)
        shape = rng.randint(3, 9), *shape
        case = Case(op, shape, rng.choice(DTYPES), axes, rng.random() < 0.3, seed)
        with one_multiprocessor() as gpu:
            check_case(case, "ptx", gpu=gpu)

    @parameterized.product(backend=[*KERNEL_BACKENDS, "triton"], seed=SEEDS)
    def test_program(self, backend, seed):
        fused, (x, y), results, gradients = draw_call(seed)
        with on(backend):
            got = jax.device_get(jax.jit(functools.partial(with_gradients, fused))(x, y))
        for result, want in zip(got[:2], results, strict=True):
            # Terms of size 1 may cancel.
            self.assertLessEqual(Expected(want, max(np.abs(want).max(), 1)).excess(result), 1)
        for result, want in zip(got[2:], gradients, strict=True):
            # A gradient sums up to `x.size` such terms.
            terms = max(np.abs(want).max(), 1, x.size**0.5 / 64)
            self.assertLessEqual(Expected(want, terms).excess(result), 1)

    @parameterized.product(op=["layer_norm", "softmax", "sum"][: 3 if LONG else 1], axis=[-1, 0])
    def test_both_sides_of_the_thresholds(self, op, axis):
        require_toolchain()
        cases = thresholds(op, axis)
        self.assertGreater(len(cases), 9)
        for case in cases if LONG else random.Random(op).sample(cases, 4):
            check_case(case, "ptx")
