"""Large results go past the caches, with the same bits and never at a misaligned address."""

import ctypes
import dataclasses
import platform
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends.llvm import host
from pallas_reduce._src.backends.llvm.runtime import compiler, layout, registry
from pallas_reduce._src.check.cases import Case
from tests.helpers import assert_same_bits
from tests.problems import plans_of

EPYC = host.Host(l3_bytes=3 * 2**22, gains_by_bypass=True)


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
        self.assertEqual(forward_kernel(case, EPYC).bypasses, [size])

    def test_a_result_that_overwrites_its_operand_stays_in_the_cache(self):
        kernel = forward_kernel(Case("softmax", (4096, 1024)), EPYC)
        donated = kernel.problem.with_donated(kernel.problem.graph.inputs)
        self.assertEqual(dataclasses.replace(kernel, problem=donated).bypasses, [0])

    @parameterized.parameters({"l3_bytes": 0}, {"gains_by_bypass": False})
    def test_needs_a_known_processor(self, **unknown):
        cpu = dataclasses.replace(EPYC, **unknown)
        self.assertEqual(forward_kernel(Case("softmax", (4096, 1024)), cpu).bypasses, [0])


class KernelTest(parameterized.TestCase):
    def setUp(self):
        if platform.machine() != "x86_64":
            self.skipTest("Only x86 kernels bypass the caches.")
        self.enter_context(pr.use_backend("llvm"))
        self.tiny_cache = dataclasses.replace(host.this(), l3_bytes=1, gains_by_bypass=True)

    @parameterized.parameters(
        Case("layer_norm", (301, 520)),
        Case("softmax", (37, 112), "bfloat16"),
        Case("softmax", (37, 8)),
        Case("rms_norm", (3, 50, 48), axes=(1,)),
        Case("center", (1, 140_008)),
    )
    def test_has_the_same_bits(self, case):
        want = jax.jit(lambda *args: case.compute(*args))(*case.arguments)
        with mock.patch.object(host, "this", return_value=self.tiny_cache):
            assert_same_bits(jax.jit(lambda *args: case.compute(*args))(*case.arguments), want)
        machine = compiler.target_machine()
        text = str(compiler.build(forward_kernel(case, self.tiny_cache)))
        self.assertRegex(
            machine.emit_assembly(compiler.optimized(text, machine)), r"(?s)vmovnt.*sfence"
        )

    def test_a_misaligned_result_is_an_error(self):
        kernel = forward_kernel(Case("softmax", (2, 64)), self.tiny_cache)
        messages = []

        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(layout.ARGUMENTS["Error_Create"]))
        def create_error(arguments):
            messages.append(ctypes.string_at(arguments.contents.message))
            return 1

        api = layout.Api(XLA_FFI_Error_Create=ctypes.cast(create_error, ctypes.c_void_p))
        buffer = layout.Buffer(data=32)
        pointers = np.full(2, ctypes.addressof(buffer), np.uintp)
        frame = layout.CallFrame(
            api=ctypes.addressof(api),
            args=layout.Args(args=pointers.ctypes.data),
            rets=layout.Rets(rets=pointers.ctypes.data),
        )
        address = registry.address_of(int(registry.attributes_of(kernel)["key"]))
        handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
        self.assertEqual(handler(ctypes.addressof(frame)), 1)
        self.assertEqual(
            messages, [b"pallas_reduce needs XLA to align a large result to 64 bytes."]
        )
