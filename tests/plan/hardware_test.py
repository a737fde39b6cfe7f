"""The limits that a GPU is planned for."""

from absl.testing import parameterized

from pallas_reduce._src.plan import hardware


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
