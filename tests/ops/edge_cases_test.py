"""Small inputs for the faults that users of fused kernels meet: masks, NaN, tails and ranges."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from numpy.testing import assert_array_equal

import pallas_reduce as pr
from pallas_reduce._src.check import oracle
from tests.helpers import BACKENDS, assert_close, assert_same_bits, f64, normal, on, vjp

INF, NAN = np.inf, np.nan
BF16_ULP, F16_ULP = 2.0**-7, 2.0**-10
f32 = np.float32


def exact(formula, g, *operands, keep=True):
    """The oracle's result and gradients, along the last axis."""
    with np.errstate(all="ignore"):
        rank = np.ndim(operands[0])
        wide = [f64(x).reshape((1,) * (rank - np.ndim(x)) + np.shape(x)) for x in operands]
        expected = formula((rank - 1,), keep, f64(g), *wide)
    shapes = [np.shape(g), *map(np.shape, operands)]
    return [e.value.reshape(s) for e, s in zip(expected, shapes, strict=True)]


def value(formula, x):
    return exact(formula, np.ones(x.shape), x)[0]


class OnEachBackend(parameterized.TestCase):
    backend = None

    def setUp(self):
        self.enter_context(on(self.backend))


class Masks:
    def test_fully_masked_row(self):
        x, g = normal(0, 2, 5), normal(1, 2, 5)
        keep = np.array([[False] * 5, [True, False, True, True, False]])
        for op, formula, fill in [
            (pr.softmax, oracle.softmax, 0),
            (pr.log_softmax, oracle.log_softmax, -INF),
        ]:
            y, dx = exact(formula, g, x, keep=keep)
            y[0], dx[0] = fill, 0
            assert_close(vjp(lambda x, op=op: op(x, where=keep), g, x), (y, dx))
        total = np.exp(f64(x[1])) @ keep[1]
        want = [-INF, np.log(total)], keep * np.exp(f64(x)) / total
        assert_close(vjp(lambda x: pr.logsumexp(x, -1, where=keep), np.ones(2), x), want)

    def test_logsumexp_of_only_negative_infinity(self):
        x = f32([[-INF, -INF, -INF], [0.0, -INF, np.log(3)]])
        want = [-INF, np.log(4)], [[0, 0, 0], [0.25, 0, 0.75]]
        assert_close(vjp(lambda x: pr.logsumexp(x, -1), np.ones(2), x), want)

    def test_long_runs_of_negative_infinity_are_harmless(self):
        for n in (5000, 70_001):
            x = np.full((3, n), -INF, f32)
            x[0, -2:], x[1, :2] = -200, 200
            y = np.where(np.isfinite(x), 0.5, 0)
            y[2] = NAN
            assert_close(pr.softmax(x), y)
            assert_close(pr.logsumexp(x, -1), [np.log(2) - 200, np.log(2) + 200, -INF])

    def test_masked_outlier_in_the_softmax_family(self):
        x = f32([[0.0, junk, np.log(3)] for junk in (500.0, INF, NAN)])
        keep = np.tile([True, False, True], (3, 1))
        want = [np.log(4)] * 3, [[0.25, 0, 0.75]] * 3
        assert_close(vjp(lambda x: pr.logsumexp(x, -1, where=keep), np.ones(3), x), want)
        g = f32([[1, 7, 0], [1, NAN, 0], [1, INF, 0]])
        want = [[0.25, 0, 0.75]] * 3, [[3 / 16, 0, -3 / 16]] * 3
        assert_close(vjp(lambda x: pr.softmax(x, where=keep), g, x), want)
        assert_close(vjp(lambda x: pr.log_softmax(x, where=keep), g, x)[1], [[0.75, 0, -0.75]] * 3)

    def test_masked_nan_in_reducers(self):
        x, keep = f32([1, NAN, 2, 6]), np.array([True, False, True, True])
        for op, y, dx in [
            (pr.mean, 3, [1 / 3, 0, 1 / 3, 1 / 3]),
            (pr.var, 14 / 3, [-4 / 3, 0, -2 / 3, 2]),
            (pr.prod, 12, [12, 0, 6, 2]),
            (pr.sum, 9, [1, 0, 1, 1]),
        ]:
            assert_close(vjp(lambda x, op=op: op(x, 0, where=keep), 1.0, x), (y, dx))

    def test_masked_nan_in_norms_stays_at_its_position(self):
        x, g, scale = normal(2, 3, 6) + 3, normal(3, 3, 6), normal(4, 6)
        keep = np.array([[1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 1], [0] * 6], bool)
        spoiled = np.where(keep, x, f32([[NAN], [INF], [NAN]]))
        for name, weights in [
            ("layer_norm", [scale]),
            ("rms_norm", [scale]),
            ("standardize", []),
            ("center", []),
            ("mean_normalize", []),
        ]:
            y, dx, *dw = vjp(
                lambda *a, n=name: getattr(pr, n)(*a, where=keep), g, spoiled, *weights
            )
            want = exact(getattr(oracle, name), (g * keep)[:2], x[:2], *weights, keep=keep[:2])
            assert_close((y[keep], dx[:2], *dw), (want[0][keep[:2]], *want[1:]))
            assert_array_equal(dx[2], 0)
            self.assertFalse(np.isfinite(y[~keep]).any())


