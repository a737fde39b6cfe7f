"""Large results go past the caches, with the same bits and never at a misaligned address."""

import ctypes
import dataclasses
import mmap
import platform
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized
from llvmlite import ir

import pallas_reduce as pr
from pallas_reduce._src.backends.llvm import host
from pallas_reduce._src.backends.llvm.emitter.vectors import INDEX, POINTER, Builder
from pallas_reduce._src.backends.llvm.runtime import compiler, handler, layout, residency
from pallas_reduce._src.check.cases import Case
from tests.helpers import assert_same_bits, normal
from tests.problems import plans_of

EPYC = host.Host(l3_bytes=3 * 2**22, gains_by_non_temporal=True)


def forward_kernel(case, cpu):
    with mock.patch.object(host, "this", return_value=cpu):
        return plans_of(case, "llvm")[0].kernels[-1]


class PlanTest(parameterized.TestCase):
    @parameterized.parameters(
        (Case("softmax", (1024, 1024)), 64),
        (Case("softmax", (1023, 1024)), 0),
        (Case("softmax", (2000, 1000)), 32),
        (Case("softmax", (2000, 1001)), 0),
        (Case("softmax", (4000, 1000), "bfloat16"), 0),
        (Case("softmax", (2000, 1000), axes=(0,)), 0),
        (Case("softmax", (2000, 1008), axes=(0,)), 64),
        (Case("sum", (2**21, 16)), 0),
    )
    def test_takes_large_aligned_rows(self, case, size):
        self.assertEqual(forward_kernel(case, EPYC).non_temporal_bytes, [size])

    def test_a_result_that_overwrites_its_operand_stays_in_the_cache(self):
        kernel = forward_kernel(Case("softmax", (4096, 1024)), EPYC)
        donated = kernel.problem.with_donated(kernel.problem.graph.inputs)
        self.assertEqual(dataclasses.replace(kernel, problem=donated).non_temporal_bytes, [0])

    @parameterized.parameters({"l3_bytes": 0}, {"gains_by_non_temporal": False})
    def test_needs_a_known_processor(self, **unknown):
        cpu = dataclasses.replace(EPYC, **unknown)
        self.assertEqual(forward_kernel(Case("softmax", (4096, 1024)), cpu).non_temporal_bytes, [0])


def pages(size, offset=0):
    """Memory that nothing has touched."""
    return np.frombuffer(mmap.mmap(-1, size + offset + 1), "u1")[offset : offset + size]


def call(address, kernel, operands, results):
    """Calls a handler as XLA would."""
    sizes = np.array(list(kernel.sizes(workers=1).values()), np.int64)
    arrays = [sizes, *operands, *results, pages(kernel.scratch_bytes)]
    buffers = [layout.Buffer(data=array.ctypes.data) for array in arrays]
    pointers = np.array([ctypes.addressof(buffer) for buffer in buffers], np.uintp)
    frame = layout.CallFrame(
        args=layout.Args(args=pointers.ctypes.data),
        rets=layout.Rets(rets=pointers[1 + len(operands) :].ctypes.data),
    )
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)(ctypes.addressof(frame))


class KernelTest(parameterized.TestCase):
    def setUp(self):
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            self.skipTest("Only x86 kernels on Linux have non-temporal stores.")
        self.tiny_cache = dataclasses.replace(host.this(), l3_bytes=1, gains_by_non_temporal=True)

    @parameterized.parameters(
        Case("layer_norm", (301, 520)),
        Case("softmax", (37, 112), "bfloat16"),
        Case("softmax", (37, 8)),
        Case("rms_norm", (3, 50, 48), axes=(1,)),
        Case("center", (1, 140_008)),
    )
    def test_has_the_same_bits_at_any_address(self, case):
        kernel = forward_kernel(case, self.tiny_cache)
        text = str(compiler.build(kernel))
        machine = compiler.target_machine()
        assembly = machine.emit_assembly(compiler.optimized(text, machine))
        self.assertRegex(assembly, r"(?s)bypassing_chunk:.*vmovnt.*sfence")
        address = compiler.load(text)
        operands = [abs(normal(0, *x.shape, dtype=x.dtype)) for x in kernel.problem.operands]
        found = []
        for offset in (0, 16):  # Only the first is aligned.
            found.append([pages(y.size * y.dtype.itemsize, offset) for y in kernel.buffers])
            for result in found[-1]:
                result[:] = offset
            self.assertIsNone(call(address, kernel, operands, found[-1]))
        assert_same_bits(*found)

    def test_only_aligned_memory_that_was_in_use_gets_them(self):
        kernel = forward_kernel(Case("softmax", (64, 1024)), self.tiny_cache)
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(INDEX, [POINTER] * 3), handler.NAME)
        b = Builder(function)
        b.ret(b.zext(residency.suits_non_temporal(b, kernel, function.args), INDEX))
        suits_non_temporal = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(
            compiler.load(str(module))
        )
        sizes = np.array(list(kernel.sizes(workers=1).values()), np.int64)
        result = pages(2**18)
        verdicts = []
        for touched in (slice(0, 64), slice(-64, None), slice(None)):
            result[touched] = 1
            verdicts.append(suits_non_temporal(sizes.ctypes.data, None, result.ctypes.data))
        self.assertEqual(verdicts, [0, 0, 1])
        self.assertEqual(suits_non_temporal(sizes.ctypes.data, None, result.ctypes.data + 32), 0)

    def test_runs_in_a_program_on_several_threads(self):
        case = Case("layer_norm", (301, 520))
        with pr.use_backend("llvm"):
            want = jax.jit(lambda *args: case.compute(*args))(*case.arguments)
            with mock.patch.object(host, "this", return_value=self.tiny_cache):
                step = jax.jit(lambda *args: case.compute(*args))
                for _ in range(3):  # Later calls get the memory of earlier ones.
                    assert_same_bits(step(*case.arguments), want)
