"""Cross-entropy's options, its chunked form, and the norms that add a residual."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.head import chunks
from tests.helpers import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    in_float64,
    normal,
    on,
    vjp,
)

OPTIONS = dict(ignore_index=-1, label_smoothing=0.1, z_loss=0.01, softcap=4.0)
LABELS = np.int32([[299, 0, -1], [128, 127, 256]])


def plain_loss(logits):
    logits = 4 * jnp.tanh(logits / 4)
    target = 0.9 * jax.nn.one_hot(LABELS, logits.shape[-1]) + 0.1 / logits.shape[-1]
    loss = -(target * jax.nn.log_softmax(logits)).sum(-1) + 0.01 * jax.nn.logsumexp(logits, -1) ** 2
    return jnp.where(LABELS == -1, 0, loss)


def exact_vjp(fn, g, *args):
    return in_float64(lambda g, *a: (fn(*a), *jax.vjp(fn, *a)[1](g)), g, *args)


class LossTest(parameterized.TestCase):
    @parameterized.product(backend=BACKENDS, axis=[2, 0])
    def test_all_options_together(self, backend, axis):
        x, g = 3 * normal(0, 2, 3, 300), normal(1, 2, 3)
        with on(backend):
            got = vjp(
                lambda x: pr.cross_entropy(jnp.moveaxis(x, 2, axis), LABELS, axis=axis, **OPTIONS),
                g,
                x,
            )
        assert_close(got, exact_vjp(plain_loss, g, x))

    @parameterized.parameters(BACKENDS)
    def test_a_padded_vocabulary_gives_the_loss_of_the_real_one(self, backend):
        x, g = 3 * normal(0, 2, 3, 300), normal(1, 2, 3)
        padding = [(0, 0), (0, 0), (0, 20)]
        loss = lambda x: pr.cross_entropy(x, LABELS, where=np.arange(320) < 300, **OPTIONS)  # noqa: E731
        with on(backend):
            got = vjp(loss, g, np.pad(x, padding, constant_values=np.nan))
        value, gradient = exact_vjp(plain_loss, g, x)
        assert_close(got, (value, np.pad(gradient, padding)))

    @parameterized.parameters(0.0, 0.5, 1.0)
    def test_a_masked_label_gives_inf_and_no_gradient(self, smoothing):
        """The rows: a masked label, no class at all, that again but ignored, and no such label."""
        mask = np.array([[True, False], [False, False], [False, False], [True, False]])

        def loss(x, amount, cap):
            options = dict(label_smoothing=amount, softcap=cap, z_loss=0.1, ignore_index=-1)
            return pr.cross_entropy(x, np.int32([1, 0, -1, 2]), where=mask, **options)

        value, *gradients = vjp(loss, [1, 1, 1, 0], normal(0, 4, 2), *np.float32([smoothing, 5]))
        assert_close(value, np.array([np.inf, np.inf, 0, np.nan]))
        assert_close(gradients, [np.zeros((4, 2)), 0, 0])

    @parameterized.parameters(BACKENDS)
    def test_linear_loss_over_ragged_chunks(self, backend):
        x, w, g = normal(0, 2, 3, 17), normal(1, 17, 301), normal(2, 2, 3)
        spoiled = np.where(LABELS[..., None] == -1, np.nan, x)
        with on(backend), mock.patch.object(chunks, "CHUNK_LOGITS", 6 * 128):
            loss = lambda x, w: pr.linear_cross_entropy(x, w, LABELS, **OPTIONS)  # noqa: E731
            records = pr.explain(loss, x, w, target="h100" if backend == "ptx" else None)
            self.assertEqual([r.shape[-1] for r in records], [101, 3])
            got = vjp(loss, g, spoiled, w)
            tangent = jax.jit(lambda *a: jax.jvp(loss, a, a)[1])(x, w)
        assert_close(got, exact_vjp(lambda x, w: plain_loss(x @ w), g, x, w), atol=1e-5)
        want = in_float64(lambda *a: jax.jvp(lambda x, w: plain_loss(x @ w), a, a)[1], x, w)
        assert_close(tangent, want, atol=1e-5)

    def test_linear_loss_under_vmap_in_bfloat16(self):
        x, w = normal(0, 2, 3, 16, dtype="bfloat16"), normal(1, 16, 300, dtype="bfloat16")
        batched = jax.vmap(
            lambda x, w, y: pr.linear_cross_entropy(x, w, y, **OPTIONS), (0, None, 0)
        )
        got = vjp(lambda x, w: batched(x, w, LABELS), np.ones((2, 3)), x, w)
        want = exact_vjp(lambda x, w: plain_loss(x @ w), np.ones((2, 3)), x, w)
        self.assertEqual([y.dtype for y in got], [jnp.float32, x.dtype, w.dtype])
        assert_close(got[0], want[0])
        for a, b in zip(got[1:], want[1:], strict=True):
            assert_close(a, b, atol=2**-6 * np.abs(b).max())


class ResidualTest(parameterized.TestCase):
    @parameterized.parameters(BACKENDS)
    def test_the_rounded_sum_is_returned_and_normalized(self, backend):
        x, residual, scale = (
            normal(i, *s, dtype="bfloat16") for i, s in enumerate([(5, 64), (5, 64), (64,)])
        )
        with on(backend):
            y, total = pr.add_rms_norm(x, residual, scale, scale_offset=1.0)
            assert_same_bits(total, x + residual)
            assert_same_bits(y, pr.rms_norm(x + residual, scale, scale_offset=1.0))

    @parameterized.parameters(BACKENDS)
    def test_both_cotangents_meet_in_one_call(self, backend):
        x, residual, g = normal(0, 5, 64), normal(1, 5, 64), normal(2, 2, 5, 64)

        def plain(x, r):
            return jnp.stack([jax.nn.standardize(x + r, epsilon=1e-6), x + r])

        with on(backend):
            got = vjp(lambda x, r: jnp.stack(pr.add_layer_norm(x, r)), g, x, residual)
        assert_close(got, exact_vjp(plain, g, x, residual))
        self.assertLen(pr.explain(jax.grad(lambda x: sum(pr.add_layer_norm(x, x)).sum()), x), 2)
