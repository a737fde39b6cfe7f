"""What the GPU planner promises, read from its plans alone."""

import jax
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.backends import mosaic
from pallas_reduce._src.backends.mosaic.planner import configure, thresholds
from pallas_reduce._src.check.cases import Case
from pallas_reduce._src.plan.hardware import GPUS, identify
from tests.problems import plans_of


def plans(op, shape, axis=-1, gpu="h100"):
    return plans_of(Case(op, shape, "bfloat16", (axis,)), gpu=gpu)


def order_of(kernel):
    """What fixes the order of a reduction."""
    return kernel.vector, kernel.threads, kernel.unroll, kernel.cluster, kernel.piece


class PlannerTest(parameterized.TestCase):
    @parameterized.parameters(
        ((64, 128), -1, "warp"),
        ((64, 8192), -1, "block"),
        ((1, 128256), -1, "cluster"),
        ((4, 2**20), -1, "stream"),
        ((1, 2**28), -1, "split"),
        ((4, 256, 64), 1, "column"),
    )
    def test_schedule(self, shape, axis, schedule):
        self.assertEqual(plans("softmax", shape, axis)[0].schedule, schedule)

    @parameterized.parameters("softmax", "layer_norm")
    def test_one_read(self, op):
        self.assertEqual(plans(op, (9, 262144))[0].reads, 1)
        for shape, axis in [((9, 131072), -1), ((9, 131071), -1), ((9, 1024, 4096), 1)]:
            self.assertEqual([plan.reads for plan in plans(op, shape, axis)], [1, 1])

    @parameterized.parameters(
        ((7, 5), (8, 0)), ((8, 9), (8, 6)), ((9, 0), (9, 0)), ((10, 3), (10, 0)), ((13, 0), (12, 0))
    )
    def test_a_new_chip_gets_the_thresholds_of_the_last_before_it(self, capability, entry):
        gpu = identify("new", capability, 100)
        self.assertIs(thresholds.thresholds_for(gpu), thresholds.TABLE[entry])

    def test_a_b200_copies_further_ahead(self):
        ahead = [plans("rms_norm", (9000, 4096), gpu=x)[1].kernels[0].prefetch for x in GPUS]
        self.assertGreater(ahead[list(GPUS).index("b200")], ahead[list(GPUS).index("h100")])

    def test_a_huge_row_fills_the_chip(self):
        self.assertGreater(plans("softmax", (1, 2**28))[0].kernels[0].grid, 8 * 132)

    @parameterized.product(op=["softmax", "layer_norm", "cross_entropy"], gpu=list(GPUS))
    def test_order_ignores_the_number_of_rows_and_plans_fit(self, op, gpu):
        for length in (5, 768, 1025, 8192, 12289, 50257, 131072, 200_000, 2**21):
            orders = set()
            for rows in (1, 3, 70_000):
                kernels = [k for plan in plans(op, (rows, length), gpu=gpu) for k in plan.kernels]
                orders.add(tuple(map(order_of, kernels)))
                self.assertLessEqual(max(k.shared_bytes for k in kernels), GPUS[gpu].shared_bytes)
                self.assertLessEqual(max(k.cluster for k in kernels), GPUS[gpu].cluster)
            self.assertLen(orders, 1, length)

    @parameterized.parameters((2**31 - 1, 4096, 1), (2**28 - 1, 262144, 8))
    def test_a_grid_stays_within_cudas_limit(self, rows, length, cluster):
        if reason := mosaic.unavailable():
            self.skipTest(reason)

        def record(rows):
            x = jax.ShapeDtypeStruct((rows, length), "bfloat16")
            return pr.explain(pr.softmax, x, target="h100")[0]

        (largest,) = record(rows).plan.kernels
        self.assertEqual((largest.grid, largest.cluster), (rows, cluster))
        self.assertEqual(record(rows + 1).backend, "xla")
        with pr.use_backend("mosaic"), self.assertRaisesRegex(ValueError, "softmax: .*fewer rows"):
            record(rows + 1)

    @parameterized.product(op=["softmax", "layer_norm"], axis=[0, 1])
    def test_problems_up_to_a_stated_size_always_have_a_grid(self, op, axis):
        for length in (2, 3, 5, 33, 129, 1025, 50257, 2**21 + 1):
            shape = [configure.ALWAYS_LAUNCHED // length] * 2
            shape[axis] = length
            kernels = [k for plan in plans(op, tuple(shape), axis) for k in plan.kernels]
            self.assertLessEqual(max(k.grid * k.cluster for k in kernels), configure.MOST_BLOCKS)

    @parameterized.parameters([(1, 8192)], [(900, 50257)], [(1, 2**21)])
    def test_a_traced_call_gets_the_same_plans(self, shape):
        if reason := mosaic.unavailable():
            self.skipTest(reason)
        case = Case("layer_norm", shape, "bfloat16")
        traced = [record.plan for record in pr.explain(case.compute, *case.types, target="h100")]
        self.assertEqual(list(map(str, traced)), list(map(str, plans_of(case))))
