"""A user's own functions of a row."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax

import pallas_reduce as pr
from tests.helpers import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    default_promotion,
    in_float64,
    in_turn,
    normal,
    on,
    vjp,
)

X, G, W = normal(0, 3, 40), normal(1, 3, 40), normal(2, 40)
FUNCTIONS = {
    "moments": lambda x, w: (x - jnp.mean(x)) / jnp.sqrt(jnp.var(x) + 1) * w + jnp.std(x),
    "selects": lambda x, w: jnp.where(x > w, jnp.clip(x, -0.5, 0.5), jnp.abs(x)) / jnp.max(x * w),
    "activations": lambda x, w: jax.nn.gelu(x) + jax.nn.silu(w) * jnp.tanh(x) + jax.nn.relu(x),
    "erf": lambda x, w: lax.erf(x) * jax.nn.gelu(w, approximate=False) + jax.nn.softplus(x),
    "softmax": lambda x, w: jax.nn.softmax(x * w) + jax.nn.log_softmax(x) * jax.nn.logsumexp(w),
    "positions": lambda x, w: x * (jnp.arange(x.size) <= jnp.argmax(w)) + jnp.arange(x.size) % 3,
    "products": lambda x, w: x / jnp.linalg.norm(x) * jnp.dot(x, w) + jnp.prod(1 + x / 64),
    "keepdims": lambda x, w: x - jnp.min(x + w, keepdims=True) * jnp.all(x < 9),
    "powers": lambda x, w: (1 + x * x) ** 0.3 + jnp.expm1(w) * x**-2 / 1e4 + jnp.log1p(x**2),
    "waves": lambda x, w: jnp.sin(x) * jnp.cos(w) + jnp.round(x * 2) + jnp.floor(w) * jnp.sign(x),
}


class FuseTest(parameterized.TestCase):
    def setUp(self):
        self.enter_context(default_promotion())

    @parameterized.parameters(in_turn(backend=BACKENDS, name=list(FUNCTIONS)))
    def test_ordinary_jax_numpy(self, backend, name):
        def plain(g, x, w):
            y, pull = jax.vjp(jax.vmap(FUNCTIONS[name], (0, None)), x, w)
            return y, *pull(g)

        with on(backend):
            got = vjp(pr.fuse(FUNCTIONS[name]), G, X, W)
        for a, b in zip(got, in_float64(plain, G, X, W), strict=True):
            assert_close(a, b, atol=2e-5 * np.abs(b).max())

    @parameterized.parameters(BACKENDS)
    def test_each_elementary_function_and_its_derivative(self, backend):
        names = """arccos arcsin arcsinh arctan arctanh cbrt ceil cosh exp2 log
        log2 log10 sinh sqrt tan"""
        unary = [*(getattr(jnp, name) for name in names.split()), lax.erfc, lax.logistic, lax.rsqrt]
        unary += [
            lambda x: jnp.arccosh(2 + x),
            lambda x: jnp.arctan2(x, 2.0),
            lambda x: lax.round(5 * x),
        ]

        def values(x):
            return [y for f in unary for y in jax.jvp(f, (x,), (x,))]

        x = np.linspace(0.02, 0.93, 16, dtype="f4")
        with on(backend):
            assert_close(pr.fuse(values)(x), in_float64(values, x), atol=0)

    @parameterized.parameters(BACKENDS)
    def test_every_kind_of_operand_and_result(self, backend):
        table = normal(3, 40)

        def fn(x, w, t, c):
            return {
                "row": x * w + t * c + table,
                "scalars": (x.sum() * t, x.argmin(), (x > 1).any()),
            }

        with on(backend):
            got = pr.fuse(fn)(X, W, X[:, :1], c=2.0)
        scalars = X.sum(-1) * X[:, 0], X.argmin(-1), (X > 1).any(-1)
        assert_close(got, {"row": X * W + X[:, :1] * 2 + table, "scalars": scalars})

    @parameterized.parameters([*BACKENDS, "triton"])
    def test_integer_arithmetic(self, backend):
        def fn(a, b):
            narrow = a.astype("int8") * b.astype("int8")
            floats = (a * 1e9).astype("int32"), (a * 2.5).astype("uint8")
            return (
                a // b,
                lax.rem(a, b),
                a << b,
                a >> b,
                ~a ^ abs(b),
                narrow,
                narrow.sum(dtype="int8"),
                *floats,
            )

        a, b = np.int32([[7, -7, 100, -(2**31), 5, 0]]), np.int32([[2, 2, 0, -1, 40, -3]])
        with on(backend):
            assert_same_bits(pr.fuse(fn)(a, b), jax.vmap(fn)(a, b))

    @parameterized.parameters([*BACKENDS, "triton"])
    def test_explicit_rounding_inside_is_kept(self, backend):
        x = X * np.float32([[1], [1e-6], [1e5]])
        with on(backend), np.errstate(over="ignore"):
            for dtype in (jnp.bfloat16, jnp.float16):
                got = pr.fuse(lambda x, d=dtype: x.astype(d).astype("f4") * 3)(x)
                assert_same_bits(got, x.astype(dtype).astype("f4") * 3)

    def test_closed_over_tracers_get_gradients(self):
        def loss(w, c):
            return pr.fuse(lambda x: jnp.sum(x * w) * c)(X).sum()

        assert_close(jax.grad(loss, (0, 1))(W, 2.0), (2 * X.sum(0), (X @ W).sum()), atol=1e-5)

    def test_library_operations_work_inside(self):
        fused = pr.fuse(lambda x, w: pr.softmax(pr.layer_norm(x, w), where=x > -1) * pr.var(x))

        def apart(x, w):
            return pr.softmax(pr.layer_norm(x, w), where=x > -1) * pr.var(x, -1, keepdims=True)

        self.assertLen(pr.explain(fused, X, W), 1)
        assert_close(vjp(fused, G, X, W), vjp(apart, G, X, W))

    def test_a_custom_jvp_is_honoured_with_its_closure(self):
        @jax.custom_jvp
        def straight_through(x):
            return jnp.round(x)

        straight_through.defjvp(lambda xs, dxs: (straight_through(*xs), dxs[0] * W))
        assert_close(vjp(pr.fuse(straight_through), G, X), (X.round(), G * W))

    def test_dtypes(self):
        x, seen = X.astype(jnp.bfloat16), []
        fused = pr.fuse(lambda c, i, x, w: seen.append(x.dtype) or x * w * c + i)
        self.assertEqual(fused(2.0, 1, x, W).dtype, jnp.bfloat16)
        self.assertEqual(seen, [jnp.float32])
        self.assertEqual(pr.fuse(jnp.sum, out_dtype="float32")(x).dtype, jnp.float32)

    def test_a_dtype_for_each_result(self):
        def fn(x):
            return {"row": x, "pair": (x.sum(), x.argmax()), "narrow": x.astype("float16")}

        wanted = {"row": "float8_e5m2", "pair": jnp.bfloat16, "narrow": None}
        got = pr.fuse(fn, out_dtype=wanted)(X.astype(jnp.bfloat16))
        names = {"row": "float8_e5m2", "pair": ("bfloat16", "int32"), "narrow": "float16"}
        self.assertEqual(jax.tree.map(lambda y: y.dtype.name, got), names)
        pair = pr.fuse(lambda x: (x.sum(), x), out_dtype=("float16", None), total=True)
        self.assertEqual([y.dtype for y in pair(X.astype(jnp.bfloat16))], ["float16", "float32"])

    def test_rounding_a_float32_loss_warns_once(self):
        x, labels = X.astype(jnp.bfloat16), np.zeros((3, 1), "i4")
        loss = pr.fuse(lambda x, label: pr.cross_entropy(x, label))
        with warnings.catch_warnings(record=True, action="always") as caught:
            results = [loss(x, labels), loss(x[:2], labels[:2]), jax.jit(loss)(x, labels)]
        self.assertEqual([y.dtype for y in results], [jnp.bfloat16] * 3)
        (warning,) = caught
        self.assertIn("out_dtype", str(warning.message))
        self.assertEqual(warning.filename, __file__)

    def test_other_roundings_do_not_warn(self):
        x, label = X.astype(jnp.bfloat16), np.int32(0)
        with warnings.catch_warnings(action="error"):
            for fn in (jnp.sum, pr.softmax, pr.logsumexp, jnp.argmax):
                pr.fuse(fn)(x)
            pr.fuse(pr.cross_entropy)(X, label)
            for dtype in ("float32", "bfloat16"):
                self.assertEqual(pr.fuse(pr.cross_entropy, out_dtype=dtype)(x, label).dtype, dtype)

    @parameterized.parameters(BACKENDS)
    def test_a_dot_of_bools(self, backend):
        with on(backend):
            assert_same_bits(pr.fuse(jnp.dot)(X > 1.5, G > 0), ((X > 1.5) & (G > 0)).any(-1))

    def test_axes(self):
        x = normal(0, 2, 3, 4)
        assert_close(pr.fuse(axis=(2, 0), keepdims=True)(jnp.sum)(x), x.sum((0, 2), keepdims=True))
        assert_close(pr.fuse(jnp.argmax, axis=(0, 2))(x), x.swapaxes(0, 1).reshape(3, 8).argmax(-1))
        assert_close(pr.fuse(lambda x: (x, x.sum()))(x[..., :1]), (x[..., :1], x[..., 0]))
