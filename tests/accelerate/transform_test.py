"""The wrapper: it takes any call, refuses none, and says when it can do nothing."""

import functools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import pallas_reduce as pr
from tests.accelerate.comparison import AccelerateTestCase, W, X, assert_alike, layer, rms, run


def loss(x, w):
    return jnp.square(layer(x, w)).sum()


def calls_made_by(fn):
    """A measure of work that is the same on every machine."""
    count = 0

    def watch(*_):
        nonlocal count
        count += 1

    sys.setprofile(watch)
    try:
        fn()
    finally:
        sys.setprofile(None)
    return count


class TransformTest(AccelerateTestCase):
    def test_arguments_and_results_may_be_anything(self):
        @pr.accelerate
        def describe(data, axis, *, fn, note=None):
            """Its own words."""
            return {"y": fn(data["x"], axis), "note": note, "axis": axis, "rank": data["x"].ndim}

        found = describe({"x": X, "file": object()}, -1, fn=rms, note="text")
        assert_alike(found.pop("y"), rms(X))
        self.assertEqual(found, {"note": "text", "axis": -1, "rank": 3})
        self.assertEqual((describe.__name__, describe.__doc__), ("describe", "Its own words."))
        self.assertLen(pr.explain(functools.partial(describe, fn=rms), {"x": X}, -1), 1)

    def test_it_decorates_a_method(self):
        class Model:
            scale = 3

            @pr.accelerate
            def apply(self, x):
                return rms(x) * self.scale

        got, kernels = run(Model().apply, X)
        assert_alike(got, rms(X) * 3)
        self.assertEqual(kernels, 1)

    def test_a_weak_type_stays_weak(self):
        def fn():
            return rms(jnp.full((4, 16), 2.0) + 1)

        self.assertEqual(jax.typeof(pr.accelerate(fn)()), jax.typeof(fn()))

    def test_it_works_where_promotion_is_strict(self):
        def fn(x):
            return jax.nn.softmax(x.astype("float32") * 2, where=x > 0).astype(x.dtype)

        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            self.check(fn, 1, [X.astype(jnp.bfloat16)], tolerance=2**-7)

    def test_twice_is_as_good_as_once(self):
        self.check(pr.accelerate(layer), 1)

    def test_the_wrong_order_warns_once_and_changes_nothing(self):
        step = pr.accelerate(jax.grad(loss))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got, kernels = run(step, X, W)
            step(X, W)
        (warning,) = caught
        self.assertIn("jax.grad(pr.accelerate(fn))", str(warning.message))
        self.assertEqual(kernels, 0)
        assert_alike(got, jax.grad(loss)(X, W))

    def test_what_follows_a_derivative_is_still_fused(self):
        def step(x, w):
            return rms(jax.grad(loss)(x, w))

        with self.assertWarnsRegex(UserWarning, "already differentiated"):
            got, kernels = run(pr.accelerate(step), X, W)
        self.assertEqual(kernels, 1)
        assert_alike(got, step(X, W))

    def test_a_step_around_an_accelerated_loss_is_right(self):
        step = jax.grad(pr.accelerate(loss))
        with self.assertWarnsRegex(UserWarning, "already differentiated"):
            assert_alike(pr.accelerate(step)(X, W), jax.grad(loss)(X, W))

    def test_a_function_that_cannot_be_traced_runs_as_it_is(self):
        def fn(x):
            return rms(x) if jnp.sum(x) > 0 else -rms(x)

        with self.assertWarnsRegex(UserWarning, r"accelerate\(fn\): it runs as it is written"):
            assert_alike(pr.accelerate(fn)(X), fn(X))

    def test_the_functions_own_error_is_raised_as_it_is(self):
        with self.assertRaisesRegex(TypeError, "dot_general requires contracting") as raised:
            pr.accelerate(layer)(X, W[:3])
        self.assertIsNone(raised.exception.__context__)
        with self.assertRaisesRegex(TypeError, "accelerate: fn must be a function"):
            pr.accelerate(X)

    def test_the_xla_back_end_leaves_the_program_as_it_is(self):
        with pr.use_backend("xla"):
            ours, plain = (str(jax.make_jaxpr(f)(X, W)) for f in (pr.accelerate(layer), layer))
        self.assertEqual(ours, plain)

    def test_values_with_no_kernel_are_left_alone(self):
        for x in (X * 1j, X[:0], X.astype(jnp.float8_e4m3fn)):
            with self.subTest(dtype=x.dtype.name, size=x.size):
                fn = pr.accelerate(lambda x: x - jnp.sum(x, -1, keepdims=True))
                want = jax.jit(fn.__wrapped__)(x).astype("complex64")
                np.testing.assert_allclose(fn(x).astype("complex64"), want, atol=1e-5)
                self.assertNotEmpty(pr.explain(fn, x).left_alone)

    def test_the_work_is_linear_in_the_depth(self):
        def calls(depth):
            def deep(x, w):
                for _ in range(depth):
                    x = layer(x, w) * w[0]
                return x

            return calls_made_by(lambda: jax.make_jaxpr(pr.accelerate(deep))(X, W))

        calls(3)  # It fills the caches.
        self.assertLess(calls(64), 4.2 * calls(16))
