"""What the planner promises, read from its plans alone."""

import jax
import jax.numpy as jnp
from absl.testing import parameterized

import pallas_reduce as pr
from pallas_reduce._src.plan import hardware


def records(op, shape, axis=-1, target="h100", dtype=jnp.bfloat16):
    """The forward and the backward call."""
    x, weight = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((shape[axis],), dtype)
    fn = (
        (lambda x, w: pr.softmax(x, axis))
        if op == "softmax"
        else (lambda x, w: pr.layer_norm(x, w, w, axis=axis))
    )
    return pr.explain(lambda x, w: (fn(x, w), jax.vjp(fn, x, w)[1](x)), x, weight, target=target)[
        -2:
    ]


class PlannerTest(parameterized.TestCase):
    def setUp(self):
        if jax.__version_info__ < (0, 11, 2):
            self.skipTest("Mosaic GPU needs jax 0.11.2 or later")

    @parameterized.parameters(
        ((64, 128), -1, "warp"),
        ((64, 8192), -1, "block"),
        ((1, 128256), -1, "cluster"),
        ((4, 2**20), -1, "stream"),
        ((1, 2**28), -1, "split"),
        ((4, 256, 64), 1, "column"),
    )
    def test_schedule(self, shape, axis, schedule):
        self.assertEqual(records("softmax", shape, axis)[0].schedule, schedule)

    @parameterized.parameters("softmax", "layer_norm")
    def test_one_read(self, op):
        self.assertEqual(records(op, (9, 262144))[0].passes, 1)
        for shape, axis in [((9, 131072), -1), ((9, 131071), -1), ((9, 1024, 4096), 1)]:
            self.assertEqual([r.passes for r in records(op, shape, axis)], [1, 1])

    def test_a_huge_row_fills_the_chip(self):
        self.assertGreater(records("softmax", (1, 2**28))[0].plan.kernels[0].grid, 8 * 132)

    @parameterized.product(op=["softmax", "layer_norm"], target=["l4", "h100"])
    def test_order_ignores_the_number_of_rows_and_plans_fit(self, op, target):
        gpu = hardware.GPUS[target]
        for length in (5, 768, 1025, 8192, 12289, 50257, 131072, 200_000, 2**21):
            orders = set()
            for rows in (1, 70_000):
                kernels = [
                    k for r in records(op, (rows, length), target=target) for k in r.plan.kernels
                ]
                orders.add(
                    tuple((k.vector, k.threads, k.unroll, k.cluster, k.piece) for k in kernels)
                )
                self.assertLessEqual(max(k.shared_bytes for k in kernels), gpu.shared_bytes)
                self.assertLessEqual(max(k.cluster for k in kernels), gpu.cluster)
            self.assertLen(orders, 1, length)

    def test_complex_values_go_to_xla(self):
        (record,) = pr.explain(pr.sum, jnp.ones(8, "complex64"), target="h100")
        self.assertEqual(record.backend, "xla")
        self.assertIn("complex64", record.reason)


class HardwareTest(parameterized.TestCase):
    @parameterized.parameters(
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, 227, 8),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", (9, 0), 16, 227, 1),
        ("NVIDIA A100-SXM4-40GB", (8, 0), 108, 163, 1),
        ("NVIDIA GeForce RTX 3060", (8, 6), 28, 99, 1),
        ("NVIDIA Future", (12, 0), 170, 99, 1),
    )
    def test_limits_are_safe(self, kind, capability, cores, kib, cluster):
        gpu = hardware.identify(kind, capability, cores)
        self.assertEqual(
            (gpu.shared_bytes, gpu.cluster, gpu.multiprocessors), (kib * 1024, cluster, cores)
        )
