"""Every mode and order of differentiation, and what the backward pass keeps."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from tests.helpers import BACKENDS, assert_close, f64, in_float64, in_turn, normal, on

X, V, W, LABELS = normal(0, 2, 5), normal(1, 2, 5), normal(2, 5), np.int32([3, 0])


def _log_sum(z):
    return np.log(np.exp(z).sum(-1))


def _unit(z):
    return z * ((z * z).mean(-1, keepdims=True) + 1e-6) ** -0.5


# Each formula is analytic, so it takes complex arguments.
SMOOTH = {
    "softmax": (pr.softmax, lambda z: np.exp(z - _log_sum(z)[:, None])),
    "logsumexp": (
        lambda x: pr.logsumexp(x, -1, b=2 + x * x),
        lambda z: _log_sum(z + np.log(2 + z * z)),
    ),
    "layer_norm": (
        lambda x: pr.layer_norm(x, x[0]),
        lambda z: _unit(z - z.mean(-1, keepdims=True)) * z[0],
    ),
    "rms_norm": (pr.rms_norm, _unit),
    "var": (lambda x: pr.var(x * x, -1), lambda z: (z**4).mean(-1) - (z**2).mean(-1) ** 2),
    "prod": (lambda x: pr.prod(x, -1), lambda z: z.prod(-1)),
    "cross_entropy": (
        lambda x: pr.cross_entropy(x, LABELS),
        lambda z: _log_sum(z) - z[[0, 1], LABELS],
    ),
}


def cauchy_derivative(f, order):
    points = 0.05 * np.exp(2j * np.pi * np.arange(32) / 32)
    return np.mean([f(t) / t**order for t in points]).real * math.factorial(order)


def residuals(fn, *args):
    """The shapes and dtypes that the backward pass keeps."""
    return [
        (x.shape, x.dtype.name)
        for x in jax.tree.leaves(jax.eval_shape(lambda *a: jax.vjp(fn, *a)[1], *args))
    ]


class DerivativeTest(parameterized.TestCase):
    @parameterized.parameters(in_turn(backend=BACKENDS, name=list(SMOOTH)))
    def test_forward_mode_and_higher_orders(self, backend, name):
        op, formula = SMOOTH[name]
        weights = normal(3, *formula(f64(X)).shape)
        first = jax.grad(lambda t: (op(X + t * V) * weights).sum())
        with on(backend):
            tangent = jax.jit(lambda x, v: jax.jvp(op, (x,), (v,))[1])(X, V)
            higher = jax.jit(lambda t: jax.jvp(jax.grad(first), (t,), (1.0,)))(0.0)
        assert_close(tangent, formula(f64(X) + 1e-20j * f64(V)).imag / 1e-20)
        want = [
            cauchy_derivative(lambda t: (formula(f64(X) + t * f64(V)) * weights).sum(), k)
            for k in (2, 3)
        ]
        assert_close(higher, want, rtol=2e-5, atol=0)

    def test_hessian_of_prod_at_zeros(self):
        x = np.float32([[2, 0, 3, 4], [0, 5, 0, 2], [0, 0, 0, 2]])
        for derive in (jax.hessian, lambda f: jax.jacfwd(jax.hessian(f))):
            want = in_float64(jax.vmap(derive(jnp.prod)), x)
            assert_close(jax.jit(jax.vmap(derive(pr.prod)))(x), want)

    def test_the_backward_pass_keeps_one_full_size_array(self):
        x, weight = jnp.ones((4, 64), jnp.bfloat16), jnp.ones(64)
        for fn, args in [
            *((op, [x]) for op in (pr.softmax, pr.log_softmax, pr.standardize, pr.mean_normalize)),
            *((lambda x, op=op: op(x, -1), [x]) for op in (pr.logsumexp, pr.std, pr.max, pr.prod)),
            (pr.layer_norm, [x, weight, weight]),
            (pr.add_rms_norm, [x, x, weight]),
            (lambda x: pr.cross_entropy(x, jnp.zeros(4, int), softcap=3.0), [x]),
        ]:
            large = [kept for kept in residuals(fn, *args) if math.prod(kept[0]) > 64]
            self.assertEqual(large, [((4, 64), "bfloat16")])

    def test_each_direction_is_one_named_call(self):
        both = jax.value_and_grad(lambda *a: pr.layer_norm(*a).sum(), (0, 1, 2))
        self.assertEqual(
            [r.name for r in pr.explain(both, X, W, W)], ["layer_norm", "layer_norm_bwd"]
        )
        self.assertIn("layer_norm_bwd", str(jax.make_jaxpr(both)(X, W, W)))
        self.assertIn("layer_norm_bwd", jax.jit(both).lower(X, W, W).as_text(debug_info=True))

    def test_unused_gradients_are_not_computed(self):
        def only_dx(x):
            return jax.vjp(pr.layer_norm, x, W, W)[1](x)[0]

        self.assertEqual(str(jax.make_jaxpr(only_dx)(X)).count("row_map"), 2)
        if jax.__version_info__ >= (0, 11, 2):
            (kernel,) = pr.explain(only_dx, X, target="h100")[-1].plan.kernels
            self.assertLen(kernel.problem.results, 1)

    def test_a_computed_rows_maximum_is_found_again(self):
        """Another kernel might round the row differently, and then no value would equal it."""
        self.assertEqual({s for s, _ in residuals(pr.fuse(lambda x: jnp.max(x * x)), X)}, {X.shape})

    def test_derivatives_keep_the_back_end_of_their_call(self):
        def loss(x):
            with pr.use_backend("xla"):
                return (pr.softmax(x) * V).sum()

        records = pr.explain(jax.grad(loss), X, target="h100")
        self.assertEqual([(r.backend, r.reason) for r in records], [("xla", "chosen by name")] * 2)

    @parameterized.parameters("jax_custom_jvp3", "jax_remat3")
    def test_upcoming_jax_flags(self, flag):
        if flag not in jax.config.values or jax.__version_info__ < (0, 11, 2):
            self.skipTest(f"this JAX has no {flag}")

        def gradient():
            fused = pr.fuse(lambda x: pr.softmax(jax.nn.relu(x)))
            return jax.grad(jax.checkpoint(lambda x: (fused(x) * V).sum()))(X)

        want = gradient()
        self.addCleanup(jax.config.update, flag, jax.config.values[flag])
        jax.config.update(flag, True)
        assert_close(gradient(), want)
