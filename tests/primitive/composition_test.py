"""Batching, control flow, rematerialization and export, against the same formula in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import pallas_reduce as pr
from tests.helpers import BACKENDS, assert_close, in_float64, in_turn, normal, on, python

X, W, B = normal(0, 3, 4, 8), normal(1, 3, 8), normal(2, 8)


def ours(x, w, b):
    return pr.softmax(pr.layer_norm(x, w, b))


def plain(x, w, b):
    return jax.nn.softmax(
        (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-6) * w + b
    )


def gradient(f):
    return jax.grad(lambda *args: jnp.sin(3 * f(*args)).sum(), (0, 1, 2))


def scanned(f):
    return lambda x, w, b: lax.scan(lambda h, w: (h + f(h, w, b), None), x, w)[0]


TRANSFORMS = {
    "batched weights": lambda f: gradient(jax.vmap(f, (0, 0, None))),
    "only weights batched": lambda f: gradient(jax.vmap(f, (None, 0, None))),
    "nested vmap": lambda f: gradient(jax.vmap(jax.vmap(f, (0, 0, None)), (1, None, None))),
    "batch last": lambda f: (
        lambda x, w, b: gradient(jax.vmap(f, (2, 0, None), 2))(x.transpose(1, 2, 0), w, b)
    ),
    "per-example gradients": lambda f: (
        lambda x, w, b: jax.vmap(gradient(f), (0, None, None))(x, w[0], b)
    ),
    "hessian": lambda f: lambda x, w, b: jax.hessian(lambda w: (f(x, w, b) ** 2).sum())(w[0]),
    "scan of checkpoint": lambda f: gradient(scanned(jax.checkpoint(f))),
    "cond": lambda f: gradient(
        lambda x, w, b: lax.cond(b[0] > 0, f, lambda *a: 2 * f(*a), x, w[0], b)
    ),
    "linearize": lambda f: lambda x, w, b: jax.linearize(f, x, w[0], b)[1](x * x, b, w[1]),
}


class CompositionTest(parameterized.TestCase):
    @parameterized.parameters(in_turn(backend=BACKENDS, name=list(TRANSFORMS)))
    def test_transformation(self, backend, name):
        with on(backend):
            got = jax.device_get(jax.jit(TRANSFORMS[name](ours))(X, W, B))
        assert_close(got, in_float64(TRANSFORMS[name](plain), X, W, B), atol=2e-5)

    def test_eager_with_and_without_jit(self):
        want = in_float64(gradient(plain), X, W[0], B)
        assert_close(gradient(ours)(X, W[0], B), want, atol=2e-5)
        with jax.disable_jit():
            assert_close(gradient(ours)(X, W[0], B), want, atol=2e-5)

    def test_the_back_end_is_part_of_jits_cache_key(self):
        compiled = jax.jit(pr.softmax)
        compiled(X)
        with pr.use_backend("mosaic"), self.assertRaisesRegex(ValueError, "NVIDIA GPU"):
            compiled(X)

    def test_sizes_past_32_bits_trace(self):
        x = jax.ShapeDtypeStruct((2**19 + 1, 4096), jnp.bfloat16)
        for fn, shape in [
            (pr.softmax, x.shape),
            (pr.layer_norm, x.shape),
            (lambda x: pr.sum(x, 0), (4096,)),
            (pr.mean, ()),
        ]:
            result = jax.eval_shape(fn, x)
            self.assertEqual((result.shape, result.dtype), (shape, x.dtype))
        with self.assertRaisesRegex(ValueError, "argmax: .* jax_enable_x64"):
            jax.eval_shape(pr.argmax, x)

    def test_symbolic_row_length(self):
        struct = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, n"), jnp.float32)
        exported = jax.export.export(jax.jit(lambda x: (ours(x, None, None), pr.argmax(x, -1))))(
            struct
        )
        assert_close(exported.call(X), (plain(X, 1, 0), np.argmax(X, -1)))

    def test_importing_starts_no_device_and_sets_no_option(self):
        python(
            "-c",
            "import jax, sys; before = dict(jax.config.values); import pallas_reduce;"
            "assert jax.config.values == before;"
            "assert 'jax.experimental.pallas' not in sys.modules;"
            "jax.config.update('jax_num_cpu_devices', 3); assert jax.device_count() == 3",
        )
