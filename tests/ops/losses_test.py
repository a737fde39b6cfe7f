"""Cross-entropy's options, its chunked form, and the norms that add a residual."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.ops import linear_loss
from tests.helpers import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    in_float64,
    normal,
    on,
    require_toolchain,
    vjp,
)
from tools.ptx import offline

OPTIONS = dict(ignore_index=-1, label_smoothing=0.1, z_loss=0.01, softcap=4.0)
LABELS = np.int32([[299, 0, -1], [128, 127, 256]])


def plain_loss(logits):
    logits = 4 * jnp.tanh(logits / 4)
    target = 0.9 * jax.nn.one_hot(LABELS, 300) + 0.1 / 300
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
    def test_linear_loss_over_ragged_chunks(self, backend):
        x, w, g = normal(0, 2, 3, 17), normal(1, 17, 300), normal(2, 2, 3)
        spoiled = np.where(LABELS[..., None] == -1, np.nan, x)
        with on(backend), mock.patch.object(linear_loss, "_CHUNK_LOGITS", 6 * 128):
            loss = lambda x, w: pr.linear_cross_entropy(x, w, LABELS, **OPTIONS)  # noqa: E731
            self.assertEqual(
                {
                    r.shape[-1]
                    for r in pr.explain(loss, x, w, target="h100" if backend == "ptx" else None)
                },
                {128, 44},
            )
            got, tangent = vjp(loss, g, spoiled, w), jax.jvp(loss, (x, w), (x, w))[1]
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

    def test_linear_loss_at_the_size_of_a_language_model(self):
        """The compiler's own account of the buffers and products, which no run is needed for."""
        require_toolchain()
        tokens, width, classes = 16384, 4096, 128256
        x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((tokens, width), (width, classes)))
        labels = jax.ShapeDtypeStruct((tokens,), jnp.int32)
        step = jax.value_and_grad(lambda *a: pr.linear_cross_entropy(*a).mean(), (0, 1))
        compiled = offline.compile_for(step, x, w, labels)
        self.assertLessEqual(compiled.memory_analysis().temp_size_in_bytes, 1.1e9)
        # Four products in the loops over whole chunks, and four for the last chunk.
        self.assertLen(
            re.findall(r"stablehlo.dot_general", jax.jit(step).lower(x, w, labels).as_text()), 8
        )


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
