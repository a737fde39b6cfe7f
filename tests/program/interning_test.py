"""Equal programs are one program, and programs that differ in anything stay apart."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends.llvm.runtime import compiler
from tests.helpers import assert_close, normal, on, require_toolchain
from tests.problems import program_of
from tools.ptx import offline

X = normal(0, 4, 72)


def twelve_layers(make_layer):
    """Each layer is traced by itself, as those of a model's twelve modules are."""

    def loss(x, scales):
        for scale in scales:
            x = jnp.sin(make_layer()(x, scale))
        return x.sum()

    return jax.grad(loss, (0, 1)), X, list(normal(1, 12, 72))


LAYERS = {
    "operation": lambda: pr.layer_norm,
    "fused": lambda: pr.fuse(lambda x, scale: x * jax.lax.rsqrt((x * x).mean()) * scale),
    "custom rule": lambda: pr.fuse(lambda x, scale: pr.softmax(x) * scale),
}


class InterningTest(parameterized.TestCase):
    def test_equal_functions_give_one_program(self):
        self.assertIs(program_of(lambda x: x / x.sum()), program_of(lambda y: y / jnp.sum(y)))

    @parameterized.parameters(
        (lambda x: x * 0.0, lambda x: x * -0.0),
        (lambda x: x**2, lambda x: x**3),
        (lambda x: x - x.max(), lambda x: x.max() - x),
        (lambda x: x.max(), lambda x: x.min()),
        (lambda x: x * x, lambda x: x * jax.lax.stop_gradient(x)),
    )
    def test_other_functions_stay_apart(self, first, second):
        self.assertIsNot(program_of(first), program_of(second))

    def test_equal_values_with_other_custom_rules_keep_their_gradients(self):
        def with_slope(slope):
            rounded = jax.custom_jvp(lambda x: jnp.round(x))
            rounded.defjvp(lambda xs, dxs: (rounded(*xs), slope * dxs[0]))
            return pr.fuse(lambda x: rounded(x).sum())

        gradients = jax.grad(lambda x, y: with_slope(2)(x) + with_slope(3)(y), (0, 1))(X[0], X[0])
        assert_close(gradients, (np.full(72, 2), np.full(72, 3)))

    def test_closed_over_arrays_keep_their_values(self):
        results = jax.jit(lambda x: [pr.fuse(lambda x, w=w: x * w)(x) for w in X[:2]])(X)
        assert_close(results, [X * X[0], X * X[1]])

    @parameterized.parameters(list(LAYERS))
    def test_twelve_equal_layers_write_two_cpu_kernels(self, name):
        step, *args = twelve_layers(LAYERS[name])
        with on("llvm"), mock.patch.object(compiler, "build", wraps=compiler.build) as build:
            text = jax.jit(step).lower(*args).compile().as_text()
        self.assertEqual(text.count('custom_call_target="pallas_reduce_kernel"'), 24)
        self.assertEqual(build.call_count, 2)

    @parameterized.parameters(list(LAYERS))
    def test_twelve_equal_layers_write_two_gpu_kernels(self, name):
        require_toolchain()
        from pallas_reduce._src.backends.mosaic.emitter import body

        with mock.patch.object(body, "emit", wraps=body.emit) as emit:
            offline.lower_for(*twelve_layers(LAYERS[name]))
        self.assertEqual(emit.call_count, 2)
