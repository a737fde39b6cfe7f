"""Functions of `Logits` equal the same functions of `x @ weight`, chunk edges included."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.head import products
from tests.head import chunking
from tests.head.chunking import BIAS, LABELS, TEACHER, W, X, chunk_counts, with_gradients
from tests.helpers import BACKENDS, assert_close, default_promotion, f64, in_float64, normal, on

RAMP = np.linspace(0.5, 1.5, 101, dtype="f4")


@jax.custom_jvp
def ramped(z):
    return z * RAMP


ramped.defjvp(lambda primals, tangents: (ramped(*primals), tangents[0] * RAMP))

# Each with the number of chunks of its forward call, which tells classes (6) from tokens (4).
ROW_FUNCTIONS = {
    "sums and products": (lambda z: (z.sum(), jax.lax.stop_gradient(1 + z / 99).prod()), 6),
    "a product's gradient": (lambda z: (1 + z / 99).prod(), 4),
    "any and all": (lambda z: ((z > 3).any(), (z > -3).all(), z.sum()), 6),
    "positions": (lambda z: (z.argmax(), z.argmin(), (z * jnp.arange(101.0) / 99).sum()), 6),
    "weighted exponentials": (lambda z: pr.logsumexp(z, b=jnp.asarray(RAMP)), 6),
    "a constant row in a custom rule": (lambda z: ramped(z).sum(), 6),
    "moments": (lambda z: pr.var(z), 4),
    "a margin": (lambda z: z.max() - z.min(), 6),
    "two stages": (lambda z: (jax.nn.softmax(z) ** 2).sum(), 4),
    "a constant": (lambda z: (z.sum(), 2.0), 6),
}


class ValueTest(chunking.ChunkedTestCase):
    @parameterized.parameters([*BACKENDS, "triton"])
    def test_cross_entropy_runs_on_chunks_of_classes(self, backend):
        def loss(x, w, b):
            return pr.cross_entropy(pr.Logits(x, w, b), LABELS)

        self.assertEqual(chunk_counts(with_gradients(loss), X, W, BIAS), [6, 1, 6])
        with on(backend):
            got = jax.device_get(jax.jit(with_gradients(loss))(X, W, BIAS))
        plain = with_gradients(lambda x, w, b: chunking.cross_entropy(x @ w + b))
        assert_close(got, in_float64(plain, X, W, BIAS), atol=1e-5)

    @parameterized.parameters(BACKENDS)
    def test_two_stages_run_on_tokens_forward_and_on_classes_back(self, backend):
        def loss(x, w, teacher_x, teacher_w, t):
            target = pr.Logits(teacher_x, teacher_w.T, transposed=True)
            return pr.kl_divergence(pr.Logits(x, w), target, temperature=t)

        args = X, W, *TEACHER, np.float32(1.5)
        self.assertEqual(chunk_counts(with_gradients(loss), *args), [4, 6])
        with on(backend):
            got = jax.device_get(jax.jit(with_gradients(loss))(*args))
        plain = with_gradients(lambda x, w, a, b, t: chunking.kl(x @ w / t, a @ b / t))
        assert_close(got, in_float64(plain, *args), atol=1e-5)

    @parameterized.parameters(list(ROW_FUNCTIONS))
    def test_any_row_function(self, name):
        row, count = ROW_FUNCTIONS[name]

        def ours(x, w):
            return pr.fuse(row)(pr.Logits(x, w))

        def plain(x, w):
            with on("xla"):
                return jax.vmap(jax.vmap(row))(x @ w)

        self.assertEqual(chunk_counts(with_gradients(ours), X, W)[0], count)
        with on("llvm"):
            self.assert_trains_alike(ours, plain, X, W, atol=5e-5)

    def test_operands_of_every_kind_broadcast_and_have_gradients(self):
        def row(z, *, full, weight, own, common):
            return (pr.softmax(z * own) * (full + weight)).sum() * common

        def ours(x, w, b, *others):
            named = dict(zip(("full", "weight", "own", "common"), others, strict=True))
            return pr.fuse(row)(pr.Logits(x, w, b), **named)

        def plain(x, w, b, full, weight, own, common):
            return (jax.nn.softmax((x @ w + b) * own) * (full + weight)).sum(-1) * common

        others = normal(5, 3, 2, 7, 101), BIAS, normal(6, 2, 1, 1), np.float32(0.5)
        self.assert_trains_alike(ours, plain, X[:1], W, normal(7, 7, 1), *others)

    def test_closed_over_values_have_gradients(self):
        def ours(x, row, scalar):
            return pr.fuse(lambda z: pr.logsumexp(z * scalar + row))(pr.Logits(x, W))

        def plain(x, row, scalar):
            return jax.nn.logsumexp(x @ W * scalar + row, -1)

        self.assert_trains_alike(ours, plain, X, BIAS, np.float32(0.5))

    def test_the_reducers_that_take_logits(self):
        mask = BIAS > -1

        def of(lib, z):
            lse = pr.logsumexp if lib is pr else jax.nn.logsumexp
            return lse(z, -1, RAMP, True, where=mask), lib.argmax(z, -1), lib.argmin(z, 2)

        self.assert_trains_alike(
            lambda x, w: of(pr, pr.Logits(x, w)), lambda x, w: of(jnp, x @ w), X, W
        )

    def test_argmax_takes_the_first_tie_and_the_first_nan_of_all_chunks(self):
        bias = np.zeros((3, 101), "f4")
        bias[0, [17, 90, 100]] = 1
        bias[1, [3, 88, 97]] = np.inf, np.nan, np.nan
        bias[2] = -np.inf
        logits = pr.Logits(np.zeros((3, 5), "f4"), W, bias)
        self.assertEqual(jax.jit(lambda z: pr.argmax(z, -1))(logits).tolist(), [17, 88, 0])

    def test_chunks_of_only_minus_infinity_and_of_huge_logits(self):
        bias = np.where(np.arange(101) < 60, -np.inf, 1e4).astype("f4")
        labels = 60 + LABELS % 41

        def ours(x, w):
            return pr.cross_entropy(pr.Logits(x, w, bias), labels)

        def plain(x, w):
            return chunking.cross_entropy(x @ w + bias, labels)

        # Whole numbers stay exact beside the bias.
        self.assert_trains_alike(ours, plain, X.round(), W.round(), atol=2e-3)

    def test_all_options_of_cross_entropy_with_their_gradients(self):
        labels = np.where(LABELS == 2, -1, LABELS)

        def loss(logits, smoothing, z_loss, cap):
            options = dict(label_smoothing=smoothing, z_loss=z_loss, softcap=cap)
            mask = (np.arange(101) < 3) | (np.arange(101) > 10)
            return pr.cross_entropy(logits, labels, ignore_index=-1, where=mask, **options)

        def plain(x, w, *options):
            with on("xla"):
                return loss(x @ w, *options)

        args = X, W, *np.float32([0.1, 0.01, 4.0])
        ours = lambda x, w, *options: loss(pr.Logits(x, w), *options)  # noqa: E731
        # The cap's gradient is a second stage, which is one more loop over the classes.
        self.assertEqual(chunk_counts(with_gradients(ours), *args), [6, 1, 6, 1, 6])
        self.assert_trains_alike(ours, plain, *args)

    def test_a_label_out_of_range_spoils_the_gradient_only_if_its_loss_is_used(self):
        labels = np.where(LABELS == 2, -100, LABELS)

        def loss(x, w, is_used):
            return jnp.where(is_used, pr.linear_cross_entropy(x, w, labels), 0)

        self.assert_trains_alike(
            lambda x, w: loss(x, w, labels >= 0),
            lambda x, w: chunking.cross_entropy(x @ w) * (labels >= 0),
            X,
            W,
        )
        value, (dx, _) = jax.jit(with_gradients(lambda x, w: loss(x, w, True)))(X, W)
        np.testing.assert_array_equal(np.isnan(value), labels < 0)
        np.testing.assert_array_equal(np.isnan(dx).all(-1), labels < 0)

    @parameterized.parameters(
        lambda z: z.max(),
        lambda z: jnp.where(z == z.max(), z, 0).sum(),
        lambda z: jnp.where(z - z.max() >= 0, z, 0).sum(),
        lambda z: jnp.where(z <= 1.0 * z.min(), z, 0).sum(),
        lambda z: jnp.where(z >= z[z.argmax()], z, 0).sum(),
        lambda z: jnp.where(z >= z[7], z, 0).sum(),
    )
    def test_an_extreme_that_is_compared_with_the_logits_is_found_again(self, row):
        """Another product may round them differently, and a saved extreme would match none."""
        step = with_gradients(lambda x, w: pr.fuse(row)(pr.Logits(x, w)))
        backward = pr.explain(step, X, W)[-1]
        self.assertEqual((backward.name, backward.shape[-1]), ("fuse_bwd", 101))

    @parameterized.parameters(
        lambda z: pr.top_k(z, 2)[0][-1],
        lambda z: (jax.lax.top_k(z, 3)[0] * 1.0).min(),
        lambda z: pr.top_k(z, 3)[0][jnp.int32(1)],
        lambda z: z[pr.top_k(z, 2)[1][-1]],
        lambda z: z[7],
    )
    def test_a_logit_keeps_its_gradient_beside_its_own_value(self, level):
        """Here the backward pass rounds every logit down, as another matrix product might."""
        row = pr.fuse(lambda z: jnp.where(z >= level(z), z, 0).sum())
        pull = jax.jit(lambda w: jax.vjp(lambda w: row(pr.Logits(X, w)), w)[1])(W)
        exact = products._product
        with mock.patch.object(products, "_product", lambda *args: exact(*args) - 2e-6):
            (got,) = jax.jit(lambda pull: pull(np.ones((2, 7), "f4")))(pull)
        z = X @ W
        is_kept = z >= np.asarray(jax.vmap(jax.vmap(level))(z))[..., None]
        assert_close(got, np.einsum("bth,btv->hv", f64(X), is_kept), atol=1e-5)

    def test_a_comparison_that_no_gradient_needs_costs_nothing(self):
        @pr.fuse
        def row(z):
            peak = jax.lax.stop_gradient(z.max())
            return jnp.log(jnp.exp(z - peak).sum()), (z == peak).sum()

        self.assertEqual(chunk_counts(with_gradients(lambda x: row(pr.Logits(x, W))), X), [4, 6])


class TypeTest(chunking.ChunkedTestCase):
    @parameterized.parameters(
        ("bfloat16", "bfloat16"), ("float16", "float16"), ("float32", "bfloat16")
    )
    def test_results_are_float32_and_gradients_have_their_primals_dtype(self, of_x, of_w):
        args = X.astype(jnp.dtype(of_x)), W.astype(jnp.dtype(of_w)), BIAS.astype(jnp.dtype(of_w))
        row = pr.fuse(lambda z: pr.entropy(z))
        with default_promotion():
            y, gradients = jax.jit(with_gradients(lambda *a: row(pr.Logits(*a))))(*args)
        plain = with_gradients(lambda x, w, b: chunking.entropy(x @ w + b))
        want, wanted = in_float64(plain, *args)
        self.assertEqual([a.dtype for a in (y, *gradients)], ["float32", of_x, of_w, of_w])
        assert_close(y, want, atol=1e-5)
        for got, exact in zip(gradients, wanted, strict=True):
            assert_close(got, exact, atol=2**-7 * np.abs(exact).max())

    @parameterized.parameters(("float8_e4m3fn", False), ("float8_e5m2", True))
    def test_float8(self, dtype, total):
        args = X.astype(jnp.dtype(dtype)), W.astype(jnp.dtype(dtype))
        row = pr.fuse(lambda z, t: pr.cross_entropy(z, t, ignore_index=-1), total=total)
        ours = jax.value_and_grad(lambda *a: row(pr.Logits(*a), LABELS[..., None]).sum(), (0, 1))
        plain = jax.value_and_grad(lambda x, w: chunking.cross_entropy(x @ w).sum(), (0, 1))
        (y, gradients), (want, wanted) = jax.jit(ours)(*args), in_float64(plain, *args)
        assert_close(y, want)
        for got, exact in zip(gradients, wanted, strict=True):
            self.assertEqual(got.dtype, dtype)
            assert_close(got, exact, rtol=float(jnp.finfo(dtype).eps), atol=2**-7)

    def test_float64(self):
        x, w = X.astype("f8"), W.astype("f8")
        with jax.enable_x64(True):
            got = jax.jit(with_gradients(lambda *a: pr.entropy(pr.Logits(*a))))(x, w)
        want = in_float64(with_gradients(lambda x, w: chunking.entropy(x @ w)), x, w)
        assert_close(got, want, rtol=1e-12, atol=1e-13)

    @parameterized.parameters(
        ((0, 5), 101), ((2, 0, 5), 101), ((5,), 1001), ((300, 5), 1), ((9, 0), 101), ((1, 1), 1)
    )
    def test_odd_shapes(self, shape, classes):
        x, w = normal(0, *shape), normal(1, shape[-1], classes)

        def ours(x, w):
            return pr.logsumexp(pr.Logits(x, w), -1), pr.entropy(pr.Logits(x, w))

        def plain(x, w):
            return jax.nn.logsumexp(x @ w, -1), chunking.entropy(x @ w)

        self.assert_trains_alike(ours, plain, x, w, atol=5e-5)

    def test_keepdims_and_out_dtype(self):
        fused = pr.fuse(lambda z: {"sum": z.sum()}, keepdims=True, out_dtype="bfloat16")
        result = jax.eval_shape(fused, pr.Logits(X, W))["sum"]
        self.assertEqual((result.shape, result.dtype), ((2, 7, 1), jnp.bfloat16))

    def test_the_precision_in_force_at_the_call_reaches_every_product(self):
        def loss(x, w):
            with jax.default_matmul_precision("highest"):
                return pr.linear_cross_entropy(x, w, LABELS).sum()

        text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(X, W).as_text()
        products = [line for line in text.splitlines() if "dot_general" in line]
        self.assertEqual(["HIGHEST" in line for line in products], [True] * 4)
