"""On a TPU every operation is plain XLA. These tests only lower, which needs no TPU runtime."""

import re

import jax
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.check.cases import OPS, Case
from tests.helpers import normal


def lowered_for_tpu(fn, *args):
    return jax.jit(lambda *xs: fn(*xs)).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


class TpuTest(parameterized.TestCase):
    def assert_is_plain_xla(self, text):
        self.assertEqual(re.findall(r"custom_call @(\w+)", text), [])
        self.assertIn("stablehlo.", text)

    @parameterized.parameters(*OPS)
    def test_an_operation_and_its_gradient(self, op):
        case = Case(op, (8, 128), "bfloat16")
        self.assert_is_plain_xla(lowered_for_tpu(case.compute, *case.arguments))

    def test_a_loss_of_logits_and_its_gradient(self):
        step = jax.grad(lambda *args: pr.linear_cross_entropy(*args).sum(), (0, 1))
        shapes = ((4096, 64), "bfloat16"), ((64, 32000), "bfloat16"), ((4096,), "int32")
        text = lowered_for_tpu(step, *(jax.ShapeDtypeStruct(*pair) for pair in shapes))
        self.assert_is_plain_xla(text)
        self.assertNotIn("4096x32000", text)

    def test_a_named_kernel_back_end_refuses(self):
        with pr.use_backend("llvm"), self.assertRaisesRegex(ValueError, "llvm"):
            lowered_for_tpu(pr.softmax, normal(0, 8, 128))
