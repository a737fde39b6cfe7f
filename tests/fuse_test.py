"""A user's own functions of a row."""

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
    f64,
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


def dtypes_of(results):
    return [y.dtype.name for y in jax.tree.leaves(results)]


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

    def test_narrow_rows_are_computed_in_float32_and_rounded_once(self):
        x = X.astype(jnp.bfloat16)
        fused = pr.fuse(lambda c, i, x: (x * c + i) - i)
        assert_same_bits(fused(2.0, 64, x), x * x.dtype.type(2))
        self.assertEqual(pr.fuse(jnp.sum, out_dtype="float32")(x).dtype, jnp.float32)

    @parameterized.parameters("bfloat16", "float16", "float32")
    def test_results_have_the_dtypes_of_the_plain_function(self, dtype):
        def fn(x, w, h, label):
            stream = x + w
            rows = x * 2, stream, stream.astype(x.dtype), x.astype("float32"), x * h, h, label / 2
            scalars = x.sum(), pr.cross_entropy(x, label), pr.logsumexp(x), x.argmax()
            return rows, scalars, pr.rms_norm(x, w), pr.top_k(x, 2), x.astype("float8_e5m2")

        operands = dict(x=X.astype(dtype), w=W, h=W.astype(jnp.bfloat16), label=np.int32(3))
        plain = jax.eval_shape(fn, **operands | {"x": operands["x"][0]})
        by_position = jax.eval_shape(pr.fuse(fn), *operands.values())
        by_name = jax.eval_shape(pr.fuse(fn), **operands)
        for got in (by_position, by_name):
            self.assertEqual(dtypes_of(got), dtypes_of(plain))

    def test_a_float32_stream_and_a_loss_are_not_rounded(self):
        h, labels = X.astype(jnp.bfloat16), np.arange(3)
        fused = pr.fuse(lambda h, stream, label: (h + stream, pr.cross_entropy(h, label)))
        loss = np.log(np.exp(f64(h)).sum(-1)) - f64(h)[labels, labels]
        assert_close(fused(h, G * 100, labels[:, None]), (f64(h) + G * 100, loss))

    @parameterized.product(
        dtype=["int8", "float8_e4m3fn"], scale_dtype=["float8_e8m0fnu", "float32"]
    )
    def test_dequantizing_gives_float32(self, dtype, scale_dtype):
        values, scales = pr.quantize(X * 1000, dtype, scale_dtype=scale_dtype)
        got = pr.fuse(lambda q, s: q * s)(values, scales)
        self.assertEqual(got.dtype, jnp.float32)
        assert_close(got, f64(values) * f64(scales))

    def test_dequantizing_inside_is_refused_until_the_scales_are_cast(self):
        def round_trip(x, widen):
            values, scales = pr.quantize(x, "int8", scale_dtype="float8_e8m0fnu")
            return values * widen(scales)

        with self.assertRaisesRegex(NotImplementedError, r"no sign.*scales\.astype"):
            pr.fuse(lambda x: round_trip(x, lambda s: s))(X)
        assert_close(pr.fuse(lambda x: round_trip(x, jnp.float32))(X), X, atol=2**-5)

    def test_only_a_cast_gives_8_bits(self):
        def unasked(q):
            return q, q * 2, q.sum(), q.mean(), jnp.var(q), pr.softmax(q), pr.rms_norm(q)

        def asked(q):
            y = q.astype("float32") / 2
            inner = jax.jit(lambda y: y.astype(q.dtype))
            casts = y.astype(q.dtype), jnp.asarray(y, q.dtype), lax.convert_element_type(y, q.dtype)
            return *casts, inner(y), y.max().astype(q.dtype), y.astype("float8_e4m3fn")

        q = X.astype(jnp.float8_e4m3fn)
        self.assertEqual(dtypes_of(jax.eval_shape(pr.fuse(unasked), q)), ["float32"] * 7)
        self.assertEqual(dtypes_of(jax.eval_shape(pr.fuse(asked), q)), ["float8_e4m3fn"] * 6)

    def test_only_the_results_whose_promotion_fails_are_float32(self):
        q, x = X.astype(jnp.float8_e4m3fn), X.astype(jnp.bfloat16)
        mixed = pr.fuse(lambda q, x: (q * x, x * 2, (q * x).astype(x.dtype)))
        self.assertEqual(dtypes_of(mixed(q, x)), ["float32", "bfloat16", "bfloat16"])
        self.assertEqual(pr.fuse(lax.mul)(x, G).dtype, jnp.float32)

    def test_a_dtype_for_each_result(self):
        def fn(x):
            return {"row": x, "pair": (x.sum(), x.argmax()), "narrow": x.astype("float16")}

        wanted = {"row": "float8_e5m2", "pair": jnp.bfloat16, "narrow": None}
        got = pr.fuse(fn, out_dtype=wanted)(X.astype(jnp.bfloat16))
        names = {"row": "float8_e5m2", "pair": ("bfloat16", "int32"), "narrow": "float16"}
        self.assertEqual(jax.tree.map(lambda y: y.dtype.name, got), names)
        pair = pr.fuse(lambda x: (x.sum(), x), out_dtype=("float16", None), total=True)
        self.assertEqual([y.dtype for y in pair(X.astype(jnp.bfloat16))], ["float16", "float32"])

    @parameterized.parameters(BACKENDS)
    def test_a_dot_of_bools(self, backend):
        with on(backend):
            assert_same_bits(pr.fuse(jnp.dot)(X > 1.5, G > 0), ((X > 1.5) & (G > 0)).any(-1))

    @parameterized.parameters(
        ((8, 1000), (8,)),
        ((8, 16), (8,)),
        ((8, 8), (8,)),
        ((40, 10), (40,)),
        ((1, 48, 100), (1, 48)),
        ((4, 4, 100), (4, 4)),
        ((4, 6, 100), (6,)),
        ((4, 6, 100), (4,)),
        ((2, 100), (2,)),
    )
    def test_labels_without_their_last_axis_are_never_a_stack(self, shape, of_labels):
        z, labels = np.ones(shape, "f4"), np.zeros(of_labels, "uint32")
        logits = pr.Logits(z[..., :3], np.ones((3, shape[-1]), "f4"))
        for row in (lambda z, t: (pr.logsumexp(z) - z[t]).sum(), lambda z, t: z.argmax() == t):
            fused = pr.fuse(row)
            calls = (fused, z, labels), (fused, logits, labels)
            for call in (*calls, (jax.vmap(fused), z[None], labels[None])):
                with self.assertRaisesRegex(ValueError, r"labels\[..., None\]"):
                    jax.eval_shape(*call)

    def test_what_all_rows_share_may_be_as_long_as_the_batch(self):
        shared = np.int32([5, 0, 7])
        assert_close(pr.fuse(lambda x, i: x[i])(X, shared[None]), X[:, shared])
        assert_close(pr.fuse(lambda x, i: x[i])(X, shared[:2]), X[:, shared[:2]])
        assert_close(pr.fuse(lambda x, w: x[:3] * w)(X[:, :6], W[:3]), X[:, :3] * W[:3])
        assert_close(pr.fuse(jnp.multiply)(X[:, :3], shared), X[:, :3] * shared)

    def test_axes(self):
        x = normal(0, 2, 3, 4)
        assert_close(pr.fuse(axis=(2, 0), keepdims=True)(jnp.sum)(x), x.sum((0, 2), keepdims=True))
        assert_close(pr.fuse(jnp.argmax, axis=(0, 2))(x), x.swapaxes(0, 1).reshape(3, 8).argmax(-1))
        assert_close(pr.fuse(lambda x: (x, x.sum()))(x[..., :1]), (x[..., :1], x[..., 0]))
