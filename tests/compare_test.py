"""`compare`: its errors, its care for the arguments, and what it says when it cannot compare."""

import contextlib
import io
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P

import pallas_reduce as pr
from pallas_reduce._src.compare import device_memory, errors, run
from pallas_reduce._src.frontend import config
from tests.helpers import normal

X = normal(0, 8, 64)


def is_plain():
    return config.current_backend() == "xla"


class CompareTest(parameterized.TestCase):
    def setUp(self):
        self.enter_context(mock.patch.object(run, "_LEAST_SECONDS", 0))
        self.progress = self.enter_context(contextlib.redirect_stderr(io.StringIO()))

    def test_it_finds_the_one_result_that_is_wrong(self):
        def step(x, *, scale):
            return {"right": pr.softmax(x), "wrong": x * (scale if is_plain() else 1.25 * scale)}

        found = pr.compare(step, X, scale=2.0)
        right, wrong = found.results
        self.assertEqual((right.name, right.shape), ("result['right']", (8, 64)))
        self.assertLess(right.error, 1e-6)
        self.assertAlmostEqual(wrong.error, 0.25, places=6)
        self.assertEqual((found.error, found.kernels), (wrong.error, 1))
        self.assertEqual(found.speedup, found.plain.seconds / found.ours.seconds)
        self.assertRegex(repr(found), r"result\['wrong'\] +float32\[8, 64\] +2.5e-01")
        self.assertRegex(self.progress.getvalue(), "(?s)compiling with kernels.*plain JAX.*timing")

    def test_a_jitted_step_keeps_its_settings_and_the_caller_its_arguments(self):
        def step(x, mode, axis):
            return getattr(pr, mode)(x, axis)

        options = {
            "static_argnums": (1, 2),
            "compiler_options": {"xla_cpu_enable_fast_math": False},
        }
        x = jnp.asarray(X)
        with mock.patch.object(jnp, "copy", wraps=jnp.copy) as copy:
            found = pr.compare(jax.jit(step, donate_argnums=0, **options), x, "softmax", -1)
        self.assertTrue(copy.call_args_list, "the step must be measured with its donation")
        self.assertLess(found.error, 1e-6)
        np.testing.assert_array_equal(x, X)

    def test_state_is_compared_and_left_as_it_was(self):
        nnx = pytest.importorskip("flax.nnx")
        norm = nnx.BatchNorm(64, rngs=nnx.Rngs(0))
        counter = jax.new_ref(jnp.zeros(()))

        def step(norm, counter, x):
            counter[...] += 1
            return nnx.jit(pr.accelerate(lambda norm, x: norm(x)))(norm, x)

        with jax.numpy_rank_promotion("allow"):
            found = pr.compare(step, norm, counter, X)
        names = " ".join(x.name for x in found.results)
        self.assertRegex(names, r"result .*args\[0\].mean\S* .*args\[0\].var\S* args\[1\]")
        self.assertLess(found.error, 1e-5)
        self.assertEqual((found.kernels, counter[...], abs(norm.mean[...]).max()), (1, 0, 0))

    def test_a_sharded_step_with_keys(self):
        with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
            step = jax.jit(
                lambda x, key: (pr.softmax(x), jax.random.fold_in(key, 1)), donate_argnums=1
            )
            found = pr.compare(step, jax.device_put(X, P("d")), jax.random.key(0))
        self.assertEqual((found.kernels, found.results[1].error), (1, 0))
        self.assertLess(found.error, 1e-6)

    def test_it_says_that_plain_jax_does_not_fit(self):
        def step(x):
            if is_plain():  # A terabyte and more.
                positions = jnp.arange(600_001.0)
                pairs = jnp.sin(positions[:, None] * positions[None])
                return (pairs @ pairs)[:8, :64] + (pairs.T @ pairs).max()
            return pr.softmax(x)

        found = pr.compare(step, X)
        self.assertGreater(found.plain.temporary_bytes, device_memory.total_bytes())
        self.assertEqual((found.plain.seconds, found.speedup, found.error), (None, None, None))
        self.assertGreater(found.ours.seconds, 0)
        self.assertIn("Plain JAX does not fit in memory", repr(found))

    def test_it_says_so_too_when_the_allocation_fails(self):
        def step(x):
            return jnp.broadcast_to(x, (3**23, *x.shape)) * 2 if is_plain() else x

        with mock.patch.object(device_memory, "free_bytes", lambda: math.inf):
            self.assertIn("Plain JAX does not fit in memory", repr(pr.compare(step, X)))

    def test_it_says_when_no_kernel_runs_and_shortens_a_long_list(self):
        found = pr.compare(lambda x: [x + i for i in range(12)], X)
        self.assertLen(found.results, 12)
        self.assertRegex(repr(found), r"and 2 more.*\n\nNo call runs as a kernel")

    def test_bad_input_is_named(self):
        with self.assertRaisesRegex(TypeError, "compare: step must be a function"):
            pr.compare(X)
        with self.assertRaisesRegex(TypeError, r"compare: args\[1\]\['w'\] is a ShapeDtypeStruct"):
            pr.compare(jnp.add, X, {"w": jax.ShapeDtypeStruct((), "f4")})

    @parameterized.parameters(
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3e307, 4.5e307], [3e307, 4e307], 0.1),
        ([3e-200, 4.5e-200], [3e-200, 4e-200], 0.1),
        ([np.nan, -np.inf, 3.0], [np.nan, -np.inf, 2.0], 0.5),
        ([np.nan, 1.0], [1.0, 1.0], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([1e-9], [0.0], math.inf),
        ([0.0], [0.0], 0),
        ([], [], 0),
        ([3 + 4.5j], [3 + 4j], 0.1),
        ([2**62, 1, 2, 3], [2**62 + 1, 1, 2, 3], 0.25),
        ([True, False], [True, True], 0.5),
        ([1.0], [1.0, 1.0], math.inf),
    )
    def test_the_error_of_two_arrays(self, ours, plain, error):
        with mock.patch.object(errors, "_STRETCH", 1):
            found = errors.difference("y", np.array(ours), np.array(plain))
        np.testing.assert_allclose(found.error, error, rtol=1e-12)
