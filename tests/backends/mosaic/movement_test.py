"""How rows and their states move on a GPU changes no result."""

import dataclasses
import functools

import jax
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends.mosaic.planner.kernel import Exchange
from pallas_reduce._src.check.cases import Case
from tests.helpers import (
    assert_close,
    assert_same_bits,
    in_float64,
    normal,
    one_multiprocessor,
    require_toolchain,
    run_as_ptx,
)


def one_thread_group(kernel):
    """So that a few rows make a loop."""
    loops = kernel.problem.looped
    return dataclasses.replace(kernel, parts=kernel.thread_groups, prefetch=2) if loops else kernel


class MovementTest(parameterized.TestCase):
    def setUp(self):
        require_toolchain()

    @parameterized.parameters(
        Case("layer_norm", (6, 32768), "bfloat16"), Case("softmax", (2, 50257), "bfloat16")
    )
    def test_both_exchanges_give_the_same_bits(self, case):
        def adjust(exchange, kernel):
            return dataclasses.replace(one_thread_group(kernel), exchange=exchange)

        results = []
        for exchange in Exchange:
            result, runs = run_as_ptx(
                case.compute, *case.arguments, adjust=functools.partial(adjust, exchange)
            )
            self.assertEqual("st.async" in runs[1].launch.ptx, exchange is Exchange.ASYNC)
            results.append(result)
        assert_same_bits(*results)
        self.assertLessEqual(case.excess(results[0]), 1)

    @parameterized.parameters(
        ((40, 1000), (1,), (1, 1000)),
        ((12, 64, 72), (1,), (1, 64, 1)),  # One weight for a whole vector of columns.
        ((30, 24, 64), (1, 2), (1, 24, 1)),
        ((30, 24, 45), (1, 2), (1, 1, 45)),
        ((3, 20, 1031), (2,), (3, 1, 1031)),
    )
    def test_a_loop_keeps_weights_of_any_layout(self, shape, axes, weight):
        def step(norm, g, x, scale):
            return jax.vjp(norm, x, scale)[1](g)

        def plain(x, scale):
            return jax.nn.standardize(x, axes, epsilon=1e-6) * scale

        args = normal(0, *shape), normal(1, *shape), normal(2, *weight)
        ours = functools.partial(step, functools.partial(pr.layer_norm, axis=axes))
        with one_multiprocessor() as gpu:
            got, runs = run_as_ptx(ours, *args, gpu=gpu)
        self.assertTrue(runs[1].kernel.keeps_weights and runs[1].kernel.kept)
        assert_close(got, in_float64(functools.partial(step, plain), *args), atol=1e-4)

    @parameterized.parameters(32768, 30_001)
    def test_rows_that_share_their_weights_keep_their_bits(self, length):
        _, _, x, *weights = Case("layer_norm", (9, length), "bfloat16").arguments
        with one_multiprocessor() as gpu:
            together, (run,) = run_as_ptx(pr.layer_norm, x, *weights, gpu=gpu)
        self.assertGreater(run.kernel.bundle[0], 1)
        alone, (run,) = run_as_ptx(pr.layer_norm, x[-3:], *weights)
        self.assertEqual(run.kernel.bundle[0], 1)
        assert_same_bits(alone, together[-3:])

    @parameterized.parameters(
        ("int8", 1031), ("int8", 40_001), ("int16", 2049), ("int16", 30_003), ("int32", 1027)
    )
    def test_odd_rows_arrive_whole_at_every_alignment(self, dtype, length):
        x = np.random.default_rng(0).integers(-100, 100, (17, length)).astype(dtype)
        got, (run,) = run_as_ptx(pr.fuse(lambda x: x ^ x.max()), x)
        self.assertTrue(run.kernel.is_odd)
        assert_same_bits(got, x ^ x.max(-1, keepdims=True))
