"""Which weights a scale stands for: short last blocks, and shapes that do not tell."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.sharding import AxisType

import pallas_reduce as pr
from tests.helpers import (
    BACKENDS,
    LONG,
    assert_close,
    assert_same_bits,
    f64,
    in_float64,
    in_turn,
    normal,
    on,
    require_toolchain,
    vjp,
)
from tests.ops.gemv_test import as_stored, assert_is_sum, checkpoint, decoded
from tests.primitive.meshes import mesh_of
from tools.ptx import offline


def in_blocks(dtype, shape, block, *dtypes):
    """Like `checkpoint`, with as many scales as blocks of this size need."""
    counts = (-(-length // size) for length, size in zip(shape[-2:], block, strict=True))
    return checkpoint(dtype, shape, (*shape[:-2], *counts), *dtypes)


def product(w, scales, zero_points, x, index=None, *, block, transposed=False):
    """`block` is along M and along K, and the arrays are as they are stored."""
    return pr.gemv(
        w,
        x,
        scales=scales,
        zero_points=zero_points,
        index=index,
        block_size=block[::-1] if transposed else block,
        transposed=transposed,
    )


class ShortBlockTest(parameterized.TestCase):
    @parameterized.product(
        [
            dict(dtype="float8_e4m3fn", shape=(72, 240), block=(32, 32), zero_dtype=None),
            dict(dtype="uint4", shape=(6, 4304), block=(1, 128), zero_dtype="uint4"),
        ],
        backend=BACKENDS,
        transposed=[False, True],
    )
    def test_against_float64(self, dtype, shape, block, zero_dtype, backend, transposed):
        arrays = in_blocks(dtype, shape, block, "bfloat16", zero_dtype)
        x = normal(1, 3, shape[1])
        with on(backend):
            got = product(*as_stored(arrays, transposed), x, block=block, transposed=transposed)
        assert_is_sum(got, decoded(*arrays, block) * x[:, None])

    @parameterized.parameters(range(LONG or 12))
    def test_random_shapes(self, seed):
        """Blocks end inside vectors, and rows and blocks have odd lengths."""
        rng = np.random.default_rng(seed)
        dtype = ("int8", "int4", "float8_e5m2", "uint8")[seed % 4]
        shape = rng.choice([1, 7, 20, 70]), rng.choice([3, 72, 200, 1001])
        shape = tuple(int(n + n % 2 if dtype == "int4" else n) for n in shape)
        block = int(rng.choice([1, 4, 16])), int(rng.choice([2, 7, 16, 48, 128]))
        experts, transposed = (3,) * (seed % 5 < 2), bool(rng.integers(2))
        arrays = in_blocks(dtype, (*experts, *shape), block, "float32", "int8")
        x = normal(1, rng.choice([1, 2, 5]), shape[1], dtype=rng.choice(["float32", "bfloat16"]))
        index = rng.integers(0, 3, len(x)) if experts else None
        with on(BACKENDS[seed % 3]):
            stored = as_stored(arrays, transposed)
            got = product(*stored, x, index, block=block, transposed=transposed)
        assert_is_sum(
            got, decoded(*arrays, block)[... if index is None else index] * f64(x)[:, None]
        )

    def test_a_back_end_without_lookups_repeats_the_scales(self):
        arrays, x = in_blocks("int8", (6, 80), (4, 32)), normal(1, 80)
        with on("triton"):
            got = product(*arrays, x, block=(4, 32))
        assert_is_sum(got, decoded(*arrays, (4, 32)) * x)

    def test_a_row_in_pieces(self):
        arrays, x = in_blocks("int8", (2, 2**17 + 40), (1, 96)), normal(1, 2**17 + 40)
        with on("llvm"):
            assert_is_sum(product(*arrays, x, block=(1, 96)), decoded(*arrays, (1, 96)) * x)

    @parameterized.parameters(False, True)
    def test_slabs_give_the_whole_product(self, transposed):
        arrays, x = in_blocks("int8", (1040, 1100), (1, 128)), normal(1, 9, 1100)
        fn = jax.jit(functools.partial(product, block=(1, 128), transposed=transposed))
        args = *as_stored(arrays, transposed), x
        want = f64(x) @ decoded(*arrays, (1, 128)).T
        with on("xla"):
            self.assertIn("while", fn.lower(*args).as_text())
            assert_close(fn(*args), want, atol=1e-5 * np.abs(want).max())

    @parameterized.parameters(
        in_turn(backend=BACKENDS, transposed=[False, True], experts=[(), (), (3,), (3,)])
    )
    def test_gradients(self, backend, transposed, experts):
        w, scales, zeros = in_blocks("uint8", (*experts, 6, 20), (4, 8), "float32", "float32")
        index = np.int32([2, 0]) if experts else None

        def plain(scales, zeros, x):
            scales, zeros = (y.repeat(4, -2).repeat(8, -1)[..., :6, :20] for y in (scales, zeros))
            weights = (w - zeros) * scales
            return ((weights[index] if experts else weights) * x[:, None]).sum(-1)

        def ours(scales, zeros, x):
            stored = as_stored((w, scales, zeros), transposed)
            return product(*stored, x, index, block=(4, 8), transposed=transposed)

        args = normal(2, 2, 6), scales, zeros, normal(1, 2, 20)
        with on(backend):
            got = vjp(ours, *args)
        want = in_float64(lambda g, *xs: (plain(*xs), *jax.vjp(plain, *xs)[1](g)), *args)
        assert_close(got, want, atol=1e-3)

    def test_vmap_over_the_weights_and_a_gradient_outside_it(self):
        (w, scales, _), x = in_blocks("int8", (3, 6, 20), (1, 8), "float32"), normal(1, 20)
        stored = np.moveaxis(scales, 0, -1)
        mapped = jax.vmap(functools.partial(product, block=(1, 8)), (0, -1, None, None))
        weights, g = decoded(w, scales, None, (1, 8)), normal(2, 3, 6)
        with on("llvm"):
            assert_is_sum(mapped(w, stored, None, x), weights * x)
            got = vjp(jax.jit(lambda x: mapped(w, stored, None, x)), g, x)
        assert_close(got, (weights @ x, np.einsum("em,emk->k", g, weights)), atol=1e-3)

    @parameterized.parameters(
        in_turn(
            kind=[AxisType.Explicit, AxisType.Auto],
            transposed=[False, False, True, True] * 2,
            axis=[0] * 4 + [1] * 4,
        )
    )
    def test_on_a_mesh_where_shares_end_inside_blocks(self, kind, transposed, axis):
        arrays, x = in_blocks("int8", (28, 104), (8, 32), "float32"), normal(1, 2, 104)
        ours = functools.partial(product, block=(8, 32), transposed=transposed)
        with jax.set_mesh(mesh_of(kind, shape=(4,))), on("llvm"):
            spec = jax.P(*[None] * axis, "d")
            w, scales = jax.device_put(as_stored(arrays[:2], transposed), spec)
            got = jax.jit(ours)(w, scales, None, x)
            slope = jax.jit(jax.grad(lambda x, w, s: ours(w, s, None, x).sum()))(x, w, scales)
            text = jax.jit(ours).lower(w, scales, None, x).compile().as_text()
        weights = decoded(*arrays, (8, 32))
        assert_is_sum(got, weights * x[:, None])
        assert_close(slope, np.tile(weights.sum(0), (2, 1)), atol=1e-3)
        self.assertNotRegex(text, r"s8\[.* (all-gather|all-to-all|collective-permute)")

    @parameterized.product(target=["cpu", "h100"], transposed=[False, True])
    def test_no_weight_is_copied_and_no_scale_repeated(self, target, transposed):
        if target != "cpu":
            require_toolchain()
        for dtype, shape, block in (("int4", (2048, 4304), 1), ("int8", (576, 7001), 128)):
            counts = -(-shape[0] // block), -(-shape[1] // 128)
            w, scales = (
                jax.ShapeDtypeStruct(s[:: -1 if transposed else 1], t)
                for s, t in ((shape, dtype), (counts, "float32"))
            )
            args = w, scales, None, jax.ShapeDtypeStruct(shape[1:], "bfloat16")
            fn = functools.partial(product, block=(block, 128), transposed=transposed)
            on_cpu = target == "cpu"
            compiled = (
                jax.jit(fn).lower(*args).compile() if on_cpu else offline.compile_for(fn, *args)
            )
            # The partial sums of a split column take a sixteenth at most.
            self.assertLess(compiled.memory_analysis().temp_size_in_bytes, w.size // 14)

    @parameterized.parameters(BACKENDS)
    def test_what_quantize_gives_is_taken(self, backend):
        w, x = normal(0, 5, 200), normal(1, 200)
        with on(backend):
            values, scales = pr.quantize(w, "int8", group_size=64)
            got = pr.gemv(values, x, scales=scales, block_size=64)
        self.assertEqual(scales.shape, (5, 4))
        assert_is_sum(got, decoded(values, scales, None, (1, 64)) * x)
        assert_close(got, f64(w) @ x, atol=0.3)

    def test_rows_of_no_weights_leave_the_bias(self):
        values, scales = pr.quantize(np.zeros((3, 0), "f4"), "int8", group_size=8)
        got = pr.gemv(values, np.zeros(0, "f4"), scales=scales, block_size=8, bias=2.0)
        self.assertEqual(got.tolist(), [2.0] * 3)


def shape_of_product(shape, scales, **options):
    length = shape[0 if options.get("transposed") else 1]
    types = (shape, "int8"), ((length,), "float32"), (scales, "float32")
    fn = lambda w, x, scales: pr.gemv(w, x, scales=scales, **options)  # noqa: E731
    return jax.eval_shape(fn, *(jax.ShapeDtypeStruct(*each) for each in types)).shape


class BlockSizeTest(parameterized.TestCase):
    @parameterized.parameters(
        ((576, 256), (128, 128), None),
        ((4, 4304), (1, 128), None),
        ((6, 360), (1, 120), (1, 120)),
        ((6, 480), (1, 48), None),
        ((200, 100), (128, 128), 128),
        ((3, 960), (1, 128), 128),
        ((192, 960), (128, 128), [128, 128]),
    )
    def test_blocks_are_inferred_or_named(self, shape, block, block_size):
        (w, scales, _), x = in_blocks("int8", shape, block), normal(1, shape[1])
        got = pr.gemv(w, x, scales=scales, block_size=block_size)
        assert_is_sum(got, decoded(w, scales, None, block) * x)

    @parameterized.parameters(
        ((256, 960), (256, 8), False, "block_size=(1, 120) or block_size=(1, 128)"),
        ((960, 256), (8, 256), True, "block_size=(120, 1) or block_size=(128, 1)"),
        ((192, 1024), (2, 8), False, "block_size=(96, 128) or block_size=(128, 128)"),
    )
    def test_two_readings_are_both_named(self, shape, scales, transposed, message):
        with self.assertRaisesRegex(ValueError, f"gemv: scales .*{re.escape(message)}"):
            shape_of_product(shape, scales, transposed=transposed)

    @parameterized.product(
        [
            dict(shape=(128, 256), scales=(128, 8)),
            dict(shape=(64, 4096), scales=(64, 32)),
            dict(shape=(4096, 1024), scales=(4096, 8)),
            dict(shape=(256, 1024), scales=(2, 8)),
            dict(shape=(576, 7168), scales=(5, 56)),
            dict(shape=(64, 64), scales=(64, 1)),
        ],
        transposed=[False, True],
    )
    def test_scales_that_are_the_wrong_way_round_are_refused(self, shape, scales, transposed):
        rows = shape[0]
        shape, scales = (s[::-1] if transposed else s for s in (shape, scales))
        self.assertEqual(shape_of_product(shape, scales, transposed=transposed), (rows,))
        with self.assertRaisesRegex(ValueError, "gemv: scales .* wrong way round.*transpose"):
            shape_of_product(shape, scales[::-1], transposed=transposed)

    def test_unusual_blocks_can_be_named(self):
        arrays, x = in_blocks("int8", (128, 256), (16, 2)), normal(1, 256)
        assert_is_sum(product(*arrays, x, block=(16, 2)), decoded(*arrays) * x)

    @parameterized.parameters(
        (ValueError, r"scales has shape \(8, 2\).* needs \(8, 4\) or \(1, 4\)", 16),
        (ValueError, r"needs \(1, 64\). The axes .* in the order of w's", (32, 1)),
        (ValueError, "block_size must be a positive integer or a pair", -1),
        (ValueError, "block_size must be a positive integer or a pair", (1, 1, 32)),
        (ValueError, "block_size must be a positive integer or a pair", ()),
        (TypeError, "block_size must be an integer", 32.0),
    )
    def test_a_block_size_that_does_not_fit_is_refused(self, kind, message, block_size):
        with self.assertRaisesRegex(kind, message):
            shape_of_product((8, 64), (8, 2), block_size=block_size)

    @parameterized.parameters(in_turn(backend=BACKENDS, length=[64, 40], experts=[(), (3,), (3,)]))
    def test_one_zero_point_for_all(self, backend, length, experts):
        (w, scales, _), x = in_blocks("uint4", (*experts, 4, length), (1, 32)), normal(1, length)
        index = np.int32(2) if experts else None
        with on(backend):
            got = product(w, scales, 8, x, index, block=(1, 32))
        weights = decoded(w, scales, np.full(scales.shape, 8), (1, 32))
        assert_is_sum(got, (weights[2] if experts else weights) * x)

    def test_one_scale_in_an_array(self):
        w, x, one = checkpoint("uint8", (3, 4, 8), (1, 1))[0], normal(1, 8), jnp.float32([0.5])
        got = pr.gemv(w[1], x, scales=one, zero_points=np.uint8([128]))
        assert_is_sum(got, (f64(w[1]) - 128) / 2 * x)
        each = pr.gemv(w, x, scales=np.float32([[1], [0.5], [2]]), zero_points=128, index=1)
        assert_same_bits(each, got)
