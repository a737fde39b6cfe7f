"""Every reducer, dtype and schedule in kernels, and accumulators that enter exactly once."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from numpy.testing import assert_array_equal

import pallas_reduce as pr
from pallas_reduce._src.check.oracle import Expected
from tests.helpers import (
    BACKENDS,
    KERNEL_BACKENDS,
    LONG,
    assert_close,
    f64,
    normal,
    on,
    run_as_ptx,
    vjp,
)

REDUCERS = "sum prod max min all any mean var std argmax argmin".split()
DTYPES = "bool int8 int32 int64 float16 bfloat16 float32 float64".split()
# (shape, axis). A reducer reads its row once, so it never streams.
SCHEDULES = {
    "warp": ((9, 100), -1),
    "block": ((3, 4099), -1),
    "cluster": ((2, 40_000), -1),
    "split": ((1, 270_001), -1),
    "column": ((2, 70, 24), 1),
    "split column": ((2500, 8), 0),
}


def matrix():
    """Each pair of values occurs. PALLAS_REDUCE_LONG asks for every combination."""
    if LONG:
        return list(itertools.product(REDUCERS, DTYPES, SCHEDULES, KERNEL_BACKENDS))
    pairs = itertools.product(enumerate(REDUCERS), enumerate(DTYPES))
    return [
        (op, dtype, list(SCHEDULES)[(i + j) % 6], KERNEL_BACKENDS[(i // 2 + j // 2 + j) % 2])
        for (i, op), (j, dtype) in pairs
    ]


def data(op, dtype, shape, axis):
    rng = np.random.default_rng(0)
    rare = rng.random(shape) < (1 if op in ("all", "any") else 4) / shape[axis]
    if op in ("all", "any", "prod"):
        x = {"all": ~rare, "any": rare, "prod": np.where(rare, rng.choice([-1, 2], shape), 1)}[op]
    elif dtype == "bool":
        x = rare if op in ("max", "argmax") else ~rare
    elif "int" in dtype:
        x = rng.integers(-20, 100, shape) << (33 * (dtype == "int64"))
    else:
        x = rng.standard_normal(shape) / 16 + 0.125
    return x.astype(jnp.dtype(dtype))


class MatrixTest(parameterized.TestCase):
    @parameterized.parameters(matrix())
    def test_reducer(self, op, dtype, schedule, backend):
        shape, axis = SCHEDULES[schedule]
        x = data(op, dtype, shape, axis)
        with jax.enable_x64(x.itemsize == 8):
            ours = jax.jit(lambda x: getattr(pr, op)(x, axis))
            with on(backend):
                got, (record,) = (
                    np.asarray(ours(x)),
                    pr.explain(ours, x, target="h100" if backend == "ptx" else None),
                )
            self.assertEqual(
                got.dtype, jax.eval_shape(lambda x: getattr(jnp, op)(x, axis), x).dtype
            )
        if backend == "ptx":
            self.assertEqual(record.schedule, schedule.split()[0])
        want = getattr(np, op)(f64(x) if jnp.issubdtype(got.dtype, jnp.floating) else x, axis)
        if got.dtype.kind in "iub":
            assert_array_equal(got, want)
        else:
            self.assertLessEqual(Expected(want).excess(got), 1)


class CastTest(parameterized.TestCase):
    @parameterized.parameters(("sum", 4), ("prod", 3), ("mean", 2))
    def test_complex_values_with_a_real_dtype_use_no_deprecated_cast(self, op, want):
        with warnings.catch_warnings(record=True, action="always") as caught:
            self.assertEqual(getattr(pr, op)(np.complex64([1 + 2j, 3 - 1j]), dtype="float32"), want)
        self.assertEqual({w.category for w in caught}, {np.exceptions.ComplexWarning})


class AccumulatorTest(parameterized.TestCase):
    @parameterized.product(backend=BACKENDS, layout=[*SCHEDULES.values(), ((3, 5, 4, 33), (1, 3))])
    def test_initial_is_counted_once(self, backend, layout):
        shape, axis = layout
        x = np.ones(shape, "f4")
        start = 100 * normal(0, *x.sum(axis).shape).round()
        with on(backend):
            y, dx, dstart = vjp(lambda x, s: pr.sum(x, axis, initial=s), start, x, start)
            integers = pr.sum(x.astype("i4"), axis, initial=start.astype("i4"))
        assert_array_equal(y, x.sum(axis) + start)
        assert_array_equal(integers, y)
        assert_array_equal(dx, x * np.expand_dims(start, axis))
        assert_array_equal(dstart, start)

    @parameterized.parameters(BACKENDS)
    def test_gradient_of_a_shared_initial(self, backend):
        x = np.float32([[1, 2], [5, 3], [4, 0]])
        with on(backend):
            assert_close(vjp(lambda s: pr.max(x, -1, initial=s), [1, 2, 4], 4.0), ([4, 5, 4], 3))
            assert_close(vjp(lambda s: pr.prod(x, -1, initial=s), [1, 1, 1], 2.0), ([4, 30, 0], 17))


class SplitTest(parameterized.TestCase):
    @parameterized.parameters(
        ("sum", "int32"), ("max", "int32"), ("min", "uint32"), ("all", "bool"), ("any", "bool")
    )
    def test_exact_monoids_finish_with_one_atomic_per_block(self, op, dtype):
        x = data(op, dtype, (2, 300_000), -1)
        got, (run,) = run_as_ptx(lambda x: getattr(pr, op)(x, -1), x)
        assert_array_equal(got, getattr(np, op)(x, -1))
        self.assertIn("red.global", run.launch.ptx)
        self.assertEqual(run.buffers[-1].atomics, run.launch.blocks)

    def test_floats_keep_the_tree(self):
        _, runs = run_as_ptx(pr.max, normal(0, 300_000))
        self.assertEqual([run.counts.lanes["red"] for run in runs], [0, 0])

    @parameterized.parameters(BACKENDS)
    def test_a_sum_of_a_hundred_million_values(self, backend):
        x = np.random.default_rng(0).random(10**8, np.float32)
        with on(backend):
            assert_close(pr.sum(x), x.sum(dtype="f8"), rtol=1e-6)