class SpecialValues:
    def test_positive_infinity_spoils_only_its_row(self):
        x = f32([[1, INF, 2], [INF, -INF, INF], [0, 0, 0]])
        assert_close(pr.logsumexp(x, -1), [INF, INF, np.log(3)])
        assert_close(pr.softmax(x), [[NAN] * 3, [NAN] * 3, [1 / 3] * 3])
        assert_close(pr.log_softmax(x), [[NAN] * 3, [NAN] * 3, [-np.log(3)] * 3])

    def test_nan_wins(self):
        for n in (5, 5000):
            x = np.tile(np.arange(n, dtype=f32), (4, 1))
            x[[0, 1, 1, 2], [0, n // 2, n - 1, n - 1]] = NAN
            assert_close(pr.max(x, -1), [NAN, NAN, NAN, n - 1])
            assert_close(pr.min(x.T, 0), [NAN, NAN, NAN, 0])
            assert_array_equal(pr.argmax(x, -1), [0, n // 2, n - 1, n - 1])
            assert_array_equal(pr.argmin(x, -1), [0, n // 2, n - 1, 0])
            assert_array_equal(np.isnan(pr.softmax(x)).all(-1), [True, True, True, False])

    def test_signed_zeros(self):
        for n in (3, 5000):
            x = np.tile(f32([[-0.0], [0.0], [-0.0], [0.0]]), n)
            x[:2, 1] *= -1
            assert_array_equal(np.signbit(pr.max(x, -1)), [False, False, True, False])
            assert_array_equal(np.signbit(pr.min(x, -1)), [True, True, True, False])

    def test_tied_extremes_share_the_gradient(self):
        x, want = np.zeros((2, 5000), f32), np.zeros((2, 5000))
        x[0, [1, 2, 4999]], want[0, [1, 2, 4999]] = 4, 2
        x[1, 77], want[1, 77] = 4, 5
        assert_close(vjp(lambda x: pr.max(x, -1), [6, 5], x)[1], want)
        assert_close(vjp(lambda x: pr.min(x, -1), [6, 5], -x)[1], want)
        assert_array_equal(pr.argmax(x, -1), [1, 77])

    def test_std_of_a_constant_row_has_no_gradient(self):
        want = [0, 2], [[0, 0, 0, 0], [-0.25, -0.25, 0.25, 0.25]]
        assert_close(vjp(lambda x: pr.std(x, -1), [1, 1], f32([[2, 2, 2, 2], [1, 1, 5, 5]])), want)
        for result in vjp(lambda x: pr.std(x, -1), [1, 1], np.tile(f32([[0.1], [-7e5]]), 4099)):
            assert_array_equal(result, 0)

    def test_gradient_of_prod_at_zeros(self):
        x = f32([[2, 0, 3, 4], [0, 5, 0, 1], [1e-25, 1e-25, 3, 1], [2, -1, 3, 4]])
        want = [[0, 24, 0, 0], [0] * 4, [3e-25, 3e-25, 0, 0], [-12, 24, -8, -6]]
        assert_close(vjp(lambda x: pr.prod(x, -1), np.ones(4), x)[1], want, atol=1e-37)


class Tails:
    def test_padding_is_the_identity(self):
        x = f32(1 + np.arange(3 * 37).reshape(3, 37) / 256)
        assert_close(pr.max(-x, -1), -x[:, 0])
        assert_close(pr.min(x, 0), x[0])
        assert_close(pr.prod(x, -1), f64(x).prod(-1))
        assert_close(pr.logsumexp(x - 64, -1), np.log(np.exp(f64(x) - 64).sum(-1)))
        assert_array_equal(pr.argmax(-x, -1), [0, 0, 0])
        assert_array_equal(pr.argmax(np.full_like(x, -INF), -1), [0, 0, 0])
        assert_array_equal(pr.all(x > 0, -1), [True] * 3)

    def test_gemv_counts_its_last_columns_once(self):
        for k in (127, 1025, 1152):
            w, x = (f32(np.random.default_rng(k).integers(1, 8, shape)) for shape in ((5, k), k))
            assert_array_equal(pr.gemv(w, x), f64(w) @ f64(x))

    def test_weight_gradients_cover_every_row(self):
        x, g, scale, offset = (
            normal(3, 7, 147, 6),
            normal(4, 7, 147, 6),
            normal(5, 6),
            np.zeros(6, f32),
        )
        want = exact(oracle.layer_norm, g, x, scale, offset)
        assert_close(vjp(pr.layer_norm, g, x, scale, offset), want, rtol=1e-4, atol=2e-4)

    def test_empty_arrays(self):
        no_rows, no_columns = np.zeros((0, 8), f32), np.zeros((2, 0), f32)
        assert_close(
            vjp(pr.rms_norm, no_rows, no_rows, np.ones(8, f32)), (no_rows, no_rows, np.zeros(8))
        )
        assert_close((pr.softmax(no_rows), pr.softmax(no_columns)), (no_rows, no_columns))
        for op, y in [
            (pr.sum, 0),
            (pr.prod, 1),
            (pr.mean, NAN),
            (pr.var, NAN),
            (pr.logsumexp, -INF),
        ]:
            assert_close(op(no_columns, -1), [y] * 2)
        assert_close(pr.max(no_columns, -1, initial=-7.0), [-7, -7])
        assert_close(pr.max(np.ones((2, 1), f32), -1, initial=-7.0), [1, 1])


class Ranges:
    def test_large_mean_and_small_spread(self):
        x = normal(6, 2, 96) + f32(4096)
        assert_close(pr.layer_norm(x), value(oracle.layer_norm, x), atol=5e-3)
        assert_close(pr.standardize(x), value(oracle.standardize, x), atol=5e-3)
        for x in (normal(6, 2, 96) + f32(4096), normal(7, 2, 40_000) + f32(1e6)):
            assert_close(pr.var(x, -1), f64(x).var(-1), rtol=1e-5)

    def test_a_variance_that_overflows_is_infinite(self):
        x = f32([[3e38, -3e38, 1, 2], [-3e38, 3e38, 3e38, 3e38], [1e30, 0, 0, 0], [3e38] * 4])
        for rows in (x, np.tile(x, 9000)):
            for op in (pr.var, pr.std):
                assert_array_equal(op(rows, -1), [INF, INF, INF, 0])
        assert_array_equal(pr.var(np.tile(x, 100).T, 0), [INF, INF, INF, 0])
        assert_array_equal(pr.var(f32([[3e38, -3e38, NAN], [INF, 0, 1]]), -1), [NAN, NAN])

    def test_confident_rows_keep_the_absolute_bound(self):
        gaps = f32([[0, -17], [0, -9], [-1e-3, -7], [1e4, 1e4 - 12], [-np.log(2)] * 2])
        labels = np.zeros(len(gaps), "i4")
        for x in (gaps, np.pad(gaps, [(0, 0), (0, 3000)], constant_values=-25)):
            args = (1,), True, f64(labels)[:, None], f64(x)
            for got, want in [
                (pr.log_softmax(x), oracle.log_softmax(*args)),
                (pr.logsumexp(x, -1), oracle.logsumexp(*args)),
                (pr.cross_entropy(x, labels), oracle.cross_entropy(*args, labels[:, None])),
                (pr.softmax(x), oracle.softmax(*args)),
            ]:
                self.assertLessEqual(want[0].excess(got), 1)

    def test_float16_squares_do_not_overflow(self):
        x = np.tile(np.float16([400, -400, 1200, 2000]), (2, 32))
        got = pr.rms_norm(x), pr.layer_norm(x), pr.standardize(x), pr.mean(x, -1), pr.std(x, -1)
        norms = (value(f, x) for f in (oracle.rms_norm, oracle.layer_norm, oracle.standardize))
        assert_close(got, (*norms, [800, 800], f64(x).std(-1)), rtol=F16_ULP, atol=1e-3)

    def test_epsilon_is_inside_the_root(self):
        x, g = f32([[1e-3, -1e-3, 2e-3, 0], [0, 0, 0, 0], [300, 0, 1e-3, 0]]), normal(7, 3, 4)
        assert_close(pr.rms_norm(x), value(oracle.rms_norm, x))
        for op, formula in [(pr.rms_norm, oracle.rms_norm), (pr.layer_norm, oracle.layer_norm)]:
            want = exact(lambda *a, f=formula: f(*a, epsilon=1e-2), g, x)
            assert_close(vjp(lambda x, op=op: op(x, epsilon=1e-2), g, x), want)
        assert_close(jax.jit(lambda e: pr.layer_norm(x, epsilon=e))(1e-2), want[0])

    def test_bfloat16_sums_do_not_stall(self):
        x = jnp.ones((2, 3072), jnp.bfloat16)
        self.assertEqual(pr.sum(x, -1).dtype, x.dtype)
        assert_close(
            (pr.sum(x, -1), pr.mean(x.T, 0), pr.gemv(x, x[0])), ([3072] * 2, [1, 1], [3072] * 2)
        )
        assert_close(pr.softmax(x), np.full(x.shape, 1 / 3072), rtol=BF16_ULP, atol=0)

    def test_float32_scale_with_bfloat16_input(self):
        x, g = (normal(8, 6, 40) + 3).astype(jnp.bfloat16), normal(9, 6, 40, dtype="bfloat16")
        scale = 1 + normal(10, 40) / 8
        for op, formula in [(pr.rms_norm, oracle.rms_norm), (pr.layer_norm, oracle.layer_norm)]:
            got, want = vjp(op, g, x, scale), exact(formula, g, x, scale)
            self.assertEqual([y.dtype for y in got], [x.dtype, x.dtype, scale.dtype])
            assert_close(got[:2], want[:2], rtol=BF16_ULP, atol=1e-4)
            assert_close(got[2], want[2], rtol=1e-4, atol=1e-4)

    def test_weight_gradient_is_rounded_after_its_sum(self):
        # Each row gives 1 + 2**-9 or -1, so rounding the rows would leave nothing.
        g, one = np.tile(f32([[1 + 2**-9], [-1]]), (256, 8)), np.ones(8, jnp.bfloat16)
        assert_array_equal(f64(vjp(pr.layer_norm, g, normal(0, 512, 8), one, one)[3]), 0.5)

    def test_narrow_integer_sums_widen(self):
        for fill, dtype, wide in [
            (1, bool, "int32"),
            (-100, "int8", "int32"),
            (200, "uint8", "uint32"),
        ]:
            assert_same_bits(
                pr.sum(np.full((2, 512), fill, dtype), -1), np.full(2, 512 * fill, wide)
            )
        assert_array_equal(pr.any(np.ones((2, 512), bool), -1), [True, True])
        self.assertEqual(int(pr.sum(np.int32([2**30, 1, 2]))), 2**30 + 3)

    def test_64_bit_mode(self):
        x = normal(11, 2, 9, dtype="float64")
        with jax.enable_x64(True):
            assert_same_bits(pr.argmax(f32(x), -1), x.argmax(-1))
            assert_close(pr.softmax(x), value(oracle.softmax, x), rtol=1e-12, atol=0)
            assert_close(pr.layer_norm(x), value(oracle.layer_norm, x), rtol=1e-12, atol=1e-13)
            self.assertEqual(pr.rms_norm(f32(x)).dtype, f32)
            self.assertEqual(pr.standardize(f32(x)).dtype, f32)

    def test_same_bits_every_run(self):
        x, g, scale = normal(28, 2048, 32), normal(29, 2048, 32), np.ones(32, f32)
        run = jax.jit(
            lambda x, g, s: (jax.vjp(lambda s: pr.layer_norm(x, s), s)[1](g)[0], pr.sum(x))
        )
        first = run(x, g, scale)
        assert_close(first[0], exact(oracle.layer_norm, g, x, scale)[2], atol=2e-3)
        assert_close(first[1], f64(x).sum(), atol=2e-2)
        for _ in range(5):
            assert_same_bits(run(x, g, scale), first)


class Labels:
    def test_ignored_rows(self):
        x = normal(25, 3, 6)
        p = value(oracle.softmax, x)[0]
        x[1], x[2] = NAN, -INF
        want = [-np.log(p[4]), 0, 0], np.vstack([p - np.eye(6)[4], np.zeros((2, 6))])
        for ignore in (-100, 0):
            labels = np.int32([4, ignore, ignore])
            loss = lambda x, y=labels, i=ignore: pr.cross_entropy(x, y, ignore_index=i)  # noqa: E731
            assert_close(vjp(loss, np.ones(3), x), want)
        options = dict(ignore_index=-100, label_smoothing=0.1, z_loss=0.1, softcap=3.0)
        got = vjp(lambda x: pr.cross_entropy(x, np.full(3, -100), **options), [1, NAN, 1], x)
        assert_close(got, (np.zeros(3), np.zeros((3, 6))))

    def test_label_out_of_range(self):
        x = normal(26, 5, 6)
        y, dx = vjp(lambda x: pr.cross_entropy(x, np.int32([2, 6, 7, 2**30, -1])), np.ones(5), x)
        assert_close(y, [-value(oracle.log_softmax, x)[0, 2], NAN, NAN, NAN, NAN])
        assert_array_equal(np.isnan(dx).all(-1), [False, True, True, True, True])
        with jax.enable_x64(True):
            assert_close(pr.cross_entropy(x[:1], np.int64([2**32 + 2])), [NAN])
        # 156 is what -100 wraps to.
        loss = pr.cross_entropy(np.zeros((1, 300), f32), np.uint8([156]), ignore_index=-100)
        assert_close(loss, [np.log(300)])

    def test_a_bad_label_that_is_masked_afterwards_has_no_gradient(self):
        x, labels = normal(27, 4, 6), np.int32([2, -100, 6, -1])
        want = np.zeros((4, 6))
        want[0] = value(oracle.softmax, x)[0] - np.eye(6)[2]

        def total(x, loss):
            return jnp.where((labels >= 0) & (labels < 6), loss(x), 0).sum()

        for loss in (
            lambda x: pr.cross_entropy(x, labels),
            lambda x: jax.vmap(pr.cross_entropy)(x, labels),
            lambda x: pr.linear_cross_entropy(x, np.eye(6, dtype=f32), labels),
        ):
            assert_array_equal(np.isnan(loss(x)), [False, True, True, True])
            assert_close(jax.jit(jax.grad(total), static_argnums=1)(x, loss), want)
        options = dict(label_smoothing=0.1, z_loss=0.1, softcap=3.0)
        _, dx = vjp(lambda x: pr.cross_entropy(x, labels, **options), [1, 0, -0.0, 1e-30], x)
        assert_array_equal(dx[1:], [[0] * 6, [0] * 6, [NAN] * 6])

    def test_softcap_keeps_masked_classes_out(self):
        x, labels = f32([[-9, -9, -INF, -INF], [3e4, -INF, 0, -3e4]]), np.int32([0, 1])
        slope = 1 - np.tanh(9 / 5) ** 2
        for cap in (5.0, jnp.float32(5)):
            y, dx = vjp(lambda x, c=cap: pr.cross_entropy(x, labels, softcap=c), [1, 0], x)
            assert_close((y, dx), ([np.log(2), INF], [[-slope / 2, slope / 2, 0, 0], [0] * 4]))
        dcap = jax.grad(lambda c: pr.cross_entropy(x[0], labels[0], softcap=c))(jnp.float32(5))
        assert_close(dcap, 0)

    def test_smoothing_with_a_negative_infinite_logit(self):
        x, labels = f32([[0, -INF, np.log(3)], [0, np.log(2), np.log(5)]]), np.int32([2, 0])
        p = np.array([[1 / 4, 0, 3 / 4], [1 / 8, 2 / 8, 5 / 8]])
        for amount, want in [
            (0.0, np.log([4 / 3, 8])),
            (0.3, [INF, -np.log(p[1]) @ [0.8, 0.1, 0.1]]),
        ]:
            dx = p - (1 - amount) * np.eye(3)[labels] - amount / 3
            for given in (amount, jnp.float32(amount)):
                got = vjp(
                    lambda x, a=given: pr.cross_entropy(x, labels, label_smoothing=a), [1, 1], x
                )
                assert_close(got, (want, dx))
            assert_close(pr.cross_entropy(x, labels, label_smoothing=amount), want)


for _backend in [*BACKENDS, "triton"]:
    _name = f"{_backend.title()}Test"
    _bases = (Masks, SpecialValues, Tails, Ranges, Labels, OnEachBackend)
    globals()[_name] = type(_name, _bases, {"backend": _backend, "__module__": __name__})
