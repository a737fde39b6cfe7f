"""The decoding product: quantized weights, a shared read, and where its epilogue runs."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from benchmarks.traffic import hlo_traffic
from pallas_reduce._src.check.oracle import Expected
from tests.helpers import (
    BACKENDS,
    assert_close,
    assert_same_bits,
    f64,
    normal,
    on,
    require_toolchain,
    run_as_ptx,
    vjp,
)
from tools.ptx import offline


def weights(dtype, rows, length):
    if "int" not in dtype:
        return normal(0, rows, length, dtype=dtype)
    limits = jnp.iinfo(dtype)
    return (
        np.random.default_rng(0)
        .integers(limits.min, limits.max + 1, (rows, length))
        .astype(jnp.dtype(dtype))
    )


class GemvTest(parameterized.TestCase):
    @parameterized.product(
        [
            dict(dtype="bfloat16", length=1000, groups=0, batch=()),
            dict(dtype="float32", length=1027, groups=0, batch=(3,)),
            dict(dtype="int8", length=2051, groups=1, batch=(2,)),
            dict(dtype="int8", length=1200, groups=400, batch=()),
            dict(dtype="uint8", length=512, groups=4, batch=(2, 4)),
            dict(dtype="int4", length=4096, groups=32, batch=()),
            dict(dtype="int4", length=96, groups=6, batch=(5,)),
            dict(dtype="uint4", length=34, groups=1, batch=()),
            dict(dtype="int8", length=64, groups=2, batch=(11,)),
        ],
        backend=BACKENDS,
    )
    def test_against_float64(self, dtype, length, groups, batch, backend):
        w, x, bias = (
            weights(dtype, 12, length),
            normal(1, *batch, length, dtype="bfloat16"),
            normal(2, 12),
        )
        scales = normal(3, 12, groups) if groups else None
        terms = (
            f64(w)
            * (np.repeat(scales, length // groups, 1) if groups else 1)
            * f64(x)[..., None, :]
        )
        with on(backend):
            got = pr.gemv(w, x, scales=scales, bias=bias, epilogue=jnp.abs)
            wide = pr.gemv(w, x.astype("f4"), scales=scales)
        self.assertEqual((got.dtype, got.shape), (x.dtype, (*batch, 12)))
        self.assertLessEqual(Expected(np.abs(terms.sum(-1) + bias)).excess(got), 1)
        self.assertLessEqual(Expected(terms.sum(-1), np.abs(terms).max(-1)).excess(wide), 1)

    @parameterized.product(backend=BACKENDS, batch=[1, 12])
    def test_gradients_through_quantized_weights(self, backend, batch):
        w, x, scales, g = (
            weights("int8", 6, 32),
            normal(1, batch, 32),
            normal(2, 6, 2),
            normal(3, batch, 6),
        )
        with on(backend):
            got = vjp(
                lambda x, s, b: pr.gemv(w, x, scales=s, bias=b), g, x, scales, np.zeros(6, "f4")
            )
        decoded = f64(w) * np.repeat(scales, 16, 1)
        dscales = (f64(g).T @ x * w).reshape(6, 2, 16).sum(-1)
        assert_close(got, (x @ decoded.T, g @ decoded, dscales, f64(g).sum(0)), atol=1e-3)

    @parameterized.parameters("bfloat16", "int4")
    def test_eight_vectors_share_one_read_and_keep_their_bits(self, dtype):
        w, x, scales = weights(dtype, 8, 2048), normal(1, 8, 2048), normal(2, 8, 16)
        together, (run,) = run_as_ptx(jax.vmap(lambda x: pr.gemv(w, x, scales=scales)), x)
        self.assertEqual(run.buffers[0].loaded, {16: run.buffers[0].data.size})
        assert_same_bits(run_as_ptx(lambda x: pr.gemv(w, x, scales=scales), x[5])[0], together[5])

    def test_larger_batches_go_to_the_matrix_product(self):
        require_toolchain()
        w, x = weights("bfloat16", 64, 256), normal(1, 9, 256, dtype="bfloat16")
        self.assertEqual(pr.explain(pr.gemv, w, x[:8], target="h100")[0].backend, "mosaic")
        self.assertIn("matrix product", pr.explain(pr.gemv, w, x, target="h100")[0].reason)
        self.assertIn(
            "dot_general",
            jax.jit(pr.gemv).trace(w, x).lower(lowering_platforms=("cuda",)).as_text(),
        )

    def test_int4_reaches_the_kernel_with_no_copy(self):
        require_toolchain()
        args = weights("int4", 64, 512), normal(0, 512), normal(0, 64, 4)
        compiled = offline.compile_for(lambda w, x, s: pr.gemv(w, x, scales=s), *args)
        self.assertEqual(hlo_traffic(compiled)[0], 1)

    def test_a_scalar_epilogue_runs_once_per_result(self):
        w, x = normal(0, 8, 4096), normal(1, 4096) / 64
        y, (run,) = run_as_ptx(lambda w, x: pr.gemv(w, x, bias=1.0, epilogue=jnp.exp), w, x)
        assert_close(y, np.exp(f64(w) @ x + 1))
        self.assertEqual(run.counts.lanes["ex2"], 8)

    def test_a_broadcast_epilogue_runs_on_all_threads(self):
        w, x = normal(0, 8, 4096), normal(1, 4096) / 64
        y, (run,) = run_as_ptx(pr.fuse(lambda w, x: w * jnp.exp(w @ x)), w, x)
        assert_close(y, w * np.exp(f64(w) @ x)[:, None])
        self.assertEqual(run.counts.lanes["ex2"], run.launch.blocks * run.launch.threads)


class FourBitTest(parameterized.TestCase):
    @parameterized.product(
        [
            dict(shape=(5, 2, 40000), axis=(0, 2)),
            dict(shape=(7, 3, 20002), axis=(0, 2)),
            dict(shape=(2, 131074), axis=(1,)),
        ],
        backend=["llvm", "ptx"],
        dtype=["int4", "uint4"],
    )
    def test_rows_in_pieces_are_read_right(self, shape, axis, backend, dtype):
        limits = jnp.iinfo(dtype)
        x = np.random.default_rng(0).integers(limits.min, limits.max + 1, shape, "i4")
        read = pr.fuse(lambda r: (r.astype("i4"), r.astype("i4").sum()), axis=axis)
        with on(backend):
            row, total = jax.device_get(read(jnp.asarray(x, dtype)))
        np.testing.assert_array_equal(row, x)
        np.testing.assert_array_equal(total, x.sum(axis))
