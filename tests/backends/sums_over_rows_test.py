"""Gradients of broadcast operands: their accuracy, and how the CPU's threads share them."""

import jax
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends.mosaic.planner.thresholds import Thresholds
from tests.helpers import assert_close, f64, normal, on, require_toolchain

with_table = pr.fuse(lambda x, table, w: (x + table) * w)
gradients = jax.grad(lambda *args: with_table(*args).sum(), (1, 2))


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


class SumsOverRowsTest(parameterized.TestCase):
    @parameterized.parameters(
        ((8, 2048, 768), (2048, 768), (768,)),
        ((2, 131072, 64), (131072, 64), (64,)),
        ((131072, 2, 64), (131072, 1, 64), (64,)),
        ((2, 65536, 32), (65536, 32), (2, 1, 32)),
        ((3, 1, 2_000_000), (2_000_000,), (3, 1, 1)),
    )
    def test_a_weight_beside_a_large_table_is_accurate(self, *shapes):
        """Equal terms are the worst case: every addition then rounds the same way."""
        x, table, w = (np.full(s, v, "f4") for s, v in zip(shapes, (0.1, 0, 0.3), strict=True))
        with on("llvm"):
            dtable, dw = jax.jit(gradients)(x, table, w)
        assert_close(dw, np.full(w.shape, f64(x).sum() / w.size), rtol=1e-5, atol=0)
        assert_close(dtable, np.full(table.shape, 0.3 * x.size / table.size), rtol=1e-5, atol=0)

    @parameterized.parameters(((5, 37, 3001), (37, 3001)), ((3, 700, 2, 130), (700, 1, 130)))
    def test_ragged_chunks_count_every_row_once(self, shape, table):
        x, t, w = (np.round(4 * normal(i, *s)) for i, s in enumerate([shape, table, shape[-1:]]))
        with on("llvm"):
            dtable, dw = jax.jit(gradients)(x, t, w)
        np.testing.assert_array_equal(dw, (x + t).reshape(-1, w.size).sum(0))
        np.testing.assert_array_equal(dtable, np.broadcast_to(w * (x.size / t.size), t.shape))

    def test_a_weight_that_is_summed_along_a_long_row_is_accurate(self):
        x, scale = np.full((2, 100_000, 4), 0.1, "f4"), np.ones((1, 1, 4), "f4")
        scaled = pr.fuse(lambda x, scale: x * scale / x.max(), axis=(1, 2))
        with on("llvm"):
            dscale = jax.jit(jax.grad(lambda s: (scaled(x, s) * x).sum()))(scale)
        assert_close(dscale, f64(x).sum((0, 1), keepdims=True), rtol=1e-5, atol=0)

    @parameterized.parameters(1, 2, 16, 64)
    def test_the_gradient_of_a_large_bias_spreads_over_threads(self, batch):
        attend = pr.fuse(lambda x, bias: pr.softmax(x * 0.125 + bias))

        def step(x, bias):
            y, pull = jax.vjp(attend, x, bias)
            return y, pull(x)

        args = f32(batch, 8, 512, 512), f32(8, 512, 512)
        with on("llvm"):
            forward, backward = pr.explain(step, *args)
            compiled = jax.jit(step).lower(*args).compile()
        forward, backward = (record.plan.kernels[0] for record in (forward, backward))
        self.assertGreaterEqual(backward.chunks, min(forward.chunks, 64))
        held = compiled.memory_analysis().temp_size_in_bytes
        self.assertLess(held, 4 * args[0].size / 8, "partial sums must stay a small share")

    def test_no_gpu_thread_adds_up_too_many_rows(self):
        require_toolchain()
        x, w = f32(2**22, 4096), f32(4096)
        step = jax.grad(lambda x, w: pr.rms_norm(x, w).sum(), (0, 1))
        (kernel,) = pr.explain(step, x, w, target="h100")[-1].plan.kernels
        self.assertBetween(kernel.steps, 2, Thresholds().summed_steps)
