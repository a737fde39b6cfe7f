"""Gradients of operands that vary per group or repeat along the row: added up in the kernel."""

import random

import jax
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from benchmarks.traffic import hlo_traffic
from pallas_reduce._src.backends.mosaic.planner.row_sums import GroupSum, PeriodicSum
from tests.helpers import LONG, assert_same_bits, normal, require_toolchain, run_as_ptx
from tools.ptx import offline


def training(row, axes):
    def step(g, *args):
        y, pull = jax.vjp(pr.fuse(row, axis=axes), *args)
        return y, *pull(g)

    return step


def drawn(seed):
    rng = random.Random(seed)
    shape = rng.choice([1, 3, 40]), rng.choice([3, 16, 45, 130]), rng.choice([1, 1, 3])
    shape += (rng.choice([2, 6, 8, 10, 16, 24, 40, 96, 128]),)
    spans = [(rng.random() < 0.5, is_group, True, not is_group) for is_group in (True, False)]
    weights = [[n if kept else 1 for n, kept in zip(shape, s, strict=True)] for s in spans]
    return shape, (1, 3), rng.sample(weights, rng.choice([1, 2])), None


class RowSumsTest(parameterized.TestCase):
    @parameterized.parameters(
        ((5, 9, 128), (1, 2), [(5, 9, 1)], GroupSum),
        ((70, 5, 24), (1, 2), [(1, 5, 1)], GroupSum),
        ((2, 8200, 16), (1, 2), [(2, 1, 16), (1, 1, 16)], PeriodicSum),  # A cluster.
        ((3, 301, 3, 10), (1, 3), [(1, 1, 3, 10)], PeriodicSum),  # Five vectors a period.
        ((1, 25_001, 12), (1, 2), [(1, 1, 12), (1, 25_001, 1)], None),  # A split row.
        *map(drawn, range(LONG or 3)),
    )
    def test_every_term_counts_once(self, shape, axes, weights, kind):
        def whole_numbers(seed, shape):
            return np.random.default_rng(seed).integers(-1, 2, shape).astype("f4")

        g, x, *ws = (whole_numbers(i, s) for i, s in enumerate([shape, shape, *weights]))
        step = training(lambda x, *ws: (x + 1) * sum(ws) - x.max() * ws[0], axes)
        (_, _, *got), runs = run_as_ptx(step, g, x, *ws)
        for i, (dw, w) in enumerate(zip(got, ws, strict=True)):
            terms = g * (x + 1 - x.max(axes, keepdims=True) * (i == 0))
            summed = tuple(d for d, size in enumerate(w.shape) if size == 1)
            np.testing.assert_array_equal(dw, terms.sum(summed, keepdims=True))
        if kind:
            self.assertEqual({type(how) for how in runs[-1].kernel.row_sums.values()}, {kind})

    def test_places_past_the_rows_end_add_no_nan(self):
        x, w = np.ones((2, 37, 8), "f4"), np.ones((1, 1, 8), "f4")
        (*_, dw), _ = run_as_ptx(training(lambda x, w: w / x, (1, 2)), x, x, w)
        np.testing.assert_array_equal(dw, np.full(w.shape, 74))

    def test_an_example_has_the_same_bits_alone(self):
        step = training(lambda x, t, s: pr.rms_norm(x + t, s), (1, 2))
        g, x, t = normal(0, 9, 300, 16), normal(1, 9, 300, 16), normal(2, 9, 1, 16)
        (y, dx, *_), _ = run_as_ptx(step, g, x, t, t[:1])
        alone, _ = run_as_ptx(step, g[4:5], x[4:5], t[4:5], t[:1])
        assert_same_bits(alone[:2], (y[4:5], dx[4:5]))

    @parameterized.parameters(
        (lambda x, s: pr.rms_norm(x * s), (1, 2), [(16384, 32, 128), (16384, 32, 1)]),
        (
            lambda x, t, s: pr.rms_norm(x + t, s),
            (1, 2),
            [(1024, 1024, 16), (1024, 1, 16), (1, 1, 16)],
        ),
        (
            lambda x, t, s, b: pr.layer_norm(x + t, s, b),
            (1, 3),
            [(32, 1024, 32, 16), (32, 1, 32, 16), (1, 1, 32, 16), (1, 1, 32, 16)],
        ),
    )
    def test_training_stays_near_the_floor(self, row, axes, shapes):
        require_toolchain()
        x, *weights = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
        _, moved = hlo_traffic(offline.compile_for(training(row, axes), x, x, *weights))
        self.assertLess(moved / (5 * 2 * x.size), 1.10)
