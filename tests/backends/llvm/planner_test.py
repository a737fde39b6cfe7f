"""What the CPU planner makes of a processor, and that a bundle changes no row's bits."""

import pathlib
import tempfile
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends.llvm import host, planner
from pallas_reduce._src.backends.llvm.runtime import compiler
from pallas_reduce._src.check.cases import Case
from tests.helpers import assert_same_bits, normal
from tests.problems import plans_of

AVX2 = host.Host()
AVX512 = host.Host(64, 2**15, 2**21)


def kernels(case, cpu):
    with mock.patch.object(host, "this", return_value=cpu):
        return [plan.kernels for plan in plans_of(case, "llvm")]


class HostTest(parameterized.TestCase):
    def test_reads_vectors_and_caches(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        listed = ["1 Data 48K", "1 Instruction 32K", "2 Unified 2048K", "3 Unified 99999K", "2"]
        for i, cache in enumerate(listed):
            (folder / f"index{i}").mkdir()
            for name, text in zip(("level", "type", "size"), cache.split(), strict=False):
                (folder / f"index{i}" / name).write_text(text + "\n")
        self.assertEqual(
            host.described("+avx2,+avx512f,+avx512bf16", folder), host.Host(64, 49152, 2**21, True)
        )
        self.assertEqual(host.described("+avx2,-avx512f,-avx512bf16", folder / "none"), AVX2)
        self.assertEqual(host.described("+neon", folder / "none").vector_bytes, 16)

    def test_wider_registers_get_wider_vectors_and_bundles(self):
        found = [kernels(Case("softmax", (999, 100)), cpu)[0][0] for cpu in (AVX2, AVX512)]
        self.assertEqual([(x.lanes, x.bundle) for x in found], [(32, 8), (64, 16)])

    def test_code_for_another_processor_is_refused(self):
        ((kernel,), _) = kernels(
            Case("softmax", (9, 99), "bfloat16"), host.Host(64, 2**15, 2**20, True)
        )
        with (
            mock.patch.object(host, "processor", return_value=("haswell", "+avx2,-avx512bf16")),
            self.assertRaisesRegex(ValueError, "which this processor lacks"),
        ):
            compiler.load(str(compiler.build(kernel)))

    def test_items_fit_the_caches(self):
        rows = [kernels(Case("softmax", (999, 512)), host.Host(l1_bytes=n)) for n in (2**15, 2**16)]
        self.assertEqual([x[0][0].bundle for x in rows], [4, 8])
        columns = [kernels(Case("softmax", (128, 2048), axes=(0,)), cpu) for cpu in (AVX2, AVX512)]
        self.assertEqual([x[0][0].columns for x in columns], [256, 1024])


class SpreadTest(parameterized.TestCase):
    @parameterized.product(op=["softmax", "layer_norm", "cross_entropy"], cpu=[AVX2, AVX512])
    def test_4m_values_are_work_for_about_64_cores(self, op, cpu):
        rows = [(102400, 40), (4096, 1000), (1024, 32000), (1, 2**22), (4, 2**22)]
        cases = [Case(op, shape) for shape in rows]
        cases += [Case(op, shape, axes=(0,)) for shape in ((4096, 1024), (100, 40000))]
        for case in cases:
            for kernel in (x for direction in kernels(case, cpu) for x in direction):
                if kernel.problem.shape == case.shape:
                    self.assertGreaterEqual(kernel.chunks, 60, case)

    def test_a_weights_gradient_takes_16_rows_for_each_core(self):
        forward, backward = kernels(Case("layer_norm", (128, 32000)), AVX2)
        self.assertEqual((forward[0].chunks, backward[0].chunks), (62, 8))


class BundleTest(parameterized.TestCase):
    @parameterized.parameters(
        Case("layer_norm", (3, 13, 41), "bfloat16", masked=True),
        Case("cross_entropy", (37, 7)),
        Case("softmax", (19, 2, 3, 5), "float16", axes=(1, 3)),
        Case("argmax", (37, 130)),
        Case("var", (37, 2), "float64"),
    )
    def test_has_the_bits_of_its_rows_alone(self, case):
        self.enter_context(pr.use_backend("llvm"))
        self.enter_context(jax.enable_x64(case.dtype == "float64"))
        results = []
        for rows in (1, 2, 16):
            with mock.patch.object(planner, "_bundle", return_value=rows) as asked:
                results.append(jax.jit(lambda *args: case.compute(*args))(*case.arguments))
            asked.assert_called()
            assert_same_bits(results[-1], results[0])
        self.assertLessEqual(case.excess(results[0]), 1)

    @parameterized.parameters(2, 7, 40, 64, 100)
    def test_both_ways_to_round_to_bfloat16_agree_with_numpy(self, length):
        bits = np.random.default_rng(0).integers(0, 2**32, (64, length), "u4")
        bits[::2] = bits[::2] & 0xFFFF0000 | 0x8000  # Ties.
        bits[1, :2], bits[3, :2] = (0x7FFFFFFF, 0x7F7FFFFF), (0x7F800001, 0xFF800000)
        x = bits.view("f4")
        x[np.abs(x) < np.finfo("f4").tiny] = 0
        first = normal(0, 64, length, dtype="bfloat16")  # It decides the order of the lanes.
        cast = pr.fuse(lambda first, x: (first * 2, x), out_dtype="bfloat16")
        for cpu in (AVX2, host.this()):
            with mock.patch.object(host, "this", return_value=cpu), pr.use_backend("llvm"):
                _, got = jax.jit(lambda *args: cast(*args))(first, x)
            with np.errstate(invalid="ignore"):
                np.testing.assert_array_equal(got.astype("f4"), x.astype(got.dtype).astype("f4"))
