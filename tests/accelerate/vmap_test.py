"""`vmap` around an accelerated function, with derivatives inside it and outside."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import pallas_reduce as pr
from tests.accelerate.comparison import (
    AccelerateTestCase,
    W,
    assert_alike,
    rms,
    run,
    with_gradients,
)
from tests.helpers import normal

# Equal sizes let a wrong axis pass every check of shapes.
CUBE = normal(3, 16, 16, 16)


def residual(x, scale):
    return x + (rms(x) * scale) @ W


def halves(x, scale):
    """It is a kernel only when it is differentiated."""
    return rms(x[:8] * scale + x[8:])


def with_a_statistic(x, scale):
    return rms(x) * scale, jnp.mean(x * x, -1)


class VmapTest(AccelerateTestCase):
    @parameterized.product(fn=[residual, halves], in_axes=[(None, 0), (1, None), (2, 1)])
    def test_values_and_gradients_hold_on_any_axis(self, fn, in_axes):
        args = W if in_axes[0] is None else CUBE, W[0] if in_axes[1] is None else W.T
        ours, plain = (jax.jit(jax.vmap(f, in_axes)) for f in (pr.accelerate(fn), fn))
        got, kernels = run(with_gradients(ours), *args)
        want = jax.jit(with_gradients(plain))(*args)
        assert_alike(got, want)
        assert_alike(ours(*args), want[0])
        self.assertGreater(kernels, 1)

    def test_a_result_of_unmapped_operands_stays_unmapped(self):
        ours, plain = (
            with_gradients(jax.vmap(f, (None, 0), (0, None)))
            for f in (pr.accelerate(with_a_statistic), with_a_statistic)
        )
        got, kernels = run(ours, W, CUBE[0])
        assert_alike(got, jax.jit(plain)(W, CUBE[0]))
        self.assertGreater(kernels, 1)

    def test_a_branch_on_such_a_result_runs_only_its_own_effects(self):
        taken = []

        def fn(x, scale):
            y, squares = with_a_statistic(x, scale)
            branches = (lambda n=n: jax.debug.callback(lambda: taken.append(n)) for n in "ab")
            lax.cond(squares[0] > 0, *branches)
            return y

        jax.vmap(pr.accelerate(fn), (None, 0))(W, CUBE[0])
        jax.effects_barrier()
        self.assertEqual(taken, ["a"])

    def test_the_mapped_part_sees_the_unmapped_maximum(self):
        """The two parts walk their rows in different orders, so each sum must run in only one."""

        def fn(x, scale):
            centered = x - x.mean(-1, keepdims=True)
            peak = centered.max(-1, keepdims=True)
            return (centered == peak) * scale, peak

        x = normal(0, 64, 1000)
        (chosen, _), kernels = run(
            jax.vmap(pr.accelerate(fn), (None, 2), (0, None)), x, np.ones((64, 1000, 2), "f4")
        )
        np.testing.assert_array_equal(chosen.sum(-1), np.ones((2, 64)))
        self.assertEqual(kernels, 2)

    def test_a_linear_function_can_be_transposed(self):
        def linear(x):
            return x + (x - x.mean(-1, keepdims=True)) @ W

        ours, plain = (jax.linear_transpose(f, W) for f in (pr.accelerate(linear), linear))
        got, kernels = run(ours, CUBE[0])
        assert_alike(got, plain(CUBE[0]))
        self.assertEqual(kernels, 1)
