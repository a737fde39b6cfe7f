"""Binding a traced program, with no `fuse` around it."""

import jax
import jax.numpy as jnp
from absl.testing import parameterized

from pallas_reduce._src.primitive.bind import bind
from tests.helpers import assert_close, f64, normal
from tests.problems import LENGTH, program_of

X, W = normal(0, 3, LENGTH), normal(1, LENGTH)


def program():
    return program_of(lambda x, w: (x * w, (x * w).sum()), "float32", "float32")


class BindTest(parameterized.TestCase):
    @parameterized.parameters("xla", "llvm")
    def test_one_program_serves_any_batch_and_axis(self, backend):
        terms = f64(X) * W
        got = bind(program(), [jnp.asarray(X), jnp.asarray(W)], (1,), backend=backend)
        assert_close(got, [terms, terms.sum(1, keepdims=True)])
        got = bind(program(), [jnp.asarray(X.T), jnp.asarray(W[:, None])], (0,), backend=backend)
        assert_close(got, [terms.T, terms.sum(1)[None]])

    @parameterized.parameters("xla", "llvm")
    def test_a_result_may_be_summed_over_rows_and_differentiated(self, backend):
        def totals(x, w):
            return bind(program(), [x, w], (1,), backend=backend, summed=[(0,), (0,)])

        terms = f64(X) * W
        assert_close(jax.jit(totals)(X, W), [terms.sum(0)[None], terms.sum(keepdims=True)])
        gradients = jax.jit(jax.grad(lambda *args: sum(map(jnp.sum, totals(*args))), (0, 1)))(X, W)
        assert_close(gradients, (2 * W + 0 * X, 2 * f64(X).sum(0)))
