"""Only real products are taken for dot products and matrix products."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.explain import report
from pallas_reduce._src.passes import marks
from pallas_reduce._src.plan import dots
from tests.helpers import assert_close, f64, normal, on, require_toolchain

PRODUCTS = {
    "dot": lambda a, b: (a * b).sum(),
    "features": lambda a, b: (jnp.exp(a) * jnp.exp(b)).sum(),
    "negated": lambda a, b: (-(a * b)).sum(),
}
LOOKALIKES = {
    "absolute error": lambda a, b: abs(a - b).sum(),
    "squared error": lambda a, b: ((a - b) * (a - b)).sum(),
    "function of a product": lambda a, b: jnp.exp(a * b).sum(),
    "maximum": lambda a, b: jnp.maximum(a, b).sum(),
    "weighted difference": lambda a, b: (a * jnp.tanh(a - b)).sum(),
}
ALL_PAIRS = jax.ShapeDtypeStruct((40, 1, 64), "f4"), jax.ShapeDtypeStruct((1, 30, 64), "f4")


def training(fn):
    return jax.value_and_grad(lambda a, b: (pr.fuse(fn)(a, b) ** 2).sum(), (0, 1))


def log_density(x, y):
    return jax.nn.logsumexp(-((x - y) ** 2))


class DotsTest(parameterized.TestCase):
    @parameterized.parameters(*PRODUCTS, *LOOKALIKES)
    def test_a_matrix_product_only_multiplies_pairs(self, name):
        calls = report.calls_in(training((PRODUCTS | LOOKALIKES)[name]), ALL_PAIRS, "cpu")
        marked = [x.problem.with_graph(marks.mark(x.problem.graph)) for x in calls]
        found = list(map(dots.is_matrix_product, marked))
        self.assertEqual(found, [name in PRODUCTS] * 2)

    def test_pairwise_distances_run_in_kernels(self):
        records = pr.explain(training(LOOKALIKES["absolute error"]), *ALL_PAIRS, target="cpu")
        self.assertEqual([x.backend for x in records], ["llvm", "llvm"])

    def test_a_gpu_kernel_writes_no_term_for_every_pair(self):
        require_toolchain()
        step = training(LOOKALIKES["absolute error"])
        forward, backward = pr.explain(step, *ALL_PAIRS, target="h100")
        self.assertEqual((forward.backend, backward.backend), ("mosaic", "xla"))
        self.assertIn("partial sums", backward.reason)

    def test_a_squared_error_is_planned_like_any_sum(self):
        require_toolchain()
        x = jax.ShapeDtypeStruct((512, 4096), "f4")
        (error,) = pr.explain(pr.fuse(LOOKALIKES["squared error"]), x, x, target="h100")
        (plain,) = pr.explain(pr.fuse(lambda a: (a * a).sum()), x, target="h100")
        self.assertEqual(error.plan.kernels[0].threads, plain.plan.kernels[0].threads)

    @parameterized.parameters(("cpu", "llvm"), ("h100", "mosaic"))
    def test_a_pairwise_logsumexp_trains_in_kernels(self, target, backend):
        if backend == "mosaic":
            require_toolchain()
        points = jax.ShapeDtypeStruct((4096, 1), "f4"), jax.ShapeDtypeStruct((4096,), "f4")
        records = pr.explain(training(log_density), *points, target=target)
        self.assertEqual([x.backend for x in records], [backend, backend])

    @parameterized.parameters("llvm", "ptx")
    def test_the_gradient_of_a_pairwise_logsumexp(self, backend):
        x, y = normal(0, 37, 1), normal(1, 130)
        with on(backend):
            got = jax.jit(jax.grad(lambda *xs: pr.fuse(log_density)(*xs).sum(), (0, 1)))(x, y)
        difference = f64(x) - f64(y)
        weights = np.exp(-(difference**2))
        terms = 2 * difference * weights / weights.sum(1, keepdims=True)
        assert_close(got[0], -terms.sum(1, keepdims=True))
        assert_close(got[1], terms.sum(0))
