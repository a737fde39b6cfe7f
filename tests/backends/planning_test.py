"""A plan holds every launch of a call, and nothing plans again while it runs."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends import planning
from pallas_reduce._src.check.cases import Case
from tests.helpers import EMULATED, ROOT, check_case
from tests.problems import plans_of

KERNEL_BACKENDS = ["mosaic", "triton", "llvm"]


def launches(plan):
    return [f"{launch.backend} {launch.role.value}" for launch in plan.launches]


class PlanTest(parameterized.TestCase):
    @parameterized.parameters(KERNEL_BACKENDS)
    def test_a_split_row_has_three_launches(self, backend):
        plan, _ = plans_of(Case("softmax", (2, 2**22)), backend)
        self.assertEqual(launches(plan), [f"{backend} {x}" for x in ("partial", "merge", "finish")])
        self.assertEqual((plan.schedule, plan.reads), ("split", 2))

    @parameterized.parameters(("mosaic", "xla"), ("triton", "xla"), ("llvm", "llvm"))
    def test_the_sum_of_a_weights_gradient_is_a_launch(self, backend, adder):
        _, plan = plans_of(Case("rms_norm", (9000, 512)), backend)
        self.assertEqual(launches(plan), [f"{backend} whole", f"{adder} sum"])

    @parameterized.product(backend=KERNEL_BACKENDS, shape=[(900, 64), (3, 2**21), (3, 70_000, 8)])
    def test_each_launch_reads_earlier_arrays_of_its_own_sizes(self, backend, shape):
        for plan in plans_of(Case("layer_norm", shape, "bfloat16", (1,)), backend):
            arrays = list(plan.problem.operands)
            for launch in plan.launches:
                given = [(arrays[i].size, arrays[i].dtype) for i in launch.arguments]
                self.assertEqual(given, [(x.size, x.dtype) for x in launch.kernel.problem.operands])
                arrays += launch.kernel.buffers
            results = [(arrays[i].size, arrays[i].dtype) for i in plan.results]
            self.assertEqual(results, [(y.size, y.dtype) for y in plan.problem.results])

    @parameterized.parameters(("ptx", "h100"), ("triton", "rocm"))
    def test_the_kernels_that_run_are_those_that_explain_lists(self, backend, target):
        case = Case("rms_norm", (2100, 12), axes=(0,))
        runs = check_case(case, backend)
        with pr.use_backend(EMULATED[backend]):
            records = pr.explain(case.compute, *case.types, target=target)
        listed = [str(kernel) for record in records for kernel in record.plan.kernels]
        self.assertCountEqual([str(run.kernel) for run in runs], listed)

    def test_a_split_row_is_planned_once_and_explained_whole(self):
        x = jax.ShapeDtypeStruct((2, 140_003), jnp.float32)
        with pr.use_backend("llvm"):
            with mock.patch.object(planning, "make_plan", wraps=planning.make_plan) as make_plan:
                text = jax.jit(pr.softmax).lower(x).as_text()
            explanation = pr.explain(pr.softmax, x)
        make_plan.assert_called_once()
        self.assertEqual(text.count("@pallas_reduce_kernel"), 3)
        self.assertEqual([record.name for record in explanation], ["softmax"])
        self.assertRegex(str(explanation), r"partial: .*\n +then merge: .*\n +then finish: ")

    def test_complex_values_go_to_xla(self):
        (record,) = pr.explain(pr.sum, jnp.ones(8, "complex64"), target="cpu")
        self.assertEqual(
            (record.backend, record.reason), ("xla", "not llvm: it has complex64 values")
        )

    def test_the_code_that_chooses_names_no_back_end(self):
        for name in ("base", "choice", "execute", "planning"):
            source = (ROOT / f"pallas_reduce/_src/backends/{name}.py").read_text()
            self.assertIsNone(re.search("mosaic|triton|llvm", source, re.I), name)
