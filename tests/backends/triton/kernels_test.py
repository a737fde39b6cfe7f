"""The Triton back end's PTX, with the faults that Pallas's interpreter would hide."""

import sys
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from numpy.testing import assert_array_equal

import pallas_reduce as pr
from pallas_reduce._src.backends import mosaic, triton
from pallas_reduce._src.backends.triton import notice
from pallas_reduce._src.check.cases import Case
from tests.helpers import (
    assert_close,
    assert_same_bits,
    check_case,
    in_turn,
    normal,
    on,
    require_toolchain,
)
from tools.ptx import offline

X = jax.ShapeDtypeStruct((64, 1000), jnp.bfloat16)


class TritonTest(parameterized.TestCase):
    @parameterized.parameters(
        ("row", Case("layer_norm", (1100, 100), "bfloat16", masked=True)),
        ("row", Case("add_rms_norm", (3, 4099), "float16")),
        ("row", Case("layer_norm", (3, 9, 4, 6), "float64", (1, 3))),
        ("row", Case("add_layer_norm", (3, 512), "float16")),
        ("stream", Case("softmax", (2, 20_001), "bfloat16")),
        ("stream", Case("std", (2, 17_000))),
        ("split", Case("layer_norm", (2, 140_001))),
        ("split", Case("cross_entropy", (1, 140_001))),
        ("column", Case("layer_norm", (3, 200, 40), "bfloat16", (1,))),
        ("column", Case("argmax", (700, 5), axes=(0,))),
        ("split", Case("rms_norm", (2100, 12), axes=(0,))),
    )
    def test_schedule(self, schedule, case):
        """The emulator also fails it on any access past a ragged tile's end."""
        self.assertEqual(check_case(case, "triton")[0].kernel.schedule, schedule)

    def test_maxima_keep_nan(self):
        x = normal(0, 3, 40)
        x[1, 7] = np.nan
        with on("triton"):
            got = pr.fuse(lambda x: (jnp.maximum(x, 0), jnp.minimum(0, x), x.max(), x.min()))(x)
        assert_close(got, (np.maximum(x, 0), np.minimum(x, 0), x.max(-1), x.min(-1)))

    def test_reductions_that_pallas_cannot_lower(self):
        x = np.int32([[1, -2, 3, 1, 5], [2, 0, 1, 1, 1], [0] * 5])
        with on("triton"):
            for op in ("prod", "all", "any"):
                assert_array_equal(getattr(pr, op)(x, -1), getattr(np, op)(x, -1))

    def test_quantized_gemv(self):
        w, x, scales = np.int8(normal(0, 6, 96) * 30), normal(1, 2, 96), normal(2, 6, 3)
        with on("triton"):
            got = pr.gemv(w, x, scales=scales, epilogue=jax.nn.silu)
        assert_close(got, jax.nn.silu(x @ (w * scales.repeat(32, 1)).T), atol=1e-3)

    def test_offsets_that_would_overflow_are_refused(self):
        flags = jax.ShapeDtypeStruct((3 * 2**10, 2**20), bool)
        self.assertIn("32-bit offsets", pr.explain(pr.any, flags, target="rocm")[0].reason)
        with pr.use_backend("triton"), self.assertRaisesRegex(ValueError, "32-bit offsets"):
            jax.jit(pr.any).trace(flags).lower(lowering_platforms=("cuda",))

    @parameterized.parameters(
        in_turn(
            op=[lambda x: pr.rms_norm(x, normal(1, x.shape[-1])), pr.softmax],
            length=[33, 1536, 1031],
        )
    )
    def test_a_row_has_the_same_bits_in_any_batch(self, op, length):
        x = normal(30, 40, length)
        with on("triton"):
            whole = op(x)
            for i in range(32, 40):
                assert_same_bits(op(x[i : i + 1]), whole[i : i + 1])

    def test_amd_gpus_get_it_only_by_name(self):
        exact = jax.grad(lambda x: pr.fuse(lambda row: jnp.exp(row).max())(x).sum())
        for record in (
            *pr.explain(pr.softmax, X, target="rocm"),
            *pr.explain(exact, X, target="rocm"),
        ):
            self.assertEqual(record.backend, "xla")
            self.assertIn("never been compiled for rocm", record.reason)
        with pr.use_backend("triton"):
            self.assertEqual(pr.explain(pr.softmax, X, target="rocm")[0].backend, "triton")

    def test_auto_takes_it_where_mosaic_is_missing(self):
        on_nvidia = pr.explain(pr.softmax, X, target="h100")[0].backend
        self.assertEqual(on_nvidia, "triton" if mosaic.unavailable() else "mosaic")

    def test_users_see_no_deprecation_warning(self):
        require_toolchain("triton")
        with warnings.catch_warnings(action="error"), pr.use_backend("triton"):
            self.assertIn("triton", offline.compile_for(pr.softmax, X).as_text())

    def test_lowerings_that_overlap_leave_the_warning_filters_alone(self):
        before = list(warnings.filters)
        first, second = notice.silenced(), notice.silenced()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        self.assertLen(warnings.filters, len(before) + 1)
        second.__exit__(None, None, None)
        self.assertEqual(warnings.filters, before)

    def test_a_jax_without_it_falls_back(self):
        self.addCleanup(triton.unavailable.cache_clear)
        triton.unavailable.cache_clear()
        gone = {f"{triton.__name__}.emitter": None}
        with mock.patch.dict(sys.modules, gone), mock.patch.dict(vars(triton)):
            vars(triton).pop("emitter", None)
            (record,) = pr.explain(pr.softmax, X, target="rocm")
        self.assertEqual(record.backend, "xla")
        self.assertIn("no Pallas-Triton", record.reason)
